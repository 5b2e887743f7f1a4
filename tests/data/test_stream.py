import multiprocessing
from itertools import islice

import pytest
import torch
from torch.utils.data import get_worker_info

from moediff.data.batch_ring import Ring
from moediff.data.stream import ExampleStream, micro_batches
from moediff.data.workers import TASKS_AHEAD
from moediff.errors import UserError
from moediff.recipes.denoise.recipe import DenoisingRecipe
from tests.support.ranks import wait_for
from tests.support.runs import tiny_config


class Numbers:
    bucketing = None

    def __len__(self):
        return 10

    def example(self, index, random):
        return {"index": torch.tensor(index), "noise": torch.tensor(random.random())}


class Unreadable(Numbers):
    def example(self, index, random):
        if get_worker_info():
            raise UserError("Cannot read it.")
        return super().example(index, random)


class Counted(Numbers):
    def __init__(self):
        self.reads = multiprocessing.Value("i", 0)

    def example(self, index, random):
        with self.reads.get_lock():
            self.reads.value += 1
        return super().example(index, random)


def test_every_epoch_is_a_new_order_with_new_noise():
    batch = ExampleStream(Numbers(), seed=0).batch(range(30))
    epochs = batch["index"].view(3, 10)

    assert epochs.sort().values.tolist() == [list(range(10))] * 3
    assert len(epochs.unique(dim=0)) == 3
    assert len(batch["noise"].unique()) == 30
    assert not torch.equal(ExampleStream(Numbers(), seed=1).batch(range(30))["index"], batch["index"])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_rank_reads_its_part_of_the_same_stream(workers):
    stream = ExampleStream(Numbers(), seed=0)
    batches = micro_batches(stream, first=6, size=3, stride=6, workers=workers, pin_memory=False)
    noise = torch.stack([batch["noise"] for batch in islice(batches, 4)])
    assert torch.equal(noise, stream.batch(range(6, 30))["noise"].view(4, 6)[:, :3])


@pytest.mark.parametrize("workers", [1, 2])
def test_workers_that_run_ahead_overwrite_no_batch(workers, monkeypatch):
    examples, take = Counted(), Ring.take

    def take_late(ring, number, *more):
        wait_for(lambda: examples.reads.value > 3 * (number + 1 + TASKS_AHEAD * workers))
        return take(ring, number, *more)

    monkeypatch.setattr(Ring, "take", take_late)
    batches = micro_batches(
        ExampleStream(examples, 0), first=0, size=3, stride=3, workers=workers, pin_memory=False
    )
    noise = torch.cat([batch["noise"] for batch in islice(batches, 12)])
    assert torch.equal(noise, ExampleStream(Numbers(), 0).batch(range(36))["noise"])


def test_an_error_in_a_worker_keeps_its_message():
    batches = micro_batches(
        ExampleStream(Unreadable(), 0), first=0, size=1, stride=1, workers=1, pin_memory=False
    )
    with pytest.raises(UserError, match=r"^Cannot read it\.$"):
        next(batches)


def test_labels_drop_and_images_flip_at_their_rates():
    def batch(*overrides):
        return ExampleStream(
            DenoisingRecipe.from_config(tiny_config("unused", "dense", *overrides)).examples, 0
        ).batch(range(2000))

    plain, flipping = batch(), batch("data.flip=true")
    flipped = (flipping["data"] != plain["data"]).flatten(1).any(1)

    assert (plain["label"] == 10).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert flipped.float().mean().item() == pytest.approx(0.5, abs=0.04)
    assert torch.equal(flipping["data"][flipped], plain["data"][flipped].flip(-1))
