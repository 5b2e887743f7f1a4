"""The list of a data set's images with their captions, whatever kind of file it came from."""

import hashlib
import json
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from moediff.data.files.index import Index, fingerprint_of, name_at, pack_fingerprint, pack_names
from moediff.data.shapes import Size
from moediff.errors import UserError


class Record(NamedTuple):
    path: str  # The image's path, relative to the catalog's root.
    captions: list[str]  # There is at least one.
    origin: str = ""  # The metadata file and the line that it comes from, for messages.
    size: Size = (0, 0)  # (0, 0) if the metadata do not give it.


def listed_path(value: object, place: str) -> str:
    """An image's path from a metadata file. Backslashes from Windows become slashes."""
    if not isinstance(value, str) or not PurePosixPath(path := value.strip().replace("\\", "/")).stem:
        raise UserError(f"{place}, should name an image, but has {str(value)[:40]!r} in its place.")
    return path


def listed_size(entry: Mapping[str, Any]) -> Size:
    """The entry's height and width, or (0, 0) if they are missing or implausible."""
    try:
        height, width = float(entry["height"]), float(entry["width"])
    except (KeyError, TypeError, ValueError, OverflowError):
        return 0, 0
    is_plausible = all(side.is_integer() and 0 < side < 2**31 for side in (height, width))
    return (int(height), int(width)) if is_plausible else (0, 0)


def identity(path: str, captions: list[str]) -> bytes:
    """What an image adds to its data set's fingerprint. Stored runs rely on it, so it must not change."""
    return json.dumps([unicodedata.normalize("NFC", path), captions]).encode()


def pack_records(records: Iterable[Record]) -> Index:
    texts, sizes, counts, digest = [], [], [], hashlib.sha256()
    for record in records:
        texts.append(json.dumps(record[:3]))
        sizes.append(record.size)
        counts.append(len(record.captions))
        digest.update(identity(record.path, record.captions))
    return {
        **pack_names([texts]),
        "sizes": np.array(sizes, dtype=np.int32).reshape(-1, 2),
        "caption_counts": np.array(counts, dtype=np.int32),
        **pack_fingerprint(digest),
    }


class Catalog:
    def __init__(self, root: Path, index: Index) -> None:
        """`index` comes from `pack_records`."""
        self.root, self.index, self.sizes = root, index, index["sizes"]
        self.fingerprint = fingerprint_of(index)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, number: int) -> Record:
        path, captions, origin = json.loads(name_at(self.index, number))
        return Record(path, captions, origin, tuple(self.sizes[number].tolist()))
