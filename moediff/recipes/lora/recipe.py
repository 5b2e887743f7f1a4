"""LoRA: the base stays frozen, and checkpoints hold only its adapters."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from moediff.adapters.lora.layers import add_adapters
from moediff.adapters.lora.targets import find_targets
from moediff.adapters.lora.weights import initial_weights
from moediff.checkpoint.reader import RangeReader
from moediff.families.base.stored import WeightsName
from moediff.inference.loading import NOTHING_MOVED
from moediff.inference.lora_runs import fits_peft, write_peft_folder
from moediff.recipes.from_base import FromBaseRecipe


class WithAdapters(FromBaseRecipe):
    """Put first among a recipe's bases, it trains the adapters of the `lora` section instead of the model."""

    saves_buffers = False
    flattens_blocks = False  # peft reads and switches its layers' parameters.

    def __init__(self, config: Any, notes: Sequence[str] = ()) -> None:
        super().__init__(config, notes)
        self.targets = find_targets(self.network.build(), config.lora.targets)

    def describe(self) -> list[str]:
        lora = self.config.lora
        parameters = sum(each.numel() for each in self.build_model().parameters() if each.requires_grad)
        return [
            *super().describe(),
            f"{'DoRA' if lora.dora else 'LoRA'}: rank {lora.rank}, scale {lora.scale:.3g}, "
            f"on {len(self.targets)} weights, {parameters:,} parameters",
        ]

    def defines_run(self, key: str) -> bool:
        return key.startswith("lora.") or super().defines_run(key)

    def build_model(self) -> nn.Module:
        return add_adapters(super().build_model(), self.targets, self.config.lora)

    def initial_weights(self) -> RangeReader:
        return initial_weights(super().initial_weights(), self.targets, self.config.lora, self.config.seed)

    def write_snapshot(self, checkpoint: Path, weights: WeightsName, folder: Path) -> None:
        if fits_peft(self.targets, self.config.lora):
            write_peft_folder(checkpoint, weights, NOTHING_MOVED, folder)
        else:
            super().write_snapshot(checkpoint, weights, folder)


class LoraRecipe(WithAdapters):
    def changed_defaults(self, config: Any) -> Mapping[str, Mapping[str, Any]]:
        """As the published recipe has it: no variance term, and no average."""
        return {"objective": {"variance_loss": False}, "sample": {"weights": "live"}}
