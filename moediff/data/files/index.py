"""Indexes of data sets, kept in the user's cache folder so that a large one is listed only once."""

import hashlib
import json
import math
import os
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from moediff.data.workers import warn
from moediff.errors import UserError
from moediff.files import cache_home, replacing

INDEX_VERSION = 4  # Raise it whenever a listing would come out differently.
SECONDS_TO_SETTLE = 2  # Some file systems round times to this, so a change within it could go unnoticed.
DAYS_KEPT_UNUSED = 30
SPOT_CHECKS = 2000  # Of more files than this, only this many are checked for edits at a start.

# An index holds arrays, because a forked worker gets its own copy of every Python object that it touches.
Index = dict[str, np.ndarray]
Stamp = tuple[int, ...]  # The modification time first. It is empty for a file that is missing.
Item = TypeVar("Item")


def stored_index(
    kind: str, parts: Sequence[Path], build: Callable[[], Index], is_usable: Callable[[Index], bool] = bool
) -> Index:
    """The result of `build`, stored for later starts. `parts` are the folders and files that it reads.

    The index is stored under a hash of their paths, sizes and times, so any change leads to a new one.
    For paths that only `build` can find, it adds `watching` to its result.
    """
    if _has_changed_since(time.time(), map(_stamp, parts)):
        return build()
    path = index_path(kind, parts)
    if (index := _load(path)) and is_usable(index):
        return index
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))  # One rank lists, the others wait.
        except (OSError, NotImplementedError) as error:
            _warn_not_kept(f"Cannot use {path.parent}: {error}.")
            return build()
        if (index := _load(path)) and is_usable(index):
            return index
        started = time.time()
        index = build()
        if not _has_changed_since(started, stamps := _watched_stamps(index)):
            _store(index | {"watched_stamps": _digest(stamps)}, path)
    return index


def index_path(kind: str, parts: Sequence[Path]) -> Path:
    stamps = [(str(part.absolute()), _stamp(part)) for part in parts]
    name = _digest([kind, stamps]).tobytes().hex()[:32]
    return cache_home() / "moediff" / "indexes" / f"v{INDEX_VERSION}-{name}.safetensors"


def watching(paths: Iterable[Path]) -> Index:
    """An index that holds this is built again when any of the `paths` has changed."""
    return {"watched": pack_json([str(path.absolute()) for path in paths])}


def spot_checked(items: Sequence[Item]) -> Sequence[Item]:
    """All of a few files, or an even spread of many. Editing a file leaves its folder's times as they are."""
    return items[:: max(1, math.ceil(len(items) / SPOT_CHECKS))]


def pack_json(value: object) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), dtype=np.uint8)


def json_at(index: Index, key: str) -> Any:
    """What `pack_json` stored under `key`, or None."""
    return json.loads(index[key].tobytes()) if key in index else None


def pack_fingerprint(digest: "hashlib._Hash") -> Index:
    return {"fingerprint": np.frombuffer(digest.digest(), dtype=np.uint8)}


def fingerprint_of(index: Index) -> str:
    return index["fingerprint"].tobytes().hex()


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


def _stamp(path: Path | str) -> Stamp:
    try:
        state = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):  # The error is reported when the file is read.
        return ()
    return state.st_mtime_ns, state.st_ctime_ns, state.st_size, state.st_ino


def _watched_stamps(index: Index) -> list[Stamp]:
    return list(map(_stamp, json_at(index, "watched") or ()))


def _has_changed_since(moment: float, stamps: Iterable[Stamp]) -> bool:
    earliest, latest = moment - SECONDS_TO_SETTLE, time.time() + SECONDS_TO_SETTLE
    return any(earliest < stamp[0] / 1e9 < latest for stamp in stamps if stamp)


def _digest(value: object) -> np.ndarray:
    return np.frombuffer(hashlib.sha256(json.dumps(value).encode()).digest(), dtype=np.uint8)


def _load(path: Path) -> Index | None:
    try:
        index = load_file(path)
    except (OSError, SafetensorError):
        return None
    if not np.array_equal(index.pop("crc32", ()), _checksum(index)):
        return None
    if not np.array_equal(index.pop("watched_stamps"), _digest(_watched_stamps(index))):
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
