"""What a config takes from earlier runs while it is read, before any model is opened."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from moediff.checkpoint.folders import BEST_LINK, find_checkpoint, list_checkpoints
from moediff.checkpoint.manifest import MANIFEST_FILE, read_manifest
from moediff.config.dotted import require_trust
from moediff.config.section import flatten, validate
from moediff.config.yaml_reading import as_first_release
from moediff.convert.lora.files import NO_BASE, AdapterNotes, adapter_file_in
from moediff.errors import UserError
from moediff.files import user_path
from moediff.hub import is_pinned_as, open_repository

Load = Callable[[Sequence[str]], Any]  # Loads the config, with these overrides after the user's own.


def continuing(load: Load, report: Callable[[str], object]) -> Any:
    """Load the config. A run that the first release began keeps that release's reading of data and values."""
    then = None
    with suppress(UserError), as_first_release():
        then = load([])
    stored = _stored_config(then) if then else {}
    if stored and stored["data"].get("reading") == 1:
        config = _as_it_was_read(load, then, stored, report)
    else:
        config = load([])
        stored = _stored_config(config)
    return _with_own_scaling(_with_own_data(_with_own_base(config, stored), stored), stored)


def with_named_base(values: dict[str, Any]) -> dict[str, Any]:
    """For a recipe that needs a base. If the config gives only `init_from`, that names the base."""
    base, source = values.get("base") or {}, values.get("init_from")
    if not (isinstance(source, str) and isinstance(base, dict)):
        return values
    if values["recipe"] in ("lora", "lcm_lora") and (named := _base_under_adapter(values, source, base)):
        return _with_adapters_inputs(values, source) | {"base": named}
    takes_adapters = values["recipe"] == "conditional_lora"
    if "path" in base:
        if takes_adapters:
            return values
        raise UserError(
            f"For recipe={values['recipe']}, init_from and base.path both name the base. Give one.\n"
            "Beside base.path, only recipe=lora and lcm_lora take an init_from, which must be an adapter."
        )
    if not (takes_adapters and (stored := _config_at(source)).get("adapters")):
        named = {"path": source, "weights": values.get("init_weights")}
        return values | {"base": named | base, "init_from": None, "init_weights": None}
    # The run may have loaded its adapters from elsewhere, but the new run loads them from this one.
    adapters = {
        name: each | {"init_from": None, "init_name": None} for name, each in stored["adapters"].items()
    }
    inherited = {name: stored[name] for name in ("controlnet", "objective", "vae")} | {"adapters": adapters}
    return inherited | values | {"base": stored["base"] | base}


def _with_adapters_inputs(values: dict[str, Any], source: str) -> dict[str, Any]:
    """An adapter goes on at the image size and the caption length that it was trained with."""
    own = _config_at(user_path(str(values.get("output_dir"))))
    if own.get("recipe") == values["recipe"]:
        notes = AdapterNotes.of_run(own)
    else:
        file = adapter_file_in(open_repository(source))
        notes = file.notes if file else AdapterNotes.of_run(_config_at(source))
    size = (notes.sample or {}).get("image_size") if not own else own["data"].get("image_size")
    inherited = {"data": size and {"image_size": size}, "text_encoder": notes.text_encoder}
    return values | {
        name: {**keys, **given}
        for name, keys in inherited.items()
        if keys and isinstance(given := values.get(name) or {}, dict)
    }


def _base_under_adapter(values: dict[str, Any], source: str, base: dict[str, Any]) -> dict[str, Any] | None:
    """The `base` section if `source` is an adapter to train further, and `None` if it names the base.

    A LoRA run is an adapter only beside `base.path`. Alone, it stands for its merged model.
    """
    own = _config_at(user_path(str(values.get("output_dir"))))
    if own.get("recipe") == values["recipe"] and own.get("init_from"):  # The adapter may be gone by now.
        return base if "path" in base else {key: own["base"][key] for key in ("path", "weights")} | base
    try:
        repository = open_repository(source)
    except UserError as error:
        if "path" in base:
            raise UserError(f"init_from: {error}") from error
        return None  # It is reported when the base is opened, which `plan` can do without.
    file = adapter_file_in(repository)
    if "path" in base:
        if not (file or repository.folder.exists()):
            raise UserError(
                f"init_from: {source} does not exist. Give an adapter's folder or file, or a LoRA run."
            )
        return base if file or _config_at(source).get("lora") else None
    if file is None:
        return None
    if not file.notes.base:
        raise UserError(f"init_from {source} {NO_BASE.format(how='as base.path')}")
    identity = {"weights": file.notes.base_weights, "checksum": file.notes.base_checksum}
    return {"path": file.notes.base} | ({} if "weights" in base else identity) | base


