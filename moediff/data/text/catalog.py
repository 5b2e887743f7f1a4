"""The list of a data set's pictures with their captions, whatever kind of file it came from."""

import hashlib
import json
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moediff.data.index import Index, name_at, pack_names
from moediff.data.text.buckets import Size


class Record(NamedTuple):
    path: str  # Of the picture, from the catalog's root.
    captions: list[str]  # One at least.
    origin: str = ""  # The list that names it and the place there, if it comes from one.
    size: Size = (0, 0)  # If the list says.


def pack_records(records: Iterable[Record]) -> Index:
    texts, sizes, digest = [], [], hashlib.sha256()
    for record in records:
        texts.append(json.dumps(record[:3]))
        sizes.append(record.size)
        digest.update(json.dumps([unicodedata.normalize("NFC", record.path), record.captions]).encode())
    return {
        **pack_names([texts]),
        "sizes": np.array(sizes, dtype=np.int32).reshape(-1, 2),
        "fingerprint": np.frombuffer(digest.digest(), dtype=np.uint8),
    }


class Catalog:
    def __init__(self, root: Path, index: Index) -> None:
        """`index` comes from `pack_records`."""
        self.root, self.index, self.sizes = root, index, index["sizes"]
        self.fingerprint = index["fingerprint"].tobytes().hex()

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, number: int) -> Record:
        path, captions, origin = json.loads(name_at(self.index, number))
        return Record(path, captions, origin, tuple(self.sizes[number].tolist()))
