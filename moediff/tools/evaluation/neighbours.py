"""Improved precision and recall (Kynkäänniemi et al.), a block of distances at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

NEIGHBOURS = 3
BLOCK = 2048
# A margin relative to a point's squared norm. Without it, rounding would decide whether a duplicate lies
# within a radius of 0.
ROUNDING = 1e-10


@dataclass(frozen=True)
class Manifold:
    """A ball around each point that reaches its third nearest other point."""

    points: Tensor
    squared_radii: Tensor

    @classmethod
    def around(cls, points: Tensor, block: int = BLOCK) -> "Manifold":
        # One extra neighbour is kept, since each point's nearest is itself.
        nearest = points.new_full((len(points), NEIGHBOURS + 1), torch.inf, dtype=torch.float64)

        def keep_nearest(rows: slice, distances: Tensor) -> None:
            candidates = torch.cat([nearest[rows], distances], dim=1)
            nearest[rows] = candidates.topk(NEIGHBOURS + 1, largest=False).values

        for rows, columns, distances in _squared_distances(points, points, block, upper_half=True):
            keep_nearest(rows, distances)
            if rows != columns:
                keep_nearest(columns, distances.T)
        return cls(points, nearest[:, -1] + ROUNDING * points.norm(dim=1).square())


def precision_and_recall(samples: Manifold, reference: Manifold, block: int = BLOCK) -> tuple[float, float]:
    """The share of samples inside the reference's balls, and of the reference inside the samples'."""
    precise = torch.zeros_like(samples.squared_radii, dtype=torch.bool)
    recalled = torch.zeros_like(reference.squared_radii, dtype=torch.bool)
    for rows, columns, distances in _squared_distances(samples.points, reference.points, block):
        precise[rows] |= (distances <= reference.squared_radii[columns]).any(1)
        recalled[columns] |= (distances <= samples.squared_radii[rows, None]).any(0)
    return int(precise.sum()) / len(precise), int(recalled.sum()) / len(recalled)


def _squared_distances(
    first: Tensor, second: Tensor, block: int, upper_half: bool = False
) -> Iterator[tuple[slice, slice, Tensor]]:
    for top in range(0, len(first), block):
        rows = slice(top, top + block)
        these = first[rows].double()
        norms = these.square().sum(1, keepdim=True)
        for left in range(top if upper_half else 0, len(second), block):
            columns = slice(left, left + block)
            those = second[columns].double()
            yield (
                rows,
                columns,
                (norms + those.square().sum(1)).addmm_(these, those.T, alpha=-2).clamp_(min=0),
            )
