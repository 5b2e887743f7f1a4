"""Which part of each parameter a rank has."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Placement(NamedTuple):
    """Where a rank has the tensor `name`: in `size` elements of the flattened `parameter`, from `first` on.

    A block's tensors may share one flat parameter. Under expert parallelism, a rank has only some experts.
    """

    name: str
    parameter: nn.Parameter
    first: int
    size: int
    whole_shape: torch.Size
    offset: int  # The whole tensor's elements that come before this rank's.
    is_split: bool


@dataclass(frozen=True)
class Shard:
    """Elements `start` to `stop` of a whole, flattened tensor, in a buffer such as an fp32 master."""

    name: str
    whole_shape: torch.Size
    start: int
    stop: int
    master: Tensor  # The buffer that the optimizer steps, and its key in the optimizer's state.
    master_offset: int

    @classmethod
    def of(cls, placement: Placement, start: int, length: int, master: Tensor, master_offset: int) -> "Shard":
        """The part of `placement` among the `length` elements of its parameter from `start` on, if any.

        Those elements lie in `master` from `master_offset` on.
        """
        low = min(max(placement.first, start), start + length)
        high = max(low, min(placement.first + placement.size, start + length))
        to_whole = placement.offset - placement.first
        name, shape = placement.name, placement.whole_shape
        return cls(name, shape, low + to_whole, high + to_whole, master, master_offset + low - start)

    @property
    def weights(self) -> Tensor:
        return self.within(self.master)

    def within(self, buffer: Tensor) -> Tensor:
        """A view of this shard in a buffer laid out like `master`, such as one of Adam's moments."""
        return buffer.detach().view(-1).narrow(0, self.master_offset, self.stop - self.start)
