"""Where a pixel run starts: at a new network with the published settings, or at a stored one with its own."""

from contextlib import suppress
from typing import Any, NamedTuple

from moediff.checkpoint.folders import list_checkpoints
from moediff.checkpoint.reader import Checkpoint
from moediff.config.section import validate
from moediff.diffusion.augmentation import LABEL_SIZE
from moediff.errors import DamagedCheckpointError, UserError
from moediff.files import user_path
from moediff.interop.loading import checkpoint_model, open_model
from moediff.interop.stored import StoredModel
from moediff.models.network import Network
from moediff.models.unet import from_stock
from moediff.models.unet_config import UNetConfig
from moediff.recipes.pixel.config import PUBLISHED, PixelConfig


class Start(NamedTuple):
    config: PixelConfig  # With every default filled in.
    network: Network
    stored: StoredModel | None  # What `init_from` holds, unless the run has a checkpoint.


def starting_point(config: PixelConfig) -> Start:
    stored: StoredModel | None = None
    resumed: StoredModel | None = None
    if checkpoint := _own_checkpoint(config):  # The engine refuses any change to its `model` keys.
        resumed, given = checkpoint_model(checkpoint, None), config.model.model_dump(exclude_unset=True)
        model = validate(UNetConfig, checkpoint.run.config["model"] | given)
        network = Network("PixelUNet", resumed.network.architecture | {"dropout": model.dropout})
    elif config.init_from:
        stored = _open(config)
        network, model = _stored_network(stored, config)
    else:
        model = config.model
        network = Network("PixelUNet", model.architecture(LABEL_SIZE if config.augment_probability else 0))
        network = Network.of(network.build())  # With diffusers' defaults written out, as they may change.
    values = config.model_dump() | {"model": model.model_dump()} | _usage(config, resumed or stored)
    resolved = validate(PixelConfig, values)
    config = config.model_copy(
        update={key: getattr(resolved, key) for key in ("model", "objective", "sample")}
    )

    if config.augment_probability and config.objective.kind != "edm":
        raise UserError(
            "augment_probability is for objective.kind=edm. Set it to 0, or change the objective."
        )
    if config.sample.guidance != 1:
        raise UserError("A pixel model is unconditional, and cannot be guided. Remove sample.guidance.")
    config.sample.require_fit(config.objective, model.in_channels, has_null_label=False)
    return Start(config, network, stored)


def _own_checkpoint(config: PixelConfig) -> Checkpoint | None:
    """With one, a run no longer needs the model that it started from."""
    for folder in reversed(list_checkpoints(user_path(config.output_dir))):
        with suppress(DamagedCheckpointError):  # The engine reports it, and tries an older one too.
            checkpoint = Checkpoint(folder)
            return checkpoint if checkpoint.run.config.get("recipe") == config.recipe else None
    return None


def _open(config: PixelConfig) -> StoredModel:
    try:
        stored = open_model(str(config.init_from), config.init_weights)
    except UserError as error:
        raise UserError(f"init_from: {error}") from error
    if stored.network.family.condition != "none" or stored.usage.vae:
        held = stored.network.class_name + " for latents" * bool(stored.usage.vae)
        raise UserError(
            f"init_from {stored.origin} holds a {held}, "
            "and the pixel recipe needs an unconditional UNet for pixels."
        )
    return stored


def _stored_network(stored: StoredModel, config: PixelConfig) -> tuple[Network, UNetConfig]:
    network = stored.network if stored.network.class_name == "PixelUNet" else from_stock(stored.network)
    found, given = UNetConfig.describing(network.architecture), config.model.model_dump(exclude_unset=True)
    if misfits := [key for key in given.keys() - {"preset", "dropout"} if given[key] != found[key]]:
        changes = "; ".join(
            f"model.{key} is {given[key]}, but it has {found[key]}" for key in sorted(misfits)
        )
        raise UserError(
            f"init_from {stored.origin} is another network: {changes}.\n"
            "Leave out those keys and model.preset: only the dropout can change."
        )
    if config.augment_probability and not network.architecture["label_size"]:
        raise UserError(
            f"init_from {stored.origin} was built without augmentation, and cannot take its label. "
            "Set augment_probability to 0."
        )
    model = validate(UNetConfig, found | given)
    return Network("PixelUNet", network.architecture | {"dropout": model.dropout}), model


def _usage(config: PixelConfig, stored: StoredModel | None) -> dict[str, Any]:
    """The config's own keys, over those of a stored model with the same kind of objective."""
    kind = config.objective.kind
    if stored and "objective" not in config.model_fields_set:
        kind = stored.usage.objective.kind  # type: ignore[assignment]
    defaults = (
        stored.usage.model_dump() if stored and stored.usage.objective.kind == kind else PUBLISHED[kind]
    )
    return {
        name: defaults[name] | getattr(config, name).model_dump(exclude_unset=True)
        for name in ("objective", "sample")
    }
