import json
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

from moediff.data.bucket_order import BucketOrder
from moediff.data.buckets import Buckets
from moediff.data.stream import Bucketing, ExampleStream, micro_batches

PUBLISHED = json.loads((Path(__file__).parents[1] / "parity/buckets/buckets.json").read_text())

BATCH = 8
BUCKETS = np.random.default_rng(0).permutation(np.repeat([0, 7, 20, 39], [1, 3, 29, 10]))


@pytest.mark.parametrize("side", PUBLISHED)
def test_the_tables_are_pixarts(side):
    buckets = Buckets.table(int(side), multiple=16)
    assert list(zip(map(str, buckets.ratios), map(list, buckets.sizes), strict=True)) == list(
        PUBLISHED[side].items()
    )


@pytest.mark.parametrize("side", [1024, 2880])
def test_an_image_goes_to_the_nearest_ratio_with_pixarts_ties(side):
    buckets = Buckets.table(side, 16)
    sizes = [(height, 200) for height in range(1, 1000)]  # Every midpoint is among them.
    wanted = [min(buckets.ratios, key=lambda key: abs(key - height / width)) for height, width in sizes]
    assert [buckets.ratios[bucket] for bucket in buckets.nearest(np.array(sizes))] == wanted


def test_common_ratios_that_lie_halfway():
    buckets = Buckets.table(1024, 16)
    assert [buckets.ratios[one] for one in buckets.nearest(np.array([[4, 5], [11, 10]]))] == [0.82, 1.13]


def test_other_sizes_scale_the_table_to_whole_patches():
    sizes = np.array(Buckets.table(768, multiple=32).sizes)
    assert not (sizes % 32).any()
    assert sizes.prod(1) == pytest.approx(768**2, rel=0.12)


def test_a_batch_has_one_bucket_and_all_samples_are_seen_equally_often():
    order = BucketOrder(BUCKETS, BATCH, seed=3)
    # In as many epochs as a batch has samples, no bucket has a remainder.
    shown = np.array([order[number] for number in range(BATCH * len(BUCKETS) * 2)]).reshape(-1, BATCH)
    assert (BUCKETS[shown] == BUCKETS[shown[:, :1]]).all()
    assert np.bincount(shown.flatten()).tolist() == [2 * BATCH] * len(BUCKETS)
    assert not np.array_equal(*np.split(BUCKETS[shown[:, 0]], 2))


def test_a_bucket_smaller_than_a_batch_has_its_share_of_a_short_run():
    runs = [BucketOrder(BUCKETS, BATCH, seed) for seed in range(300)]
    seen = [sum(BUCKETS[order[batch * BATCH]] == 0 for batch in range(10)) for order in runs]
    assert np.mean(seen) == pytest.approx(10 / len(BUCKETS), rel=0.25)


def test_fewer_samples_than_a_batch_still_fill_every_batch():
    order = BucketOrder(np.array([4, 9, 9]), 256, seed=0)
    batches = np.array([order[number] for number in range(256 * 3)]).reshape(3, 256)
    assert sorted(np.bincount(batch, minlength=3).tolist() for batch in batches) == [
        [0, 128, 128],
        [0, 128, 128],
        [256, 0, 0],
    ]


def test_the_order_depends_on_the_seed_and_the_number_alone():
    numbers = [*range(300), 10**12]
    forwards, backwards, other = (BucketOrder(BUCKETS, BATCH, seed) for seed in (1, 1, 2))
    assert [forwards[n] for n in numbers] == [backwards[n] for n in numbers[::-1]][::-1]
    assert [forwards[n] for n in numbers] != [other[n] for n in numbers]


class Shaped:
    fingerprint, bucketing = "", Bucketing(BUCKETS, BATCH)

    def __len__(self):
        return len(BUCKETS)

    def example(self, index, random):
        return {"data": random.random((2, 1 + BUCKETS[index] % 9)), "is_odd": np.array(index % 2 == 1)}


def test_workers_carry_batches_of_every_shape():
    stream = ExampleStream(Shaped(), seed=0)
    with closing(
        micro_batches(stream, first=4, size=4, stride=BATCH, workers=2, pin_memory=False)
    ) as batches:
        found = list(islice(batches, 43))
    assert len({batch["data"].shape for batch in found}) == 4
    wanted = [stream.batch(range(first, first + 4)) for first in range(4, 43 * BATCH, BATCH)]
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