def with_inherited_settings(values: dict[str, Any], trust_code: bool) -> dict[str, Any]:
    """A user's recipe has its architecture in `settings`, so inherit them from a run of the same recipe."""
    if not (isinstance(values.get("init_from"), str) and isinstance(values["settings"], dict)):
        return values
    own = _config_at(user_path(str(values.get("output_dir"))))
    stored = own or _config_at(values["init_from"])
    if stored.get("recipe") != values["recipe"]:
        return values
    # Settings may name further classes, which the recipe would import.
    folders = stored.get("code_folders", ())
    require_trust(values["init_from"], [values["recipe"]], trust_code or bool(own), *folders)
    return values | {"settings": stored["settings"] | values["settings"]}


def _config_at(source: str | Path) -> dict[str, Any]:
    """The config of the run or checkpoint `source`, else empty. Errors are reported when the model opens."""
    with suppress(UserError, OSError):
        repository = open_repository(source)
        repository.fetch(MANIFEST_FILE, *repository.matching(f"checkpoints/*/{MANIFEST_FILE}")[-1:])
        return read_manifest(find_checkpoint(repository.folder)).run.config
    return {}


def _stored_config(config: Any) -> dict[str, Any]:
    """The config in the run's newest checkpoint, or empty for a new run. Errors are reported on resuming."""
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
    # If the run did not have this number, the user has just typed it, so it is read by today's rules.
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
    # With a fingerprint, spare tensors are accepted.
    for key in "vae.fingerprint", "text_encoder.fingerprint":
        if old.get(key) is None and saved.get(key):
            inherited.append(f"{key}={saved[key]}")
    with as_first_release():
        return load([*inherited, *(f"{key}={json.dumps(today[key])}" for key in retyped)])


def _with_own_data(config: Any, stored: dict[str, Any]) -> Any:
    """If the data are on the Hub, keep the commit that this run began with."""
    path, recorded = getattr(config.data, "path", None), stored.get("data", {}).get("path")
    if path == recorded or not is_pinned_as(path, recorded):
        return config
    return config.model_copy(update={"data": config.data.model_copy(update={"path": recorded})})


def _with_own_scaling(config: Any, stored: dict[str, Any]) -> Any:
    """If the run normalises its latents, keep the scaling and any measured statistics that it began with.

    A cache's statistics change when an image is fixed, and the default scaling was once another.
    """
    vae, recorded = getattr(config, "vae", None), stored.get("vae") or {}
    if not (vae and recorded.get("latents_std")):
        return config
    keys = ["scaling", *(["latents_mean", "latents_std"] if vae.statistics else [])]
    own = validate(type(vae), recorded)
    kept = {key: getattr(own, key) for key in keys if getattr(vae, key) is None}
    return config.model_copy(update={"vae": vae.model_copy(update=kept)})


def _with_own_base(config: Any, stored: dict[str, Any]) -> Any:
    """If `base.path` is a run that has been trained further, keep the checkpoint that this run began with."""
    if not (hasattr(config, "base") and stored.get("base")):
        return config
    recorded, named = Path(stored["base"]["path"]), user_path(config.base.path)
    run = named.parent if named.name == BEST_LINK and named.is_symlink() else named
    if recorded not in map(Path.resolve, list_checkpoints(run)):
        return config
    return config.model_copy(update={"base": config.base.model_copy(update={"path": str(recorded)})})
