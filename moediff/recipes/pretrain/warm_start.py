"""`init_from`: a new run that starts from another run's weights."""

import logging

from torch import Tensor

from moediff.checkpoint.reader import RangeReader
from moediff.config.loading import as_override
from moediff.config.section import flatten
from moediff.errors import UserError
from moediff.families.base.stored import StoredModel
from moediff.families.dit.upcycling import Upcycling
from moediff.files import user_path
from moediff.inference.loading import open_model
from moediff.models.dit_weights import InitialWeights
from moediff.recipes.pretrain.config import PretrainConfig

logger = logging.getLogger(__name__)

LABEL_TABLE = "label_embedding.weight"


def warm_start(config: PretrainConfig, fresh: InitialWeights, class_names: list[str] | None) -> RangeReader:
    """The weights of `init_from`, upcycled if only `fresh` has experts. Other classes get new labels."""
    weights, objective = config.init_weights, config.objective.kind
    stored = open_model(user_path(str(config.init_from)), weights)
    if not stored.network.dit:
        raise UserError(f"init_from {stored.origin} holds a {stored.network.class_name}, not a DiT.")
    upcycling = _upcycling(stored, fresh)
    old, new = flatten(stored.network.architecture), flatten(fresh.config.architecture())
    changes = {
        key: f"model.{key} was {old.get(key)} and is now {new.get(key)}"
        for key in old | new
        if old.get(key) != new.get(key) and not (upcycling and key.startswith("moe"))
    }

    misfits = [
        name
        for name in stored.shapes | fresh.shapes
        if stored.shapes.get(name) != fresh.shapes.get(name) and not (upcycling and upcycling.replaces(name))
    ]
    # Other heads fit the same tensors, but read them as nonsense.
    if set(misfits) - {LABEL_TABLE} or "num_heads" in changes:
        raise UserError(
            f"init_from {stored.origin} does not fit this model: {'; '.join(changes.values())}.\n"
            "Keep the model's shape; only its classes may change, and a dense model may gain experts."
        )

    if "num_classes" not in changes and (renamed := stored.renamed_class(class_names)):
        changes["class_names"] = renamed
    new_labels = LABEL_TABLE in misfits or "num_classes" in changes or "class_names" in changes
    notes = [*changes.values(), *(["the label table is new, and all else is kept"] if new_labels else [])]
    logger.info(
        "Starting from the %s weights of %s%s.",
        weights,
        stored.origin,
        "".join(f"; {note}" for note in notes),
    )
    if upcycling:
        logger.info("%s", upcycling.describe())
    if (was := stored.usage.objective.kind) != objective:
        logger.warning("They were trained with objective.kind=%s, and must now learn %s.", was, objective)
    if (before := stored.usage.vae) and config.vae:
        for key in "scaling", "latents_mean", "latents_std":
            if (value := getattr(before, key)) not in (None, getattr(config.vae, key)):
                hint = as_override(f"vae.{key}", value)
                logger.warning("They were trained on latents of another %s. To keep it, set %s", key, hint)

    def read(name: str, start: int, stop: int) -> Tensor:
        if new_labels and name == LABEL_TABLE:
            return fresh(name, start, stop)
        if upcycling and upcycling.replaces(name):
            return upcycling(name, start, stop)
        return stored.read(name, start, stop)

    return read


def _upcycling(stored: StoredModel, fresh: InitialWeights) -> Upcycling | None:
    parent, config = stored.network.dit, fresh.config
    if parent is None or parent.moe or config.moe is None:
        return None
    try:
        if parent.hidden_size != config.hidden_size:  # No other width of the experts would help.
            raise UserError(
                f"model.hidden_size was {parent.hidden_size} and is now {config.hidden_size}.\n"
                "Keep the model's shape."
            )
        return Upcycling(parent, stored.read, fresh)
    except UserError as error:
        raise UserError(f"init_from {stored.origin} cannot be upcycled: {error}") from None
