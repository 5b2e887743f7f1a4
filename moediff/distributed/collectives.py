"""Differentiable collectives. Every rank of the group must make the same calls in the same order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

# The collectives on one flat tensor. Newer versions of torch warn of their old names.
all_gather_into = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_into = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@torch.compiler.disable
def all_reduce_sum(values: Tensor, group: ProcessGroup) -> Tensor:
    """The sum over the group. Each rank's input receives the gradients of all ranks' results."""
    return _AllReduceSum.apply(values, group)


@torch.compiler.disable
def all_gather(values: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    """All ranks' values joined along `dim` in rank order, without gradient."""
    values = values.detach().contiguous()
    parts = [torch.empty_like(values) for _ in range(group.size())]
    dist.all_gather(parts, values, group=group)
    return torch.cat(parts, dim)


@torch.compiler.disable
def all_gather_with_gradient(values: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    """Like `all_gather`. Each rank's input receives the gradients of its part of all ranks' results."""
    return _AllGather.apply(values, group, dim)


def exchange_counts(counts: Tensor, group: ProcessGroup) -> Tensor:
    """Send row r of `counts` to rank r, and return the rows that arrive. It has no gradient."""
    received = torch.empty_like(counts)
    dist.all_to_all_single(received, counts, group=group)
    return received


class AllToAll:
    """Starts to send the next `send[r]` rows to each rank r, and to receive `receive[r]` rows from each.

    What runs between this and `wait` overlaps the transfer, in backward too. Several `tables` [R, any]
    travel in one transfer, each with its own dtype, which must be at least as wide as the first one's.
    """

    def __init__(
        self, tables: Sequence[Tensor], send: list[int], receive: list[int], group: ProcessGroup
    ) -> None:
        self._route = _Route(send, receive, group)
        self._ticket = _StartTransfer.apply(self._route, *tables)

    def wait(self) -> tuple[Tensor, ...]:
        return _FinishTransfer.apply(self._ticket, self._route)

    def send_back(self, *tables: Tensor) -> "AllToAll":
        return AllToAll(tables, self._route.receive, self._route.send, self._route.group)


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return all_reduce_sum(grad, ctx.group), None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: ProcessGroup, dim: int) -> Tensor:
        ctx.group, ctx.dim = group, dim
        return all_gather(values, group, dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        sent = torch.stack(grad.chunk(ctx.group.size(), ctx.dim)).contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=ctx.group)
        return received.sum(0), None, None


@dataclass
class _Route:
    send: list[int]
    receive: list[int]
    group: ProcessGroup
    # These are set only during a transfer, because the autograd graph keeps this object until backward.
    work: Any = None
    received: Tensor | None = None
    widths: Sequence[int] = ()
    dtypes: Sequence[torch.dtype] = ()

    def start(self, tables: Sequence[Tensor], send: list[int], receive: list[int]) -> Tensor:
        """Start the transfer.

        The returned placeholder links its start to its finish in the autograd graph, so that nothing can read
        the rows too early.
        """
        first, *others = (table.contiguous() for table in tables)
        # This reinterprets the bits, and does not convert the values.
        parts = [first, *(table.view(first.dtype) for table in others)]
        self.widths, self.dtypes = [part.shape[1] for part in parts], [table.dtype for table in tables]
        rows = torch.cat(parts, dim=1) if others else first
        self.received = rows.new_empty(sum(receive), rows.shape[1])
        self.work = dist.all_to_all_single(
            self.received, rows, receive, send, group=self.group, async_op=True
        )
        return rows.new_empty(())

    def finish(self) -> tuple[Tensor, ...]:
        self.work.wait()
        received, self.work, self.received = self.received, None, None
        assert received is not None
        if len(self.widths) == 1:
            return (received,)
        first, *others = (
            part.clone(memory_format=torch.contiguous_format)
            for part in received.split_with_sizes(self.widths, dim=1)
        )
        return first, *(part.view(dtype) for part, dtype in zip(others, self.dtypes[1:], strict=True))


class _StartTransfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: _Route, *tables: Tensor) -> Tensor:
        ctx.route = route
        return route.start(tables, route.send, route.receive)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.route.finish()


class _FinishTransfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, route: _Route) -> tuple[Tensor, ...]:
        ctx.route = route
        return route.finish()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return ctx.route.start(gradients, ctx.route.receive, ctx.route.send), None
