"""Files in class folders: `<root>/<class>/<file>`."""

import hashlib
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from moediff.data.index import Index, name_at, pack_names, stored_index
from moediff.data.passed_over import PassedOver
from moediff.data.unreadable import FileSource, read_file
from moediff.errors import UserError, explain_os_errors
from moediff.files import is_stray


class ClassFolders(FileSource):
    """A class's label is the rank of its folder's name among the sorted names."""

    noun: str
    usual_suffix: str

    def __init__(self, root: Path, suffixes: tuple[str, ...], max_unreadable: float) -> None:
        self.root, self.suffixes = root, suffixes
        with explain_os_errors(f"list {root}"):
            entries = visible_entries(root)
            self.folders = _class_folders(root, entries)
            self.index = stored_index(" ".join(self.suffixes), self.folders, self._list)
        passed_over = PassedOver(self.index)
        for entry in entries:
            if not entry.is_dir():
                passed_over.add("lie in no class folder", entry.path)
        passed_over.report(root)
        self.num_classes = len(self.folders)
        self.class_names = [_printable(folder.name) for folder in self.folders]
        self.fingerprint = self.index["fingerprint"].tobytes().hex()
        labels = np.repeat(np.arange(self.num_classes, dtype=np.int32), self.index["counts"])
        super().__init__(labels, max_unreadable)

    def file_at(self, index: int) -> tuple[Path, bytes]:
        path = self.folders[self.labels[index]] / name_at(self.index, index)
        return path, read_file(path)

    def _list(self) -> Index:
        digest, passed_over = hashlib.sha256(), PassedOver()

        def classes() -> Iterator[list[str]]:
            for label, folder in enumerate(self.folders):
                names = files_in(folder, self.suffixes, passed_over, self.noun)
                paths = "\0" * (label > 0) + "\0".join(f"{folder.name}/{name}" for name in names)
                digest.update(os.fsencode(_composed(paths)))
                yield names

        index = pack_names(classes())
        if not index["counts"].any():
            raise UserError(
                f"{self.root} has no {self.noun}s in class folders. "
                f"Expected {self.root / '<class>' / f'<{self.noun}>'}, such as a {self.usual_suffix} file."
            )
        if not index["counts"].all():  # Passing over it would shift the labels of the classes after it.
            empty = self.folders[index["counts"].argmin()]
            raise UserError(f"The class folder {empty} has no {self.noun}s. Fill it or remove it.")
        return {
            **index,
            **passed_over.packed(),
            "fingerprint": np.frombuffer(digest.digest(), dtype=np.uint8),
        }


def _class_folders(root: Path, entries: list[os.DirEntry[str]]) -> list[Path]:
    for entry in entries:
        if entry.is_symlink() and not Path(entry.path).exists():  # It may well have been a class.
            raise UserError(f"{entry.path} is a link that leads nowhere. Mend it or remove it.")
    return [root / entry.name for entry in entries if entry.is_dir()]


def files_in(
    folder: Path, suffixes: tuple[str, ...], passed_over: PassedOver, noun: str = "image"
) -> list[str]:
    """The sorted names of those that lie directly in `folder` and have one of the `suffixes`."""
    names = []
    for entry in visible_entries(folder):
        if entry.is_dir():
            passed_over.add_folder("lie in a folder further down, which is not read", Path(entry.path))
        elif entry.name.lower().endswith(suffixes):
            names.append(entry.name)
        else:
            passed_over.add_by_suffix(entry.path, noun)
    return names


def visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    with explain_os_errors(f"list {folder}"), os.scandir(folder) as entries:
        visible = [entry for entry in entries if not is_stray(entry.name)]
    return sorted(visible, key=lambda entry: (_composed(entry.name), entry.name))


def _composed(name: str) -> str:
    """macOS spells é as two characters, which would sort elsewhere."""
    return unicodedata.normalize("NFC", name)


def _printable(name: str) -> str:
    return _composed(os.fsencode(name).decode(errors="backslashreplace"))
