"""Shared memory that carries batches from workers to their rank, and is reused for every batch.

DataLoader makes new shared memory for each batch. Its page faults take a third of the time that reading
a cached latent takes.
"""

import math
import mmap

import numpy as np
import torch
from torch import Tensor

Shapes = dict[str, tuple[int, ...]]


class Ring:
    def __init__(self, like: list[dict[str, np.ndarray]], batch_size: int, slots: int) -> None:
        """Batch n has slot `n % slots`, with room for the largest of `like`. Create it before the fork."""
        largest = [(name, max((one[name] for one in like), key=np.size)) for name in like[0]]
        self.slots = [{name: _shared(one, batch_size) for name, one in largest} for _ in range(slots)]

    def put(self, number: int, examples: list[dict[str, np.ndarray]]) -> Shapes:
        shapes = {name: (len(examples), *np.shape(values)) for name, values in examples[0].items()}
        for name, values in self._batch(number, shapes).items():
            np.stack([example[name] for example in examples], out=values.numpy())
        return shapes

    def take(self, number: int, shapes: Shapes, pin_memory: bool) -> dict[str, Tensor]:
        batch = self._batch(number, shapes)
        return {name: values.pin_memory() if pin_memory else values.clone() for name, values in batch.items()}

    def _batch(self, number: int, shapes: Shapes) -> dict[str, Tensor]:
        slot = self.slots[number % len(self.slots)]
        return {name: slot[name][: math.prod(shape)].view(tuple(shape)) for name, shape in shapes.items()}


def _shared(like: np.ndarray, count: int) -> Tensor:
    # An anonymous mapping, which a container's small /dev/shm does not limit.
    like = np.asarray(like)
    return torch.from_numpy(np.frombuffer(mmap.mmap(-1, count * like.nbytes), dtype=like.dtype))
