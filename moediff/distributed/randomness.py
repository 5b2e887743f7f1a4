"""The global generators, from which dropout and users' code draw."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_globals(source: np.random.Generator, *, on_gpu: bool = False) -> None:
    seed = int(source.integers(2**32))
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if on_gpu:
        torch.cuda.manual_seed(seed)


@contextmanager
def seeded_globals(source: np.random.Generator) -> Iterator[None]:
    """Seed the CPU's generators, and give them their earlier state back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            seed_globals(source)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
