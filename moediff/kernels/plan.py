"""The routing plan: any router's choice, as rows sorted by expert.

Shapes here and in the backends: N tokens, K slots per token, E experts, R rows,
D hidden size, W expert width, H pre-activation width (W, or 2W for SwiGLU).
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Choice(NamedTuple):
    """What a router decides."""

    expert: Tensor  # [N, K] int64: the expert in each slot, `num_experts` in an empty one
    gate: Tensor  # [N, K] float32
    num_experts: int
    # An upper bound on the filled slots, which keeps shapes static. Without it, counting them syncs the
    # device.
    max_rows: int | None

    def load(self) -> Tensor:
        """The number of rows of each expert [E], counted without a device synchronisation."""
        expert = self.expert.flatten()
        counts = expert.new_zeros(self.num_experts + 1).index_add_(0, expert, torch.ones_like(expert))
        return counts[:-1].float()


class RoutingPlan(NamedTuple):
    """One row for each chosen (token, expert) pair.

    Rows from `offsets[-1]` on are spare: they only pad the plan to a static size.
    """

    token: Tensor  # [R] int32: the token that each row reads
    gate: Tensor  # [R] float32: the weight of each row's output; carries the router's gradient
    offsets: Tensor  # [E + 1] int32: expert e owns rows offsets[e] to offsets[e + 1]
    slots: Tensor  # [N, K] int32: the rows of each token, -1 for an empty slot

    def head(self, rows: int) -> "RoutingPlan":
        """The plan with only its first `rows` rows, for a caller that knows the rest to be spare."""
        return self._replace(token=self.token[:rows], gate=self.gate[:rows])


# All int32: the slots [N·K] in order of expert and then of token, and a plan's `offsets` and `slots`.
SortedSlots = tuple[Tensor, Tensor, Tensor]


def sort_slots(expert: Tensor, num_experts: int) -> SortedSlots:
    sorted_expert, order = expert.flatten().sort(stable=True)
    boundaries = torch.arange(num_experts + 1, device=expert.device)
    offsets = torch.searchsorted(sorted_expert, boundaries, out_int32=True)
    row = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    return order.int(), offsets, torch.where(expert < num_experts, row.view(expert.shape), -1).int()


def make_plan(choice: Choice, sort: Callable[[Tensor, int], SortedSlots] = sort_slots) -> RoutingPlan:
    order, offsets, slots = sort(choice.expert.contiguous(), choice.num_experts)
    order = order[: int(offsets[-1]) if choice.max_rows is None else choice.max_rows]
    return RoutingPlan(order // slots.shape[1], choice.gate.flatten().index_select(0, order), offsets, slots)
