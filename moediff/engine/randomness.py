"""The global generators, from which dropout and users' code draw."""

import random

import numpy as np
import torch


def seed_globals(source: np.random.Generator, *, on_gpu: bool = False) -> None:
    seed = int(source.integers(2**32))
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if on_gpu:
        torch.cuda.manual_seed(seed)
