"""Many weights of a block as one flat parameter, so that DeepSpeed's work is per block, not per weight."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moediff.kernels.autograd import first_order


class Member(NamedTuple):
    module: nn.Module
    attribute: str
    shape: torch.Size


class FlatWeights:
    """`parameter` holds the `members` one after another. Before each call of `block` they become views of it.

    ZeRO-3 gathers into `buffer`, in the dtype of the matmuls. Its storage is emptied on release and filled
    again for backward, so the views that autograd has saved keep no memory in between.
    """

    def __init__(
        self, block: nn.Module, parameter: nn.Parameter, members: Sequence[Member], dtype: torch.dtype
    ) -> None:
        self.block, self.parameter, self.members, self.dtype = block, parameter, members, dtype
        self.buffer = parameter.new_empty(0, dtype=dtype)
        self.is_buffered = False
        self.meta_tensors = [
            torch.empty(each.shape, dtype=parameter.dtype, device="meta") for each in members
        ]
        for (module, attribute, _shape), meta_tensor in zip(members, self.meta_tensors, strict=True):
            delattr(module, attribute)
            setattr(module, attribute, meta_tensor)

    def allocate(self, size: int) -> Tensor:
        """The buffer, with room for `size` elements: the weights and ZeRO-3's padding."""
        self.is_buffered = True
        self.buffer.untyped_storage().resize_(size * self.buffer.element_size())
        return self.buffer if len(self.buffer) == size else self.buffer.resize_(size)

    def free(self) -> None:
        self.is_buffered = False
        if self.buffer.is_cuda:  # The gather stream owns the memory, and queued kernels may still read it.
            self.buffer.record_stream(torch.cuda.current_stream())
        self.buffer.untyped_storage().resize_(0)

    def set_views(self, *_: Any) -> None:
        """A forward pre-hook of the block. The views stay in place for activation checkpointing."""
        with torch.enable_grad():  # A recomputation needs gradients even if the last call had none.
            views = _Views.apply(self.parameter, self)
        if self.dtype != self.parameter.dtype and not torch.is_autocast_enabled(self.parameter.device.type):
            # A call outside autocast, such as a pixel model's preview, computes in the weights' own dtype.
            views = [view.to(self.parameter.dtype) for view in views]
        for (module, attribute, _shape), view in zip(self.members, views, strict=True):
            module.__dict__[attribute] = view


class _Views(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, flat: FlatWeights) -> tuple[Tensor, ...]:
        # `.data` has a version counter of its own, so refilling the buffer does not invalidate the views.
        values = (flat.buffer[: len(parameter)] if flat.is_buffered else parameter).data
        return tuple(torch._utils._unflatten_dense_tensors(values, flat.meta_tensors))

    @staticmethod
    @first_order
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return torch._utils._flatten_dense_tensors(gradients), None


@contextmanager
def without_children(blocks: Sequence[nn.Module]) -> Iterator[None]:
    """Hide submodules that have no parameter left, as DeepSpeed hooks and walks all that it finds."""
    children = [block._modules for block in blocks]
    try:
        for block in blocks:
            block.__dict__["_modules"] = {}
        yield
    finally:
        for block, own in zip(blocks, children, strict=True):
            block.__dict__["_modules"] = own
