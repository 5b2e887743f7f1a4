"""One cache serves networks with any condition, with or without buckets."""

import io

import pytest
import torch

from moediff.data.config import DataConfig, VaeConfig
from moediff.data.stream import ExampleStream
from moediff.families.base.family import Family
from moediff.recipes.training_data.data import TrainingData
from moediff.recipes.training_data.examples import NoisedExamples
from moediff.tools.cache.writer import CacheWriter
from tests.support.images import random_image, save_tar
from tests.support.vae import save_small_vae

SIZES = [(16, 16), (20, 40), (40, 20)]


class AnySize(Family):
    takes_any_size = True
    sample_shape = (4, 8, 8)

    def model(self):
        return torch.nn.Conv2d(4, 4, 1)


def members(has_labels):
    for number in range(20):  # Two shards of the cache.
        random_image(number, SIZES[number % 3]).save(image := io.BytesIO(), "PNG")
        yield f"{number}.png", image.getvalue()
        if has_labels:
            yield f"{number}.cls", b"%d" % (number % 2)


def batches(data):
    examples = NoisedExamples(data, data.pick_held_out(2), 0.3, lambda example, random: {}, batch_size=3)
    stream = ExampleStream(examples, seed=0)
    found = [stream.batch(range(first, first + 3)) for first in range(0, 36, 3)]
    return [(data.clean_samples(batch), batch["noise"], data.condition(batch)) for batch in found]


@pytest.mark.parametrize("buckets", [False, True])
@pytest.mark.parametrize("condition", ["label", "none"])
def test_the_cache_gives_the_batches_of_its_images(tmp_path, condition, buckets):
    network = AnySize("AnySize", {"num_classes": 2})
    network.condition = condition
    vae = VaeConfig(path=str(save_small_vae(tmp_path / "vae")))

    def opened(kind, path):
        return TrainingData(network, DataConfig(kind=kind, path=str(path), flip=True, buckets=buckets), vae)

    images = opened("webdataset", save_tar(tmp_path / "a.tar", members(condition == "label")))
    (out := tmp_path / "cache").mkdir()
    writer = CacheWriter(images, torch.device("cpu"))
    assert list(writer.write_shards(out, [0, 1])) == [[], []]
    writer.finish(out, [])

    cached = batches(opened("cache", out))
    torch.testing.assert_close(cached, batches(images), rtol=0, atol=1e-5)
    assert len({latents.shape for latents, _, _ in cached}) == (3 if buckets else 1)
    labels = {label for *_, given in cached for values in given.values() for label in values.tolist()}
    assert labels == ({0, 1, 2} if condition == "label" else set())  # 2 is the null label.
