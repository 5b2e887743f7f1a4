"""A run's samples, with the random numbers that training needs for each."""

from bisect import bisect_right
from collections.abc import Callable

import numpy as np

from moediff.data.stream import Bucketing, Example
from moediff.recipes.training_data.data import TrainingData
from moediff.seeding import normal_pair, random_stream

# Adds what a recipe needs beyond the noise. It runs in the loader processes.
Draw = Callable[[Example, np.random.Generator], Example]


class NoisedExamples:
    """All samples of the data except those that are `held_out`."""

    def __init__(
        self,
        data: TrainingData,
        held_out: np.ndarray,
        drop_probability: float,
        draw: Draw,
        batch_size: int = 0,
    ) -> None:
        """`batch_size` is the global batch size. Only data with buckets need it."""
        self.data, self.held_out, self.drop_probability, self.draw = data, held_out, drop_probability, draw
        self.fingerprint = data.fingerprint
        self._kept_before = (np.sort(held_out) - np.arange(len(held_out))).tolist()
        self._shown: np.ndarray | None = None  # With repeats, the sample at each position of a pass.
        self.passes_in_epoch = 1
        if data.repeats is not None:
            # Several short passes spread a sample's repeats more evenly than one shuffle of them all.
            repeats = np.delete(data.repeats, held_out)
            self.passes_in_epoch = int(np.gcd.reduce(repeats))
            self._shown = np.repeat(np.arange(len(repeats)), repeats // self.passes_in_epoch)
        self.bucketing = None
        if data.buckets is not None:
            assert batch_size, "each global batch is taken from one bucket"
            buckets = np.delete(data.buckets, held_out)
            self.bucketing = Bucketing(buckets if self._shown is None else buckets[self._shown], batch_size)

    def __len__(self) -> int:
        return len(self.data) - len(self.held_out) if self._shown is None else len(self._shown)

    def example(self, index: int, random: np.random.Generator) -> Example:
        index = index if self._shown is None else int(self._shown[index])
        index += bisect_right(self._kept_before, index)
        return self._with_noise(self.data.read(index, random, self.drop_probability), random)

    def held_out_example(self, number: int) -> Example:
        example = self.data.read(int(self.held_out[number]), None, 0)
        return self._with_noise(example, random_stream(0, "held out", number))

    def _with_noise(self, example: Example, random: np.random.Generator) -> Example:
        shape = self.data.sample_shape(example)
        if self.data.vae is None:
            example["noise"] = random.standard_normal(shape, dtype=np.float32)
        else:
            example["noise"], example["latent_noise"] = normal_pair(random, shape)
        return example | self.draw(example, random)
