"""Adding LoRA to a model: peft's on ordinary layers, and our own on stacked experts, which can be sharded."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from moediff.adapters.lora.settings import LoraSettings
from moediff.adapters.lora.targets import Target
from moediff.kernels.weights import LowRank
from moediff.moe.experts import Experts


class StackAdapter(nn.Module):
    """An adapter for each expert. Called with the stack of weights, it returns what a backend needs."""

    def __init__(self, target: Target, settings: LoraSettings) -> None:
        super().__init__()
        self.scale = settings.scale
        self.lora_A = nn.Parameter(torch.empty(target.count, settings.rank, target.columns))
        self.lora_B = nn.Parameter(torch.empty(target.count, target.rows, settings.rank))
        self.lora_magnitude_vector = (
            nn.Parameter(torch.empty(target.count, target.rows)) if settings.dora else None
        )

    def forward(self, stack: Tensor) -> LowRank:
        magnitude = self.lora_magnitude_vector
        gain = None if magnitude is None else magnitude / self._row_lengths(stack)
        return LowRank(self.lora_A, self.lora_B, gain, self.scale)

    @torch.no_grad()  # As in peft, no gradient passes through the norm.
    def _row_lengths(self, stack: Tensor) -> Tensor:
        """The norms of the rows of W + BA, from ‖w + bA‖² = ‖w‖² + b·(2Aw + AAᵀb), without the sum itself."""
        precise = torch.promote_types(stack.dtype, torch.float32)
        with torch.autocast(stack.device.type, enabled=False):
            a, b = self.lora_A.to(precise), self.scale * self.lora_B.to(precise)
            terms = 2 * (stack @ a.mT.to(stack.dtype)) + b @ (a @ a.mT)
            squares = torch.linalg.vector_norm(stack, dim=2, dtype=precise).square() + (b * terms).sum(2)
        # Where the adapter cancels a row, rounding could make the sum negative.
        return squares.clamp(min=torch.finfo(precise).tiny).sqrt()


def add_adapters(
    model: Any, targets: Sequence[Target], settings: LoraSettings, tables: Sequence[str] = ()
) -> Any:
    """Freeze all of `model` but its label `tables`, and add its adapters. All are on the meta device."""
    model.requires_grad_(False)
    with torch.device("meta"):
        if layers := [target for target in targets if not target.is_stack]:
            inject_adapter_in_model(peft_config(layers, settings), model)
        for target in targets:
            if target.is_stack:
                owner, _, stack = target.name.rpartition(".")
                model.get_submodule(owner).adapters[stack] = StackAdapter(target, settings)
    for name in tables:
        model.get_parameter(name).requires_grad_()
    return model


def peft_config(targets: Sequence[Target], settings: LoraSettings) -> LoraConfig:
    return LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        target_modules=[target.name for target in targets if not target.is_stack],
        target_parameters=[target.name for target in targets if target.is_stack] or None,
        init_lora_weights="gaussian" if settings.init == "gaussian" else True,
        use_dora=settings.dora,
        use_rslora=settings.rslora,
    )


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """Turn the adapters off, so that `model` computes what its base does.

    Use it only without gradients, because the adapters would be on again in the backward pass. peft's public
    switch is not used, as it also clears `requires_grad`, by which ZeRO-3 recognises frozen weights.
    """
    layers = [module for module in model.modules() if isinstance(module, LoraLayer | Experts)]
    were_off = [layer._disable_adapters for layer in layers]
    try:
        for layer in layers:
            layer._disable_adapters = True
        yield
    finally:
        for layer, was_off in zip(layers, were_off, strict=True):
            layer._disable_adapters = was_off
