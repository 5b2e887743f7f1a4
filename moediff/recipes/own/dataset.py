"""A user's data set as the engine's examples."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from moediff.config.schema import RunConfig
from moediff.data.stream import Bucketing, Example
from moediff.distributed.randomness import seed_globals
from moediff.errors import UserError, summary_with_place
from moediff.seeding import random_stream


class DatasetExamples:
    """The items of `dataset`, except the `validation.samples` that are held out."""

    def __init__(self, dataset: Any, prepare: Callable[[Any], Any], config: RunConfig) -> None:
        self.dataset, self.prepare, length = dataset, prepare, _length(dataset)
        self.fingerprint = f"{length} items {getattr(dataset, 'fingerprint', '')}".strip()
        buckets = np.asarray(getattr(dataset, "buckets", np.zeros(length, dtype=int)))
        if buckets.shape != (length,) or buckets.dtype.kind not in "iu":
            raise UserError(f"The data set's buckets should be {length:,} whole numbers, one for each item.")
        _, firsts, self.buckets = np.unique(buckets, return_index=True, return_inverse=True)
        self.held_out = _pick_held_out(self.buckets, config)
        self.kept = np.delete(np.arange(length), self.held_out)
        self.passes_in_epoch = 1
        self.bucketing: Bucketing | None = None
        if len(firsts) > 1:
            self.bucketing = Bucketing(self.buckets[self.kept], config.train.global_batch_size)
        self.forms = [(index, _form(self._read(index, random_stream(0)))) for index in firsts.tolist()]

    def __len__(self) -> int:
        return len(self.kept)

    def example(self, index: int, random: np.random.Generator) -> Example:
        return self._checked(int(self.kept[index]), random)

    def held_out_example(self, number: int) -> Example:
        return self._checked(int(self.held_out[number]), random_stream(0, "held out", number))

    def _checked(self, index: int, random: np.random.Generator) -> Example:
        example = self._read(index, random)
        first, form = self.forms[self.buckets[index]]
        if _form(example) != form:
            raise UserError(
                f"Item {index} of the data set gives {_form(example)}, but item {first} gives {form}.\n"
                "Make all alike in prepare(), or give the data set `buckets`."
            )
        return example

    def _read(self, index: int, random: np.random.Generator) -> Example:
        seed_globals(random)
        try:
            values = self.prepare(self.dataset[index])
        # The user's code may raise anything. A UserError makes the loop save first.
        except Exception as error:
            raise UserError(
                f"Cannot read item {index} of the data set. {summary_with_place(error)}.\n"
                "Fix the item or the code, and repeat the command to resume."
            ) from error
        if not isinstance(values, Mapping) or not values:
            raise UserError(
                f"Item {index} of the data set is a {type(values).__name__}. "
                "Turn it into a dict of tensors in the recipe's prepare()."
            )
        return {name: _as_array(value, f"{name!r} of item {index}") for name, value in values.items()}


def _length(dataset: Any) -> int:
    if isinstance(dataset, IterableDataset) or not all(
        hasattr(dataset, f"__{x}__") for x in ("len", "getitem")
    ):
        raise UserError(
            f"The data set, a {type(dataset).__name__}, needs __len__ and __getitem__. "
            "A stream could not be resumed, or be split in the same way on any cluster."
        )
    if len(dataset) == 0:
        raise UserError(f"The data set, a {type(dataset).__name__}, is empty.")
    return len(dataset)


def _pick_held_out(buckets: np.ndarray, config: RunConfig) -> np.ndarray:
    """The held-out indices. They come from the largest bucket, and do not depend on the seed."""
    count, batch = config.validation.samples, config.train.global_batch_size
    members = np.flatnonzero(buckets == np.bincount(buckets).argmax())
    if count % batch or count > len(members) // 2:
        raise UserError(
            f"validation.samples is {count}. As losses() gives means, it must be a multiple of "
            f"train.global_batch_size ({batch}), and at most {len(members) // 2:,} for these data."
        )
    return random_stream(0, "held out").choice(members, count, replace=False)


def _as_array(value: Any, place: str) -> np.ndarray:
    """Floats become fp32 like the weights, since Python and NumPy default to fp64."""
    if isinstance(value, torch.Tensor):
        return (value.float() if value.is_floating_point() else value).numpy(force=True)
    try:
        array = np.asarray(value)
    except ValueError:  # Lists of unequal lengths.
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise UserError(
            f"{place} is a {type(value).__name__}, and a batch holds only tensors. "
            "Turn it into numbers, or leave it out, in the recipe's prepare()."
        )
    return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array


def _form(example: Example) -> dict[str, str]:
    return {name: f"{values.dtype}{list(values.shape)}" for name, values in example.items()}
