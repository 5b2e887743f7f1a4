"""Sorting slots and moving rows: in torch operations, or by csrc/routing.cpp."""

import math

import torch
from torch import Tensor

from moediff.errors import summary
from moediff.kernels.extension import UnavailableError, load_extension
from moediff.kernels.plan import SortedSlots, sort_slots


class TorchRouting:
    def sort_slots(self, expert: Tensor, num_experts: int) -> SortedSlots:
        return sort_slots(expert, num_experts)

    def gather_rows(self, x: Tensor, token: Tensor) -> Tensor:
        """The rows of `x` [N, D] at `token` [R]. Without any tokens, they are zeros."""
        return x.index_select(0, token) if len(x) else x.new_zeros(len(token), x.shape[1])

    def sum_slots(self, rows: Tensor, slots: Tensor, gate: Tensor | None, base: Tensor | None) -> Tensor:
        """`base` plus each token's rows, summed in fp32 slot by slot.

        It uses no atomics, so it is deterministic.
        """
        if len(rows) == 0:
            return rows.new_zeros(len(slots), rows.shape[1]) if base is None else base.clone()
        total, has_one_slot = base, slots.shape[1] == 1
        for slot in [slots] if has_one_slot else slots.split(1, dim=1):
            row = slot.clamp(min=0)
            term = rows.index_select(0, row.squeeze(1)).masked_fill_(slot < 0, 0)
            if gate is not None:
                total = term * gate[row] if total is None else torch.addcmul(total, term, gate[row])
            elif total is None:
                total = term
            else:  # A single addition is rounded once in any dtype.
                total = (total if has_one_slot else total.float()) + term
        assert total is not None
        return total.to(rows.dtype)


class NativeRouting(TorchRouting):
    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        if self.on_gpu:
            major, minor = torch.cuda.get_device_capability(device)
            load_extension("routing", 10 * major + minor)
        else:
            load_extension("routing")
        self.operators = torch.ops.moediff_cuda if self.on_gpu else torch.ops.moediff_cpu
        try:  # A toolkit that is newer than the driver builds a library that loads, and cannot launch.
            self.sort_slots(torch.zeros(1, 1, dtype=torch.long, device=device), 1)
        except RuntimeError as error:
            raise UnavailableError(f"the routing kernels do not start. {summary(error)}") from error

    def sort_slots(self, expert: Tensor, num_experts: int) -> SortedSlots:
        # One thread scans each chunk, and one scans across the chunks. √n chunks keep both scans short.
        chunks, bins = math.isqrt(expert.numel()) + 1, num_experts + 1
        scratch, order, offsets, slots = (
            expert.new_empty(shape, dtype=torch.int32)
            for shape in [(chunks + 1, bins), (expert.numel(),), (bins,), expert.shape]
        )
        self.operators.sort_slots(expert, scratch, order, offsets, slots, self._stream(expert))
        return order, offsets, slots

    def gather_rows(self, x: Tensor, token: Tensor) -> Tensor:
        rows = x.new_empty(len(token), x.shape[1])
        self.operators.gather_rows(x, token, rows, self._stream(x))
        return rows

    def sum_slots(self, rows: Tensor, slots: Tensor, gate: Tensor | None, base: Tensor | None) -> Tensor:
        total = rows.new_empty(len(slots), rows.shape[1])
        self.operators.sum_slots(rows.contiguous(), slots, gate, base, total, self._stream(rows))
        return total

    def _stream(self, tensor: Tensor) -> int:
        return torch.cuda.current_stream(tensor.device).cuda_stream if self.on_gpu else 0
