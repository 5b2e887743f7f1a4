"""The mean and std of each channel of a cache's latents, which `vae.statistics=measured` normalises by."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from moediff.data.cache.records import EncodedSample

DIGITS = 7  # As many as fp32 holds, so that configs stay readable.


class ShardSums(NamedTuple):
    """Over all latents of a shard, plain and mirrored. The lists have a value for each channel."""

    shard: int
    positions: int  # How many values each channel has.
    values: list[float]
    squares: list[float]

    @classmethod
    def of(cls, shard: int, samples: Sequence[EncodedSample]) -> "ShardSums":
        count, sums = 0, np.zeros((2, samples[0].moments.shape[2]))
        for sample in samples:
            moments = np.ascontiguousarray(sample.moments, dtype=np.float64)
            means = moments[:, 0]
            count += means[:, 0].size
            # The expected square of a latent that is drawn from the posterior is mean² + std².
            sums += [means.sum((0, 2, 3)), np.square(moments).sum((0, 1, 3, 4))]
        return cls(shard, count, *sums.tolist())


class LatentStatistics(BaseModel):
    """As the `vae` section takes them, so the mean is that which remains after the VAE's shift."""

    latents_mean: tuple[float, ...]
    latents_std: tuple[float, ...]

    @classmethod
    def of(cls, shards: Sequence[ShardSums], shift: float) -> "LatentStatistics":
        """The sums are added in the order of the shards, so it does not matter which rank made each."""
        _, counts, values, squares = zip(*sorted(shards), strict=True)
        mean, square = (np.sum(column, axis=0) / sum(counts) for column in (values, squares))
        std = np.sqrt((square - mean**2).clip(min=0))
        return cls(latents_mean=_rounded(mean - shift), latents_std=_rounded(std))


def _rounded(values: np.ndarray) -> tuple[float, ...]:
    return tuple(float(f"{value:.{DIGITS}g}") for value in values)
