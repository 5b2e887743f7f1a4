"""Files in class folders: `<root>/<class>/<file>`."""

import hashlib
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from moediff.data.index import Index, is_stray, name_at, pack_names, stored_index
from moediff.data.unreadable import FileSource, read_file
from moediff.data.workers import warn
from moediff.errors import UserError, explain_os_errors


class ClassFolders(FileSource):
    """A class's label is the rank of its folder's name among the sorted names."""

    suffixes: tuple[str, ...]
    noun: str

    def __init__(self, root: Path, max_unreadable: float) -> None:
        self.root = root
        with explain_os_errors(f"list {root}"):
            self.folders = _class_folders(root)
            self.index = stored_index(" ".join(self.suffixes), self.folders, self._list)
        self.num_classes = len(self.folders)
        self.class_names = [_printable(folder.name) for folder in self.folders]
        self.fingerprint = self.index["fingerprint"].tobytes().hex()
        labels = np.repeat(np.arange(self.num_classes, dtype=np.int32), self.index["counts"])
        super().__init__(labels, max_unreadable)

    def file_at(self, index: int) -> tuple[Path, bytes]:
        path = self.folders[self.labels[index]] / name_at(self.index, index)
        return path, read_file(path)

    def _list(self) -> Index:
        digest, nested = hashlib.sha256(), list[str]()

        def classes() -> Iterator[list[str]]:
            for label, folder in enumerate(self.folders):
                entries = visible_entries(folder)
                nested.extend(entry.path for entry in entries if entry.is_dir())
                names = [e.name for e in entries if e.name.lower().endswith(self.suffixes) and not e.is_dir()]
                paths = "\0" * (label > 0) + "\0".join(f"{folder.name}/{name}" for name in names)
                digest.update(os.fsencode(_composed(paths)))
                yield names

        index = pack_names(classes())
        if not index["counts"].any():
            raise UserError(
                f"{self.root} has no {self.noun}s in class folders. "
                f"Expected {self.root / '<class>' / f'<{self.noun}>'}, ending in {' '.join(self.suffixes)}."
            )
        if not index["counts"].all():  # Passing over it would shift the labels of the classes after it.
            empty = self.folders[index["counts"].argmin()]
            raise UserError(f"The class folder {empty} has no {self.noun}s. Fill it or remove it.")
        if nested:
            warn(f"{len(nested):,} folder(s) inside class folders are not read, such as {nested[0]}.")
        return {**index, "fingerprint": np.frombuffer(digest.digest(), dtype=np.uint8)}


def _class_folders(root: Path) -> list[Path]:
    entries = visible_entries(root)
    for entry in entries:
        if entry.is_symlink() and not Path(entry.path).exists():  # It may well have been a class.
            raise UserError(f"{entry.path} is a link that leads nowhere. Mend it or remove it.")
    return [root / entry.name for entry in entries if entry.is_dir()]


def visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    with explain_os_errors(f"list {folder}"), os.scandir(folder) as entries:
        visible = [entry for entry in entries if not is_stray(entry.name)]
    return sorted(visible, key=lambda entry: (_composed(entry.name), entry.name))


def _composed(name: str) -> str:
    """macOS spells é as two characters, which would sort elsewhere."""
    return unicodedata.normalize("NFC", name)


def _printable(name: str) -> str:
    return _composed(os.fsencode(name).decode(errors="backslashreplace"))
