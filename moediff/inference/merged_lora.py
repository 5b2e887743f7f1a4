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
from moediff.families.base.stored import StoredModel
from moediff.models.extra_losses import PREFIX as EXTRA_LOSSES


def merged_model(base: StoredModel, adapter: StoredModel, checkpoint: Checkpoint) -> StoredModel:
    """`adapter` is what `checkpoint` holds."""
    lora, targets = checked_settings(checkpoint, base.network)
    return replace(adapter, read=merged_weights(base.read, adapter.read, targets, lora))


def checked_settings(checkpoint: Checkpoint, network: Family) -> tuple[LoraSettings, Sequence[Target]]:
    """The checkpoint must hold the adapters that its `lora` section describes, and no others."""
    lora, model = validate(LoraSettings, checkpoint.run.config["lora"]), network.build()
    targets = find_targets(model, lora.targets)
    parameters = add_adapters(model, targets, lora).named_parameters()
    shapes = {name: parameter.shape for name, parameter in parameters if parameter.requires_grad}
    checkpoint.require_tensors(shapes, averaged=shapes, apart=EXTRA_LOSSES)
    return lora, targets
