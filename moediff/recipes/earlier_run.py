"""What a config takes from the run that lies in its output_dir already."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from moediff.checkpoint.folders import list_checkpoints
from moediff.checkpoint.manifest import read_manifest
from moediff.config.section import flatten
from moediff.config.yaml_reading import as_first_release
from moediff.errors import UserError
from moediff.files import user_path

Load = Callable[[Sequence[str]], Any]  # The config, with these overrides after the user's own.


def continuing(load: Load, report: Callable[[str], object]) -> Any:
    """The config. A run of the first release goes on with the data and the values as that read them."""
    then = None
    with suppress(UserError), as_first_release():
        then = load([])
    stored = _stored_config(then) if then else {}
    if stored and stored["data"].get("reading") == 1:
        config = _as_it_was_read(load, then, stored, report)
    else:
        config = load([])
        stored = _stored_config(config)
    return _with_own_base(config, stored)


def _stored_config(config: Any) -> dict[str, Any]:
    """Empty for a new run. Resuming reports a damaged checkpoint, and one of another recipe."""
    with suppress(OSError):
        for folder in reversed(list_checkpoints(user_path(config.output_dir))):
            with suppress(UserError):
                stored = read_manifest(folder).run.config
                return stored if stored.get("recipe") == config.recipe and stored.get("data") else {}
    return {}


def _as_it_was_read(load: Load, then: Any, stored: dict[str, Any], report: Callable[[str], object]) -> Any:
    old, saved, today = flatten(then.model_dump(mode="json")), flatten(stored), dict[str, Any]()
    with suppress(UserError):
        today = flatten(load([]).model_dump(mode="json"))
    differing = [key for key, value in today.items() if old.get(key) != value]
    # A number that the run did not have is newly typed, and so means what it does today.
    retyped = [key for key in differing if saved.get(key) != old.get(key) and not isinstance(today[key], str)]
    for key in differing:
        if key not in retyped:
            report(
                f"This run began with an earlier moediff, which read {key} as {old.get(key)}. "
                f"It keeps that, where a new run would read {today[key]}."
            )

    inherited = [] if "reading" in then.data.model_fields_set else ["data.reading=1"]
    for key in "vae.latents_mean", "vae.latents_std":
        if old.get(key) is None and saved.get(key) is not None:
            inherited.append(f"{key}={json.dumps(saved[key])}")
    for key in "vae.fingerprint", "text_encoder.fingerprint":  # With these, tensors to spare are accepted.
        if old.get(key) is None and saved.get(key):
            inherited.append(f"{key}={saved[key]}")
    with as_first_release():
        return load([*inherited, *(f"{key}={json.dumps(today[key])}" for key in retyped)])


def _with_own_base(config: Any, stored: dict[str, Any]) -> Any:
    """Where `base.path` is a run that has gone on since, the base is still the checkpoint of that time."""
    if not (hasattr(config, "base") and stored.get("base")):
        return config
    recorded = Path(stored["base"]["path"])
    if recorded not in map(Path.resolve, list_checkpoints(user_path(config.base.path))):
        return config
    return config.model_copy(update={"base": config.base.model_copy(update={"path": str(recorded)})})
