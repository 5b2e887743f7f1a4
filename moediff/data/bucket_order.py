"""The order of samples that come in several shapes. Each global batch is taken from one bucket."""

from bisect import bisect_right
from functools import lru_cache

import numpy as np

from moediff.seeding import random_stream


class BucketOrder:
    """Each bucket is an endless stream of shuffles of its samples.

    In an epoch, a bucket of n samples gives n / batch_size batches on average, and carries the remainder
    over. So all samples are seen equally often, also those of a bucket that is smaller than a batch.
    """

    def __init__(self, buckets: np.ndarray, batch_size: int, seed: int) -> None:
        """`buckets` holds the bucket of each sample."""
        self.batch_size, self.seed = batch_size, seed
        self.counts = np.unique(buckets, return_counts=True)[1]
        self.members = np.split(np.argsort(buckets, kind="stable"), self.counts.cumsum()[:-1])
        # Without a head start, a small bucket would have to wait many epochs for its first batch.
        self.head_starts = random_stream(seed, "head starts").integers(batch_size, size=len(self.counts))
        self._shuffles: dict[int, tuple[int, np.ndarray]] = {}
        self._batches_of = lru_cache(maxsize=2)(self._plan_epoch)
        self._batch = lru_cache(maxsize=2)(self._locate_batch)

    def __getitem__(self, number: int) -> int:
        """The sample that example `number` of the run shows."""
        batch, place = divmod(number, self.batch_size)
        bucket, batches_before = self._batch(batch)
        lap, position = divmod(batches_before * self.batch_size + place, len(self.members[bucket]))
        if bucket not in self._shuffles or self._shuffles[bucket][0] != lap:
            random = random_stream(self.seed, "bucket", bucket, lap)
            self._shuffles[bucket] = lap, random.permutation(self.members[bucket])
        return int(self._shuffles[bucket][1][position])

    def _batches_before(self, epoch: int) -> np.ndarray:
        """How many batches each bucket has given before this epoch."""
        return (epoch * self.counts + self.head_starts) // self.batch_size

    def _locate_batch(self, batch: int) -> tuple[int, int]:
        epochs = range((batch + len(self.counts)) * self.batch_size // self.counts.sum() + 2)
        epoch = bisect_right(epochs, batch, key=lambda epoch: self._batches_before(epoch).sum()) - 1
        bucket, batches_before = self._batches_of(epoch)[batch - self._batches_before(epoch).sum()]
        return int(bucket), int(batches_before)

    def _plan_epoch(self, epoch: int) -> np.ndarray:
        """For each batch of the epoch, its bucket and how many batches that bucket has given before."""
        before, after = self._batches_before(epoch), self._batches_before(epoch + 1)
        buckets = np.repeat(np.arange(len(before)), after - before)
        random_stream(self.seed, "order", epoch).shuffle(buckets)
        turns = np.empty_like(buckets)
        turns[np.argsort(buckets, kind="stable")] = np.concatenate(list(map(np.arange, before, after)))
        return np.stack([buckets, turns], axis=1)
