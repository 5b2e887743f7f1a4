"""A DiT that starts from another's weights. It may gain experts, other classes or another size."""

import logging
from collections.abc import Sequence

from torch import Tensor

from moediff.checkpoint.reader import RangeReader
from moediff.config.loading import as_override
from moediff.config.section import flatten
from moediff.errors import UserError
from moediff.families.base.stored import StoredModel
from moediff.families.dit.upcycling import Upcycling
from moediff.models.dit_weights import InitialWeights
from moediff.models.embeddings import stretched_positions

logger = logging.getLogger(__name__)

LABEL_TABLE, POSITION_TABLE = "label_embedding.weight", "position_table"


def warm_start(stored: StoredModel, fresh: InitialWeights, class_names: Sequence[str] | None) -> RangeReader:
    """The stored weights, upcycled if only `fresh` has experts. Other classes get a new label table."""
    _require_same_variant(stored, fresh)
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
    # Another number of heads fits the same tensors, but would read them wrongly.
    if not all(name.endswith((LABEL_TABLE, POSITION_TABLE)) for name in misfits) or "num_heads" in changes:
        raise UserError(
            f"init_from {stored.origin} does not fit this model: {'; '.join(changes.values())}.\n"
            "Keep the model's shape; only its classes and input_size may change, and a dense model may gain "
            "experts. With recipe=denoise, the keys that `model` leaves out are the stored model's."
        )
    if "rope" in changes:
        logger.warning("The stored attention weights must now learn to work with other positions.")
    elif "rope_input_size" in changes:
        hint = as_override("model.rope_input_size", old["rope_input_size"])
        logger.warning("RoPE's positions now have another scale. To keep the stored one, set %s", hint)
    if "num_classes" not in changes and (renamed := stored.renamed_class(class_names)):
        changes["class_names"] = renamed
    new_labels = LABEL_TABLE in misfits or "num_classes" in changes or "class_names" in changes
    notes = [
        *changes.values(),
        *(["the positions are stretched to fit"] if POSITION_TABLE in misfits else []),
    ]
    notes += ["the label table is new, and all else is kept"] if new_labels else []
    if notes:
        logger.info("Unlike in the stored model, %s.", "; ".join(notes))
    if upcycling:
        logger.info("%s", upcycling.describe(stored.shapes))

    def read(name: str, start: int, stop: int) -> Tensor:
        if new_labels and name.endswith(LABEL_TABLE):
            return fresh(name, start, stop)
        if name == POSITION_TABLE:
            return stretched_positions(stored.tensor(name), *fresh.config.grid).flatten()[start:stop]
        if upcycling and upcycling.replaces(name):
            return upcycling(name, start, stop)
        return stored.read(name, start, stop)

    return read


def _require_same_variant(stored: StoredModel, fresh: InitialWeights) -> None:
    """diffusers' DiT and the original have the same tensors, but compute other things from them."""
    if (theirs := stored.network.settings.diffusers) != fresh.config.diffusers:
        hint = as_override("model.diffusers", theirs and theirs.model_dump(exclude_defaults=True))
        kind = "diffusers' DiT" if theirs else "the original DiT"
        raise UserError(
            f"init_from {stored.origin} holds {kind}, and model.diffusers describes another. Set {hint}."
        )


def _upcycling(stored: StoredModel, fresh: InitialWeights) -> Upcycling | None:
    parent, config = stored.network.settings, fresh.config
    if parent.moe or config.moe is None:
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
