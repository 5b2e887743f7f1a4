"""A LoRA run as one model: its adapters are merged into the base as the weights are read."""

from collections.abc import Sequence
from dataclasses import replace

from moediff.adapters.lora.layers import add_adapters
from moediff.adapters.lora.settings import LoraSettings
from moediff.adapters.lora.targets import Target, find_targets
from moediff.adapters.lora.weights import merged_weights
from moediff.checkpoint.reader import Checkpoint
from moediff.config.section import validate
from moediff.families.base.family import Family
from moediff.families.base.label_tables import label_tables
from moediff.families.base.stored import StoredModel
from moediff.models.extra_losses import PREFIX as EXTRA_LOSSES


def merged_model(base: StoredModel, adapter: StoredModel, checkpoint: Checkpoint) -> StoredModel:
    """`adapter` is what `checkpoint` holds."""
    network = adapter.network if checkpoint.run.has_new_classes else base.network
    lora, targets = checked_settings(checkpoint, network)
    merged, tables = merged_weights(base.read, adapter.read, targets, lora), _trained_tables(lora, network)
    return replace(
        adapter, read=lambda name, *part: (adapter.read if name in tables else merged)(name, *part)
    )


def checked_settings(checkpoint: Checkpoint, network: Family) -> tuple[LoraSettings, Sequence[Target]]:
    """The checkpoint must hold the adapters that its `lora` section describes, and no others."""
    lora, model = validate(LoraSettings, checkpoint.run.config["lora"]), network.build()
    targets = find_targets(model, lora.targets)
    parameters = add_adapters(model, targets, lora, _trained_tables(lora, network)).named_parameters()
    shapes = {name: parameter.shape for name, parameter in parameters if parameter.requires_grad}
    checkpoint.require_tensors(shapes, averaged=shapes, apart=EXTRA_LOSSES)
    return lora, targets


def _trained_tables(lora: LoraSettings, network: Family) -> Sequence[str]:
    return label_tables(network) if lora.new_classes else ()
