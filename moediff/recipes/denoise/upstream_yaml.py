"""The config of `pretrain` from a YAML file: ours, ProMoE's or DiffMoE's."""

import logging
import shlex
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from moediff.config.loading import as_literal, read_yaml, resolve
from moediff.config.section import validate
from moediff.convert.upstream.diffmoe_yaml import is_diffmoe_yaml, translate_diffmoe_yaml
from moediff.convert.upstream.promoe_yaml import LATENT_FOLDER, is_promoe_yaml, translate_promoe_yaml
from moediff.errors import UserError
from moediff.files import user_path
from moediff.recipes.denoise.presets import PretrainConfig

logger = logging.getLogger(__name__)


class Settings(NamedTuple):
    """A config's values under our keys, before overrides, interpolation and validation."""

    values: dict[str, Any]
    notes: list[str]
    upstream: str | None  # The repository whose format the file has.

    def without_data(self) -> dict[str, Any]:
        """For commands that read no data and take no step. Upstream's files often name neither."""
        if self.upstream is None:
            return self.values
        train = {"steps": 1, **self.values["train"]}
        return self.values | {"data": {"kind": "synthetic", "flip": True}, "train": train}


def read_settings(name: str) -> Settings:
    path, values = read_yaml(name)
    if values.get("recipe", "pretrain") != "pretrain":
        raise UserError(
            f"This command takes a config of the pretrain recipe, and {path} is for {values['recipe']}."
        )
    if is_promoe_yaml(values):
        upstream, translate = "ProMoE", translate_promoe_yaml
    elif is_diffmoe_yaml(values):
        upstream, translate = "DiffMoE", translate_diffmoe_yaml
    else:
        return Settings(values, [], None)
    try:
        translated, notes = translate(values, path.stem)
    except UserError as error:
        raise UserError(f"{path}, read as a config of the {upstream} repository:\n{error}") from None
    heading = f"{path} is a config of the {upstream} repository."
    return Settings(as_literal(translated), [heading, *notes], upstream)


def load_run_config(
    name: str, overrides: Sequence[str] = (), report: Callable[[str], object] = logger.warning
) -> PretrainConfig:
    """Overrides use our keys, whatever the file's format. `report` gets each note on a translation."""
    settings = read_settings(name)
    values = resolve(PretrainConfig, settings.values, overrides)
    if settings.upstream is None:
        return validate(PretrainConfig, values)

    _require_data_path(name, values["data"])
    try:
        config = validate(PretrainConfig, values)
    except UserError as error:
        raise UserError(
            f"{error}\nThese are moediff's keys, which overrides use too. "
            f"docs/1-start/migrating.md lists them beside {settings.upstream}'s."
        ) from None
    _refuse_to_restart(name, config)
    for note in settings.notes:
        report(note)
    return config


def _require_data_path(name: str, data: Any) -> None:
    """ProMoE's users set it in that repository's config.py, so their YAML lacks it."""
    folders = {
        "folder": "the folder of class folders",
        "npz": f"the latents' folder, such as {LATENT_FOLDER}",
    }
    if isinstance(data, dict) and not data.get("path") and (folder := folders.get(str(data.get("kind")))):
        raise UserError(f"{name} sets no data_path. Add data.path=DIR, where DIR is {folder}.")


def _refuse_to_restart(name: str, config: PretrainConfig) -> None:
    """Refuse to start afresh where upstream's trainer would resume, from its checkpoints in output_dir."""
    folder = user_path(config.output_dir) / "checkpoints"
    theirs = sorted(folder.glob("ckpt_step_*.pth"), key=lambda path: (len(path.name), path.name))
    if theirs and config.init_from is None and not any(folder.glob("step-*")):
        raise UserError(
            f"{folder} holds ProMoE's checkpoints, which cannot be resumed as they are. Run\n"
            f"  moediff import {shlex.quote(str(theirs[-1]))} --config {shlex.quote(name)} --out DIR\n"
            "and add init_from=DIR to start from those weights, or start afresh in another output_dir."
        )
