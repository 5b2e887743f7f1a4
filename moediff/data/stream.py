"""The endless stream of examples that a run sees.

Examples are numbered from the start of the run. The sample that example n shows, and all its random
numbers, depend only on the seed and n. So any layout sees the same batches, and a resume needs only n.
"""

from collections.abc import Generator
from contextlib import closing
from functools import lru_cache
from itertools import count
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from moediff.data.batch_ring import Ring, Shapes
from moediff.data.bucket_order import BucketOrder
from moediff.data.workers import TASKS_AHEAD, in_workers
from moediff.seeding import random_stream

Batch = dict[str, Tensor]
Example = dict[str, np.ndarray]
Picks = list[tuple[int, int]]  # Examples' numbers, each with the index of its sample.


class Bucketing(NamedTuple):
    buckets: np.ndarray  # The bucket of each sample. Samples in one bucket have the same shape.
    batch_size: int  # The global batch size.


class Examples(Protocol):
    """A run's training examples."""

    fingerprint: str
    bucketing: Bucketing | None  # None if they all have one shape.
    passes_in_epoch: int  # How often an epoch shows each of them.

    def __len__(self) -> int: ...

    def example(self, index: int, random: np.random.Generator) -> Example:
        """Sample `index` with everything random that training needs for it, drawn from `random`.

        All examples have the same names and types, and those of a bucket the same shapes.
        """


class ExampleStream:
    """Every epoch is a new shuffle. A batch may run on into the next epoch, so none is short."""

    def __init__(self, examples: Examples, seed: int) -> None:
        self.examples, self.seed = examples, seed
        self.order = BucketOrder(*examples.bucketing, seed) if examples.bucketing else None

    def batch(self, numbers: range) -> Batch:
        return collate(self.read(self.pick(numbers)))

    def pick(self, numbers: range) -> Picks:
        """Each example's sample. The rank works this out, so that workers need no copy of the shuffle."""
        if self.order:
            return [(n, self.order[n]) for n in numbers]
        length = len(self.examples)
        return [(n, int(_shuffle(self.seed, n // length, length)[n % length])) for n in numbers]

    def read(self, picks: Picks) -> list[Example]:
        return [self.examples.example(index, random_stream(self.seed, "example", n)) for n, index in picks]

    def one_of_each_shape(self, number: int) -> list[Example]:
        if self.order:
            return self.read([(number, int(members[0])) for members in self.order.members])
        return self.read(self.pick(range(number, number + 1)))


def collate(examples: list[Example]) -> Batch:
    return {name: torch.from_numpy(np.array([example[name] for example in examples])) for name in examples[0]}


def micro_batches(
    stream: ExampleStream, *, first: int, size: int, stride: int, workers: int, pin_memory: bool
) -> Generator[Batch, None, None]:
    """Batches of `size` consecutive examples that start at `first`, `first + stride`, and so on."""
    picks = (stream.pick(range(start, start + size)) for start in count(first, stride))
    if not workers:
        yield from in_workers(
            lambda task: collate(stream.read(task)), picks, workers=0, pin_memory=pin_memory
        )
        return
    # The rank copies from one slot while the others are filled.
    ring = Ring(stream.one_of_each_shape(first), size, slots=TASKS_AHEAD * workers + 1)

    def fill(task: tuple[int, Picks]) -> Shapes:
        return ring.put(task[0], stream.read(task[1]))

    with closing(in_workers(fill, enumerate(picks), workers=workers)) as filled:
        for number, shapes in enumerate(filled):
            yield ring.take(number, shapes, pin_memory)


@lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, length: int) -> np.ndarray:
    return random_stream(seed, "order", epoch).permutation(length)
