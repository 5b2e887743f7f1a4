"""Readers for the weights of an adapted model: their initial values, and their merge into the base."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moediff.adapters.lora.settings import LoraSettings
from moediff.adapters.lora.targets import Target
from moediff.checkpoint.reader import RangeReader
from moediff.seeding import random_stream


class Adapter(NamedTuple):
    """The LoRA tensors of one matrix, or of a stack of matrices if they have a leading axis."""

    a: Tensor  # [rank, columns]
    b: Tensor  # [rows, rank]
    magnitude: Tensor | None  # [rows], under DoRA.

    def applied_to(self, weight: Tensor, scale: float) -> Tensor:
        """W + scale·BA in the dtype of `weight`. DoRA then gives each row the length `magnitude`."""
        adapted = weight + (scale * self.b.to(weight.dtype)) @ self.a.to(weight.dtype)
        if self.magnitude is None:
            return adapted
        length = adapted.detach().norm(dim=-1).float()  # As in peft, no gradient passes through the norm.
        return adapted * (self.magnitude / length)[..., None]


def read_adapter(read: RangeReader, target: Target, settings: LoraSettings, index: int) -> Adapter:
    """The adapter of matrix number `index` of the target."""
    return Adapter(
        read_slice(read, target.key("lora_A"), index, settings.rank, target.columns),
        read_slice(read, target.key("lora_B"), index, target.rows, settings.rank),
        read_slice(read, target.key("lora_magnitude_vector"), index, target.rows) if settings.dora else None,
    )


def initial_weights(
    base: RangeReader, targets: Sequence[Target], settings: LoraSettings, seed: int
) -> RangeReader:
    """A reader of the adapted model's initial weights, with which it computes what its base does."""
    makers: dict[str, Callable[[int, int], Tensor]] = {}
    for target in targets:
        draw = partial(_draw_a, target, settings, seed)
        makers[target.key("lora_A")] = partial(from_matrices, draw, settings.rank * target.columns)
        makers[target.key("lora_B")] = partial(_initial_b, base, target, settings)
        makers[target.key("lora_magnitude_vector")] = partial(_row_lengths, base, target)

    def read(name: str, start: int, stop: int) -> Tensor:
        if name in makers:
            return makers[name](start, stop)
        return base(name.replace(".base_layer.", "."), start, stop)

    return read


def merged_weights(
    base: RangeReader, adapter: RangeReader, targets: Sequence[Target], settings: LoraSettings
) -> RangeReader:
    """A reader of the merged weights, under the base's names. It holds one matrix in memory at a time."""
    by_weight = {target.weight: target for target in targets}

    @lru_cache(maxsize=1)  # A large matrix is read in several chunks.
    def merge(name: str, index: int) -> Tensor:
        target = by_weight[name]
        # Merge in fp64, so that the result's checksum does not depend on a machine's order of summation.
        weight = read_slice(base, target.weight, index, target.rows, target.columns).double()
        return read_adapter(adapter, target, settings, index).applied_to(weight, settings.scale).float()

    def read(name: str, start: int, stop: int) -> Tensor:
        if (target := by_weight.get(name)) is None:
            return base(name, start, stop)
        return from_matrices(partial(merge, name), target.rows * target.columns, start, stop)

    return read


def read_slice(read: RangeReader, name: str, index: int, *shape: int) -> Tensor:
    size = math.prod(shape)
    return read(name, index * size, (index + 1) * size).view(shape)


def from_matrices(make: Callable[[int], Tensor], size: int, start: int, stop: int) -> Tensor:
    """A flat range of a stack of matrices with `size` elements each. Only the matrices in range are made."""
    first = start // size
    matrices = [make(index).flatten() for index in range(first, -(-stop // size))]
    return torch.cat(matrices)[start - first * size : stop - first * size]


def _draw_a(target: Target, settings: LoraSettings, seed: int, expert: int) -> Tensor:
    """The initial A of one expert, from one of peft's two distributions."""
    random, size = random_stream(seed, "lora", target.name, expert), settings.rank * target.columns
    if settings.init == "gaussian":
        return torch.from_numpy(random.standard_normal(size, dtype=np.float32)) / settings.rank
    return (2 * torch.from_numpy(random.random(size, dtype=np.float32)) - 1) / target.columns**0.5


def _initial_b(base: RangeReader, target: Target, settings: LoraSettings, start: int, stop: int) -> Tensor:
    """B starts at zero, except under DoRA in rows where the base's weight is all zeros.

    DoRA cannot normalise such a row, which a flow model has for its unused variance. The row gets a direction
    here, and its magnitude of 0 keeps its output unchanged.
    """
    if not settings.dora:
        return torch.zeros(stop - start)
    rank, first = settings.rank, start // settings.rank
    is_empty = _row_lengths(base, target, first, -(-stop // rank)) == 0
    return is_empty.float().repeat_interleave(rank)[start - first * rank : stop - first * rank]


def _row_lengths(base: RangeReader, target: Target, start: int, stop: int) -> Tensor:
    rows = base(target.weight, start * target.columns, stop * target.columns).view(-1, target.columns)
    return rows.double().norm(dim=1).float()
