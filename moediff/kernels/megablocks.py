"""MegaBlocks' (Gale et al.) gather and scatter around our own expert products.

Its `dMoE` layer is not used, because it has no per-expert bias, and copies the counts to the host.
"""

import sys
import warnings
from importlib.util import find_spec
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from moediff.errors import UserError
from moediff.kernels.grouped_mm import GroupedMmBackend
from moediff.kernels.plan import RoutingPlan
from moediff.kernels.routing import TorchRouting
from moediff.kernels.weights import Adapters, Weights

MAX_ELEMENTS = 2**31  # MegaBlocks' kernels compute addresses in 32 bits.


class MegaBlocksBackend(GroupedMmBackend):
    """MegaBlocks' kernels move every slot, empty or not, so expert choice needs a temporary [N, E, D]."""

    name = "megablocks"

    def __init__(self) -> None:
        # The package always imports its CUDA extension, which the two Triton operations do not use.
        if "megablocks_ops" not in sys.modules and find_spec("megablocks_ops") is None:
            sys.modules["megablocks_ops"] = ModuleType("megablocks_ops")
        # It warns about optional parts that are not installed.
        with warnings.catch_warnings(action="ignore"):
            from megablocks import ops
        self.ops = ops
        super().__init__(TorchRouting())

    def experts(
        self,
        x: Tensor,
        plan: RoutingPlan,
        weights: Weights,
        base: Tensor | None = None,
        sparse: bool = False,
        adapters: Adapters | None = None,
    ) -> Tensor:
        # Spare rows do no harm here: the experts leave zeros in them, in both directions.
        row = torch.arange(len(plan.token), dtype=torch.int32, device=x.device)
        in_place = plan._replace(token=row, slots=torch.where(row < plan.offsets[-1], row, -1)[:, None])
        rows = super().experts(self.permute(x, plan), in_place, weights, None, sparse, adapters)
        return self.combine(rows, plan, base)

    def permute_forward(self, x: Tensor, token: Tensor, slots: Tensor) -> Tensor:
        if len(token) == 0:
            return x.new_empty(0, x.shape[1])
        order, bin_ids, bins = _one_bin(slots, x.shape[1])
        rows = self.ops.gather(x.detach(), order, bin_ids, bins, slots.shape[1])
        return rows if len(rows) == len(token) else rows[: len(token)].clone()

    def combine_forward(self, rows: Tensor, slots: Tensor, base: Tensor | None) -> Tensor:
        if len(slots) == 0:
            return rows.new_empty(0, rows.shape[1])
        order, bin_ids, bins = _one_bin(slots, rows.shape[1])
        if len(rows) < len(order):
            rows = F.pad(rows, (0, 0, 0, len(order) - len(rows)))
        total = self.ops.scatter(rows.detach(), order, bin_ids, None, bins, slots.shape[1])
        return total if base is None else total + base


def _one_bin(slots: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """The slot of each row, then the empty slots. Bins only serve MegaBlocks' padding, so one will do."""
    size = slots.numel()
    if size * width >= MAX_ELEMENTS:
        raise UserError(
            "model.kernel=megablocks cannot move 2³¹ values at once. Lower train.micro_batch_size."
        )
    order = torch.where(slots < 0, size, slots).flatten().argsort(stable=True).int()
    return order, torch.zeros_like(order), order.new_full((1,), size)
