"""What the readers of ProMoE's and DiffMoE's YAML share."""

import copy
from collections.abc import Iterable
from typing import Any, NamedTuple

VAE_SCALING = 0.18215  # Upstream uses this alone, whatever the VAE's own config says.


class Translation(NamedTuple):
    values: dict[str, Any]  # The settings under moediff's keys.
    notes: list[str]  # What the user should know about the translation, a line each.


def published_settings() -> dict[str, Any]:
    """The VAE, EMA and sampling settings of all three repositories, where they differ from our defaults."""
    return {
        "vae": {"scaling": VAE_SCALING, "latents_mean": [], "latents_std": []},
        "ema": {"warmup": False},
        "log": {"preview_every": 0},
        "sample": {"steps": 250, "guidance": 1.5, "labels": "random", "num": 50_000},
    }


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Merge `changes` into `base`, section by section. A section that was left empty changes nothing."""
    result = dict(base)
    for key, value in changes.items():
        if not isinstance(base.get(key), dict):
            result[key] = value
        elif value is not None:
            result[key] = merged(base[key], value) if isinstance(value, dict) else value
    return result


def given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def without_ignored(values: dict[str, Any], ignored: Iterable[str]) -> tuple[dict[str, Any], list[str]]:
    """`values` without the dotted keys in `ignored`, and a note that lists the ones that were removed."""
    values, found = copy.deepcopy(values), []
    for key in ignored:
        *path, name = key.split(".")
        section: Any = values
        for part in path:
            section = section.get(part) if isinstance(section, dict) else None
        if isinstance(section, dict) and section.pop(name, None) is not None:
            found.append(key)
    return values, [f"These keys have no effect here: {', '.join(found)}."] if found else []
