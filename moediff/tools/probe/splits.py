"""The probe's training, validation and test splits."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from moediff.data.config import DataConfig
from moediff.data.detection import with_found_kind
from moediff.data.shapes import Shape
from moediff.data.source import ModelInput, Source, View, open_source, open_test_source
from moediff.data.stream import Batch, Example, collate
from moediff.data.workers import in_workers
from moediff.distributed.cluster import Cluster
from moediff.errors import UserError, either
from moediff.seeding import random_stream

MAX_PADDING = 4  # Images below 32 pixels get an eighth of their size.
TEST_PATH_KINDS = ("folder", "parquet", "webdataset")
VALIDATION_SHARE = 10  # One training image in this many is held out.


@dataclass(frozen=True)
class Split:
    name: str
    source: Source
    indices: np.ndarray
    workers: int

    def __len__(self) -> int:
        return len(self.indices)

    def batches(
        self, size: int, seed: int, cluster: Cluster, epoch: int | None = None
    ) -> Iterator[tuple[Batch, int]]:
        """This rank's share of each batch, which may be empty, and the size of the whole batch.

        Each image comes once. In an `epoch` of training they are shuffled, mirrored and shifted.
        """
        order = (
            self.indices
            if epoch is None
            else random_stream(seed, "probe order", epoch).permutation(self.indices)
        )
        wholes = [order[start : start + size] for start in range(0, len(order), size)]

        def read(indices: np.ndarray) -> Batch:
            return (
                collate([self._example(int(index), seed, epoch) for index in indices]) if len(indices) else {}
            )

        shares = (whole[cluster.rank :: cluster.ranks] for whole in wholes)
        with closing(in_workers(read, shares, workers=self.workers)) as loaded:
            for whole in wholes:
                with cluster.together():
                    batch = next(loaded)
                yield {name: values.to(cluster.device) for name, values in batch.items()}, len(whole)

    def _example(self, index: int, seed: int, epoch: int | None) -> Example:
        random = random_stream(seed, "probe", self.name, epoch or 0, index)
        sample = self.source.read(index, View(mirrored=epoch is not None and random.random() < 0.5))
        image = sample.values
        if epoch is not None:
            image = _random_crop(image, random)
        noise = random.standard_normal(image.shape, dtype=np.float32)
        return {"data": image, "noise": noise, "label": np.array(sample.label)}


class Splits(NamedTuple):
    train: Split
    validation: Split | None  # Taken out of the training set, if there is something to choose.
    test: Split


def open_splits(
    data: DataConfig, test_path: str | None, shape: Shape, limit: int | None, must_choose: bool
) -> Splits:
    """`limit` caps the training and validation images together. The split does not depend on the seed."""
    data, _ = with_found_kind(data, "label")
    source, test = open_source(data, ModelInput(shape)), _test_source(data, test_path, shape)
    if test.num_classes > source.num_classes or test.class_names != source.class_names:
        raise UserError("The test images have other classes than the training images. Give both the same.")
    indices = random_stream(0, "probe split").permutation(len(source))[:limit]
    held = len(indices) // VALIDATION_SHARE if must_choose else 0
    if must_choose and not held:
        raise UserError(f"A choice among levels or blocks needs {VALIDATION_SHARE} training images or more.")
    return Splits(
        Split("train", source, indices[held:], data.workers),
        Split("validation", source, indices[:held], data.workers) if held else None,
        Split("test", test, np.arange(len(test)), data.workers),
    )


def _test_source(data: DataConfig, path: str | None, shape: Shape) -> Source:
    if path is None:
        if (source := open_test_source(data, ModelInput(shape))) is None:
            raise UserError(
                f"data.kind={data.kind} has no test split. Give data of a kind that has one, "
                f"or a --test-path for {either(TEST_PATH_KINDS)}."
            )
        return source
    if data.kind not in TEST_PATH_KINDS:
        raise UserError(
            f"--test-path is for {either(TEST_PATH_KINDS)}, not for data.kind={data.kind}. Leave it out."
        )
    # Replacing an unreadable test image by another would count that one twice.
    changes = {"path": path, "split": None, "subset": None, "max_unreadable": 0.0}
    return open_source(data.model_copy(update=changes), ModelInput(shape))


def _random_crop(image: np.ndarray, random: np.random.Generator) -> np.ndarray:
    _, height, width = image.shape
    margin = min(MAX_PADDING, height // 8)
    padded = np.pad(image, ((0, 0), (margin, margin), (margin, margin)), constant_values=-1)  # Black
    top, left = random.integers(2 * margin + 1, size=2)
    return padded[:, top : top + height, left : left + width]
