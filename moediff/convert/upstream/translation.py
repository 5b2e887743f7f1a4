"""What the readers of ProMoE's and DiffMoE's YAML share."""

import copy
from collections.abc import Iterable
from typing import Any, NamedTuple

VAE_SCALING = 0.18215  # Upstream uses this alone, whatever the VAE's own config says.


class Translation(NamedTuple):
    values: dict[str, Any]  # By our keys.
    notes: list[str]  # What the user should know about it, a line each.


def published_settings() -> dict[str, Any]:
    """How all three repositories average and sample, where our defaults differ."""
    return {
        "vae": {"scaling": VAE_SCALING, "latents_mean": [], "latents_std": []},
        "ema": {"warmup": False},
        "log": {"preview_every": 0},
        "sample": {"steps": 250, "guidance": 1.5, "labels": "random", "num": 50_000},
    }


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Section by section. A section that was left empty changes nothing."""
    result = dict(base)
    for key, value in changes.items():
        if not isinstance(base.get(key), dict):
            result[key] = value
        elif value is not None:
            result[key] = merged(base[key], value) if isinstance(value, dict) else value
    return result


def given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def without_idle(values: dict[str, Any], idle: Iterable[str]) -> tuple[dict[str, Any], list[str]]:
    """`values` less these dotted keys, and a note that names those that it had."""
    values, found = copy.deepcopy(values), []
    for key in idle:
        *path, name = key.split(".")
        section: Any = values
        for part in path:
            section = section.get(part) if isinstance(section, dict) else None
        if isinstance(section, dict) and section.pop(name, None) is not None:
            found.append(key)
    return values, [f"These keys have no effect here: {', '.join(found)}."] if found else []
