"""A file of a teacher's features, filled as training meets each image.

It is an SQLite database, so several ranks and runs can write to it, and a kill leaves no half entry. An
entry's key is a hash of the teacher, the grid and the image's values, so no entry can be stale.
"""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from moediff.errors import UserError
from moediff.models.dit_blocks import Grid
from moediff.recipes.alignment.teacher import Teacher

FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"moeF")
LOCK_TIMEOUT_SECONDS = 600
STORED_TYPE = np.dtype("<f2")


class FeatureCache:
    """Called like the `Teacher`. Its features are rounded to fp16, whether they were stored or not."""

    def __init__(self, path: Path, teacher: Teacher) -> None:
        self.path, self.teacher = path, teacher
        with self._opened() as database:
            database.execute("BEGIN IMMEDIATE")
            if not database.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
                database.execute("CREATE TABLE features (key BLOB PRIMARY KEY, tokens BLOB NOT NULL)")
                database.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            stamp = database.execute("SELECT * FROM pragma_application_id, pragma_user_version").fetchone()
            if stamp != (APPLICATION_ID, FORMAT_VERSION):
                raise sqlite3.DatabaseError("another program or a later moediff has written it")

    def __call__(self, images: Tensor, grid: Grid) -> Tensor:
        subject = f"{self.teacher.checksum} {grid} {tuple(images.shape[1:])}".encode()
        keys = [hashlib.sha256(subject + image.tobytes()).digest() for image in images.numpy(force=True)]
        entries = self._read(keys)
        if missing := [index for index, entry in enumerate(entries) if entry is None]:
            features = self.teacher(images[missing], grid).numpy(force=True).astype(STORED_TYPE)
            rows = [(keys[index], each.tobytes()) for index, each in zip(missing, features, strict=True)]
            with self._opened() as database:
                database.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", rows)
            entries = self._read(keys)  # Another rank may have been first, with other last bits.
        values = np.stack([np.frombuffer(entry or b"", STORED_TYPE) for entry in entries])
        return torch.from_numpy(values).to(images.device).float().view(len(images), *grid, -1)

    def _read(self, keys: list[bytes]) -> list[bytes | None]:
        with self._opened() as database:
            query = "SELECT tokens FROM features WHERE key = ?"
            return [(database.execute(query, (key,)).fetchone() or (None,))[0] for key in keys]

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        """One transaction. No connection is kept, because the loader processes are forks of this one."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, LOCK_TIMEOUT_SECONDS)) as database, database:
                yield database
        except (sqlite3.Error, OSError) as error:
            raise UserError(
                f"Cannot use {self.path} as repa.feature_cache: {error}.\n"
                "Name a new file on a local disk with room, or leave the key out."
            ) from error
