"""Where a pixel run starts: at a new network with the published settings, or at a stored one with its own."""

from typing import NamedTuple

from moediff.checkpoint.reader import Checkpoint, readable_checkpoints
from moediff.config.section import validate
from moediff.diffusion.augmentation import LABEL_SIZE
from moediff.errors import UserError
from moediff.families.base.family import Network
from moediff.families.base.stored import StoredModel, Usage
from moediff.families.unet.config import UNetConfig
from moediff.files import user_path
from moediff.inference.loading import checkpoint_model
from moediff.models.unet import from_stock
from moediff.recipes.pixel.config import PUBLISHED, PixelConfig
from moediff.recipes.stored_start import given_keys, open_start, under_given_keys


class Start(NamedTuple):
    config: PixelConfig  # With every default filled in.
    network: Network
    stored: StoredModel | None  # What `init_from` holds, unless the run has a checkpoint.


def starting_point(config: PixelConfig) -> Start:
    stored: StoredModel | None = None
    resumed: StoredModel | None = None
    if checkpoint := _own_checkpoint(config):  # The engine refuses any change to its `model` keys.
        resumed, given = checkpoint_model(checkpoint, None), given_keys(config, "model")
        model = validate(UNetConfig, checkpoint.run.config["model"] | given)
        network = Network("PixelUNet", resumed.network.architecture | {"dropout": model.dropout})
    elif config.init_from:
        stored = _open(config)
        network, model = _stored_network(stored, config)
    else:
        model = config.model
        network = Network("PixelUNet", model.architecture(LABEL_SIZE if config.augment_probability else 0))
        network = Network.of(network.build())  # With diffusers' defaults written out, as they may change.
    usage = _usage(config, resumed or stored)
    config = config.model_copy(update={"model": model, "objective": usage.objective, "sample": usage.sample})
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
    newest = next(readable_checkpoints(user_path(config.output_dir)), None)
    return newest if newest and newest.run.config.get("recipe") == config.recipe else None


def _open(config: PixelConfig) -> StoredModel:
    stored = open_start("init_from", str(config.init_from), config.init_weights)
    if stored.network.family.condition != "none" or stored.usage.vae:
        held = stored.network.class_name + " for latents" * bool(stored.usage.vae)
        raise UserError(
            f"init_from {stored.origin} holds a {held}, "
            "and the pixel recipe needs an unconditional UNet for pixels."
        )
    return stored


def _stored_network(stored: StoredModel, config: PixelConfig) -> tuple[Network, UNetConfig]:
    network = stored.network if stored.network.class_name == "PixelUNet" else from_stock(stored.network)
    found, given = UNetConfig.describing(network.architecture), given_keys(config, "model")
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


def _usage(config: PixelConfig, stored: StoredModel | None) -> Usage:
    """The config's own keys, over those of a stored model with the same kind of objective."""
    kind = given_keys(config, "objective").get("kind")
    if stored and kind in (None, stored.usage.objective.kind):
        return under_given_keys(stored.usage.model_dump(include={"objective", "sample"}), config)
    published = PUBLISHED[config.objective.kind]
    objective = {"kind": config.objective.kind, **published["objective"]}
    return under_given_keys(published | {"objective": objective}, config)
