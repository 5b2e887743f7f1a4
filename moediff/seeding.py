"""Random numbers that depend on a seed and a purpose, never on the rank or on the order of draws."""

import hashlib
import json

import numpy as np


def random_stream(seed: int, *purpose: str | int) -> np.random.Generator:
    """An independent generator for each seed and purpose, such as `(seed, "example", 1234)`."""
    digest = hashlib.blake2b(json.dumps([seed, *purpose]).encode(), digest_size=16).digest()
    return np.random.Generator(np.random.PCG64(int.from_bytes(digest, "little")))


def normal_pair(random: np.random.Generator, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Two independent standard normal float32 arrays, by Box-Muller, which is twice as fast as NumPy's."""
    uniform, turn = random.random((2, *shape), dtype=np.float32)
    radius, angle = np.sqrt(-2 * np.log(1 - uniform)), np.float32(2 * np.pi) * turn
    return radius * np.cos(angle), radius * np.sin(angle)
