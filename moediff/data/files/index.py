"""Indexes of data sets, kept in the user's cache folder so that a large one is listed only once."""

import hashlib
import json
import os
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from moediff.data.workers import warn
from moediff.errors import UserError
from moediff.files import cache_home, replacing

INDEX_VERSION = 3  # Raise it whenever a listing would come out differently.
SECONDS_TO_SETTLE = 2  # Some file systems round times to this, so a change within it could go unnoticed.
DAYS_KEPT_UNUSED = 30

# An index holds arrays, because a forked worker gets its own copy of every Python object that it touches.
Index = dict[str, np.ndarray]


def stored_index(kind: str, parts: Sequence[Path], build: Callable[[], Index]) -> Index:
    """The result of `build`, stored for later starts. `parts` are the folders and files that it reads.

    The index is stored under a hash of their paths, sizes and times, so any change leads to a new one.
    """
    states = [part.stat() for part in parts]
    if any(abs(time.time() - state.st_mtime) < SECONDS_TO_SETTLE for state in states):
        return build()
    stamps = [
        (str(part.absolute()), state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns)
        for part, state in zip(parts, states, strict=True)
    ]
    name = hashlib.sha256(json.dumps([kind, stamps]).encode()).hexdigest()[:32]
    path = cache_home() / "moediff" / "indexes" / f"v{INDEX_VERSION}-{name}.safetensors"
    if (index := _load(path)) is not None:
        return index
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))  # One rank lists, the others wait.
        except (OSError, NotImplementedError) as error:
            _warn_not_kept(f"Cannot use {path.parent}: {error}.")
            return build()
        if (index := _load(path)) is None:
            index = build()
            _store(index, path)
    return index


def pack_names(groups: Iterable[list[str]]) -> Index:
    """Returns `names` (all names concatenated), `name_starts` (their offsets) and each group's `counts`."""
    text, lengths = bytearray(), []
    for group in groups:
        encoded = [os.fsencode(name) for name in group]
        text += b"".join(encoded)
        lengths.append(np.array([len(name) for name in encoded], dtype=np.int64))
    return {
        "names": np.frombuffer(text, dtype=np.uint8),
        "name_starts": np.concatenate([[0], *lengths]).cumsum(),
        "counts": np.array([len(group) for group in lengths], dtype=np.int64),
    }


def name_at(index: Index, position: int) -> str:
    start, stop = index["name_starts"][position : position + 2]
    return os.fsdecode(index["names"][start:stop].tobytes())


def _load(path: Path) -> Index | None:
    try:
        index = load_file(path)
    except (OSError, SafetensorError):
        return None
    if not np.array_equal(index.pop("crc32", ()), _checksum(index)):
        return None
    with suppress(OSError):
        os.utime(path)
    return index


def _store(index: Index, path: Path) -> None:
    try:
        with replacing(path) as draft:
            draft.write_bytes(save({**index, "crc32": _checksum(index)}))
    except UserError as error:
        _warn_not_kept(str(error))
    with suppress(OSError):
        for other in path.parent.iterdir():
            if time.time() - other.stat().st_mtime > DAYS_KEPT_UNUSED * 86400:
                other.unlink()


def _checksum(index: Index) -> np.ndarray:
    return np.array([zlib.crc32(index[key].data) for key in sorted(index)], dtype=np.int64)


def _warn_not_kept(cause: str) -> None:
    warn(f"{cause} The data will be listed at every start, unless XDG_CACHE_HOME names a writable folder.")
