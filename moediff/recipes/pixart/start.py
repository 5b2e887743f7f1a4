"""What a PixArt run starts from. `init_from` brings the architecture and the encoders along."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from moediff.checkpoint.folders import list_checkpoints
from moediff.config.section import validate
from moediff.errors import UserError
from moediff.families.base.family import Network
from moediff.families.base.stored import StoredModel
from moediff.families.pixart.config import CLASS_NAME, PixArtModelConfig
from moediff.files import user_path
from moediff.inference.loading import open_model
from moediff.recipes.pixart.config import PixArtConfig
from moediff.recipes.stored_start import given_keys, open_start, under_given_keys

# PixArt's stages grow the images, and the last one adds micro-conditions.
CHANGEABLE = ("input_size", "interpolation_scale", "micro_conditions")


class Start:
    """`config` has every section filled in."""

    def __init__(self, config: PixArtConfig) -> None:
        self.stored = stored = _open(config)
        self.notes: list[str] = []
        self.constants: Mapping[str, Tensor] = {}
        if stored:
            config = config.model_copy(
                update={"model": self._model(config, stored), **_usage(config, stored)}
            )
            if _is_same_encoder(config, stored):
                self.constants = stored.constants
        try:
            architecture = config.model.checked().architecture()
        except ValueError as error:
            raise UserError(f"{error}.") from None
        self.config = config
        self.network = Network(CLASS_NAME, (stored.network.architecture if stored else {}) | architecture)

    def _model(self, config: PixArtConfig, stored: StoredModel) -> PixArtModelConfig:
        old = PixArtModelConfig.keys_of(stored.network.architecture)
        new = old | given_keys(config, "model")
        changes = {
            key: f"model.{key} was {old[key]} and is now {new[key]}" for key in old if old[key] != new[key]
        }
        if misfits := [change for key, change in changes.items() if key not in CHANGEABLE]:
            raise UserError(
                f"init_from {stored.origin} does not fit this model: {'; '.join(misfits)}.\n"
                f"Leave these keys out. Only {', '.join(CHANGEABLE)} may change."
            )
        self.notes.append("; ".join([f"Initial weights: {stored.origin}", *changes.values()]))
        return validate(PixArtModelConfig, new)


def _open(config: PixArtConfig) -> StoredModel | None:
    if config.init_from is None:
        return None
    try:
        stored = open_start("init_from", config.init_from, config.init_weights)
    except UserError:
        if not list_checkpoints(user_path(config.output_dir)):
            raise
        stored = open_model(user_path(config.output_dir))  # A run that has begun needs it no longer.
    if stored.network.class_name != CLASS_NAME:
        raise UserError(f"init_from {stored.origin} holds a {stored.network.class_name}, not a PixArt.")
    return stored


def _usage(config: PixArtConfig, stored: StoredModel) -> dict[str, Any]:
    """The stored sections under the user's keys. Another encoder or objective starts afresh."""
    inherited, kind = stored.usage.model_dump(), stored.usage.objective.kind
    if "path" in given_keys(config, "vae"):
        inherited["vae"] = None
    if inherited["text_encoder"] and "path" in given_keys(config, "text_encoder"):
        inherited["text_encoder"] = {"max_length": inherited["text_encoder"]["max_length"]}
    if given_keys(config, "objective").get("kind", kind) != kind:
        inherited["objective"] = None
    # Ordinary training undoes a distillation.
    if inherited["objective"] is None or stored.usage.sample.solver == "lcm":
        inherited["sample"] = {"prompts": stored.usage.sample.prompts}
    usage = under_given_keys(inherited, config)
    return dict(usage) | {"text_encoder": usage.text_encoder or config.text_encoder}


def _is_same_encoder(config: PixArtConfig, stored: StoredModel) -> bool:
    old, new = stored.usage.text_encoder, config.text_encoder
    return old is not None and (old.path, old.null_caption) == (new.path, new.null_caption)
