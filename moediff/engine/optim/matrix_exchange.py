"""Brings each matrix whole to one rank, from the ranks that own its pieces, and takes the result back."""

from bisect import insort
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from moediff.distributed.cluster import Cluster
from moediff.models.hidden_matrices import MatrixShape

# A rank works on this many elements at a time, or on one matrix, which bounds the temporary memory.
BATCH_ELEMENTS = 2**24


class Owned(NamedTuple):
    """This rank's elements of a flattened whole tensor, from `start` on."""

    start: int
    values: Tensor


class _Matrix(NamedTuple):
    name: str
    start: int  # In the flattened whole tensor.


Ranges = Mapping[str, Sequence[tuple[int, int, int]]]  # Each tensor's (start, stop, rank), in order.


class Round:
    """Matrices of one shape, which are dealt out to the ranks in turn and travel in one all-to-all."""

    def __init__(
        self,
        shape: MatrixShape,
        matrices: Sequence[_Matrix],
        ranges: Ranges,
        owned: Mapping[str, Owned],
        cluster: Cluster,
    ) -> None:
        self.shape, self.count, self.device = shape, len(matrices), cluster.device
        self.own = slice(cluster.rank, None, cluster.ranks)  # The matrices that this rank works on.
        self.send_sizes, self.receive_sizes = [0] * cluster.ranks, [0] * cluster.ranks
        self.pieces: list[Tensor] = []  # Views of the owned values, in the order in which they are sent.
        piece_matrices, arriving = [], []
        for worker in range(cluster.ranks):
            for number in range(worker, len(matrices), cluster.ranks):
                name, first = matrices[number]
                for start, stop, rank in ranges[name]:
                    low, high = max(start, first), min(stop, first + shape.size)
                    if low < high and rank == cluster.rank:
                        self.pieces.append(owned[name].values[low - start : high - start])
                        self.send_sizes[worker] += high - low
                        piece_matrices.append(number)
                    if low < high and worker == cluster.rank:
                        arriving.append((rank, high - low))
                        self.receive_sizes[rank] += high - low
        self.piece_sizes = [len(piece) for piece in self.pieces]
        self.piece_matrices = torch.tensor(piece_matrices, dtype=torch.long, device=self.device)
        # Pieces arrive sorted by their sender, and are needed in the order of their matrices.
        self.joined_sizes = [size for _, size in arriving]
        self.to_arrival = sorted(range(len(arriving)), key=lambda index: arriving[index][0])
        self.to_joined = sorted(range(len(arriving)), key=self.to_arrival.__getitem__)
        self.arrival_sizes = [self.joined_sizes[index] for index in self.to_arrival]

    def nonzero_matrices(self) -> Tensor:
        """Whether each of this rank's matrices has a value other than zero. All ranks call this together."""
        magnitudes = torch.zeros(self.count, device=self.device)
        if self.pieces:
            of_pieces = torch.stack(torch._foreach_norm(self.pieces, float("inf")))
            magnitudes.index_add_(0, self.piece_matrices, of_pieces.to(self.device))
        dist.all_reduce(magnitudes)
        return magnitudes[self.own] > 0

    def transform(self, function: Callable[[Tensor], Tensor]) -> None:
        """Replace the owned values by `function` of the matrices [B, m, n]. All ranks call this together."""
        sent = self._joined(self.pieces)
        received = sent.new_empty(sum(self.receive_sizes))
        dist.all_to_all_single(received, sent, self.receive_sizes, self.send_sizes)
        whole = self._reordered(received, self.arrival_sizes, self.to_joined)
        result = function(whole.view(len(whole) // self.shape.size, *self.shape))
        returned = self._reordered(result.flatten(), self.joined_sizes, self.to_arrival)
        dist.all_to_all_single(sent, returned, self.send_sizes, self.receive_sizes)
        if self.pieces:
            torch._foreach_copy_(self.pieces, sent.split_with_sizes(self.piece_sizes))

    def _reordered(self, values: Tensor, sizes: list[int], order: list[int]) -> Tensor:
        parts = values.split_with_sizes(sizes)
        return self._joined([parts[index] for index in order])

    def _joined(self, parts: list[Tensor]) -> Tensor:
        # The owned values are on the host if the optimizer is offloaded.
        return torch.cat(parts).to(self.device) if parts else torch.empty(0, device=self.device)


def plan_rounds(
    shapes: Mapping[str, MatrixShape], owned: Mapping[str, Owned], cluster: Cluster
) -> list[Round]:
    """The rounds that cover all matrices of these tensors. All ranks call this together."""
    own_ranges = {name: (start, start + len(values)) for name, (start, values) in owned.items()}
    ranges: dict[str, list[tuple[int, int, int]]] = {name: [] for name in shapes}
    for rank, of_rank in enumerate(cluster.gather(own_ranges)):
        for name, (start, stop) in of_rank.items():
            insort(ranges[name], (start, stop, rank))
    by_shape: dict[MatrixShape, list[_Matrix]] = {}
    for name, shape in shapes.items():
        starts = range(0, ranges[name][-1][1], shape.size)
        by_shape.setdefault(shape, []).extend(_Matrix(name, start) for start in starts)
    rounds = []
    for shape, matrices in by_shape.items():
        count = max(1, BATCH_ELEMENTS // shape.size) * cluster.ranks
        for first in range(0, len(matrices), count):
            rounds.append(Round(shape, matrices[first : first + count], ranges, owned, cluster))
    return rounds
