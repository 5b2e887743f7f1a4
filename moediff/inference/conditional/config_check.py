"""Checking an adapter's stored tensors and encoder against its config."""

import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from moediff.adapters.conditional.config import AdapterConfig
from moediff.adapters.conditional.targets import PATTERNS, targets_of
from moediff.errors import UserError, either

logger = logging.getLogger(__name__)

Shapes = Mapping[str, tuple[int, ...]]

# A mapper is the first of these kinds whose tensor it has.
MAPPER_MARKS = {
    "vector": "mapper.ls.0.weight",
    "pyramid": "mapper.down.14.weight",
    "pyramid_xl": "mapper.down.0.weight",
}
PYRAMID_LEVEL = re.compile(r"mapper\.(block|out)\d")
ENCODER_IDENTITY = ("kind", "fingerprint", "output", "transforms")


def require_fit(
    name: str, config: AdapterConfig, base: Any, wanted: Shapes, tensors: Mapping[str, Tensor], origin: Path
) -> None:
    found = {key: tuple(tensor.shape) for key, tensor in tensors.items()}
    faults = [f"adapters.{name}.{fault}." for fault in _wrong_settings(config, base, wanted, found)]
    if not faults and (odd := _misfits(config, wanted, found)):
        faults.append(
            f"{len(odd)} tensor(s) are missing, unknown or of another shape, such as {odd[0]}: "
            f"{found.get(odd[0])} for {wanted.get(odd[0])}. Check base.path and adapters.{name}.encoder."
        )
    if faults:
        raise UserError("\n".join([f"{origin} does not fit the adapter {name}.", *faults]))
    if broken := [key for key, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise UserError(f"{origin} is damaged: {broken[0]} is not finite. Take an earlier checkpoint.")


def check_encoder(name: str, config: AdapterConfig, stored: Mapping[str, Any], origin: Path) -> None:
    """Refuse another encoder than a frozen adapter was trained with, and warn if it is trained further.

    The tensors' shapes cannot show this, as they fit any encoder of the same width.
    """
    own = config.encoder.model_dump(mode="json")
    # A tuned encoder's weights come with the adapter, whatever they started from.
    free = {"path", "tuned", *(["fingerprint"] if stored.get("tuned") else [])}
    keys = ["kind"] if own["kind"] != stored["kind"] else [key for key in own if key not in free]
    changed = [key for key in keys if stored.get(key) not in (None, own[key])]
    if not changed:
        return
    message = f"The adapter in {origin} was trained with another encoder: " + "; ".join(
        f"adapters.{name}.encoder.{key} is {own[key]}, but was {stored[key]}" for key in changed
    )
    if not config.optimize and any(key in ENCODER_IDENTITY for key in changed):
        raise UserError(f"{message}.\nGive it that encoder, or train it with adapters.{name}.optimize=true.")
    logger.warning("%s.", message)


def _wrong_settings(config: AdapterConfig, base: Any, wanted: Shapes, found: Shapes) -> Iterator[str]:
    mapper = next((kind for kind, mark in MAPPER_MARKS.items() if mark in found), None)
    if mapper not in (None, config.mapper):
        yield f"mapper is {config.mapper}, but the stored one is {mapper}"
    elif mapper == "vector" and (stored := found[MAPPER_MARKS[mapper]][-1]) != (
        own := wanted[MAPPER_MARKS[mapper]][-1]
    ):
        yield f"encoder makes vectors of {own} values, but the stored mapper takes {stored}"
    if not config.holds_encoder and any(key.startswith("encoder.") for key in found):
        yield "encoder.tuned must be true, as the stored adapter has its own encoder weights"

    layers, own_layers = _layers(found), _layers(wanted)
    shared = sorted(layers & own_layers)
    if layers != own_layers and not (config.init_subset and shared):
        modes = [
            mode
            for mode in PATTERNS
            if {f"base.{target.path}.{target.slot}" for target in targets_of(base, mode)} == layers
        ]
        kind = (
            f"those of {either(modes)}" if modes else f"those of no mode on this base, such as {min(layers)}"
        )
        cure = f". With init_subset, the {len(shared)} in common are loaded" if shared else ""
        yield f"mode is {config.mode}, but the {len(layers)} stored layers are {kind}{cure}"

    if (c_dim := found[f"{min(layers)}.gamma.weight"][1]) != config.c_dim:
        yield f"c_dim is {config.c_dim}, but the stored one is {c_dim}"
    downs = [(found[f"{layer}.A.weight"], wanted[f"{layer}.A.weight"]) for layer in shared]
    if any(stored[1:] == own[1:] and stored[0] != own[0] for stored, own in downs):
        ranks, share = {stored[0] for stored, _ in downs}, max(stored[0] / stored[1] for stored, _ in downs)
        rank = ranks.pop() if len(ranks) == 1 else f"{share:.3g} of each layer's inputs"
        yield f"rank is {config.rank}, but the stored one is {rank}"


def _misfits(config: AdapterConfig, wanted: Shapes, found: Shapes) -> list[str]:
    def may_be_new(key: str) -> bool:
        if key.startswith("encoder."):  # A tuned encoder can start from its own pretrained file.
            return True
        return config.init_subset and bool(key.startswith("base.") or PYRAMID_LEVEL.match(key))

    def may_be_left(key: str) -> bool:
        """Whether a stored tensor may go unused.

        The mode is checked already, and unread levels are not built.
        """
        return bool(key.startswith("base.") or PYRAMID_LEVEL.match(key))

    return [
        *(key for key in wanted if (found[key] != wanted[key] if key in found else not may_be_new(key))),
        *(key for key in found if key not in wanted and not may_be_left(key)),
    ]


def _layers(shapes: Shapes) -> set[str]:
    return {key.removesuffix(".A.weight") for key in shapes if re.fullmatch(r"base\..*lora\.A\.weight", key)}
