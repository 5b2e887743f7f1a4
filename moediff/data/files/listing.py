"""Listing folders in an order that is the same on every system."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from moediff.data.files.index import Index, name_at, pack_names, stored_index
from moediff.data.files.skipped import SkippedFiles
from moediff.errors import UserError, explain_os_errors
from moediff.files import is_stray


class ClassFolders:
    """The files `<root>/<class>/<file>`. A label is the position of its folder among the sorted names."""

    def __init__(self, root: Path, suffixes: tuple[str, ...], noun: str, usual_suffix: str) -> None:
        """`noun` and `usual_suffix` describe the files in messages."""
        self.root, self.suffixes, self.noun, self.usual_suffix = root, suffixes, noun, usual_suffix
        with explain_os_errors(f"list {root}"):
            entries = visible_entries(root)
            self.folders = _class_folders(root, entries)
            self.index = stored_index(" ".join(self.suffixes), self.folders, self._list)
        skipped = SkippedFiles(self.index)
        for entry in entries:
            if not entry.is_dir():
                skipped.add("are not in a class folder", entry.path)
        skipped.report(root)
        self.class_names = [_printable(folder.name) for folder in self.folders]
        self.fingerprint = self.index["fingerprint"].tobytes().hex()
        self.labels = np.repeat(np.arange(len(self.folders), dtype=np.int32), self.index["counts"])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, number: int) -> Path:
        return self.folders[self.labels[number]] / name_at(self.index, number)

    def _list(self) -> Index:
        digest, skipped = hashlib.sha256(), SkippedFiles()

        def classes() -> Iterator[list[str]]:
            for label, folder in enumerate(self.folders):
                names = files_in(folder, self.suffixes, skipped, self.noun)
                paths = "\0" * (label > 0) + "\0".join(f"{folder.name}/{name}" for name in names)
                digest.update(os.fsencode(composed(paths)))
                yield names

        index = pack_names(classes())
        if not index["counts"].any():
            raise UserError(
                f"{self.root} has no {self.noun}s in class folders. "
                f"Expected {self.root / '<class>' / f'<{self.noun}>'}, such as a {self.usual_suffix} file."
            )
        if not index["counts"].all():  # Skipping it would shift the labels of the classes after it.
            empty = self.folders[index["counts"].argmin()]
            raise UserError(f"The class folder {empty} has no {self.noun}s. Fill it or remove it.")
        return {
            **index,
            **skipped.packed(),
            "fingerprint": np.frombuffer(digest.digest(), dtype=np.uint8),
        }


def _class_folders(root: Path, entries: list[os.DirEntry[str]]) -> list[Path]:
    for entry in entries:
        if entry.is_symlink() and not Path(entry.path).exists():  # It may have been a class folder.
            raise UserError(f"{entry.path} is a broken link. Fix it or remove it.")
    return [root / entry.name for entry in entries if entry.is_dir()]


def files_in(
    folder: Path, suffixes: tuple[str, ...], skipped: SkippedFiles, noun: str = "image"
) -> list[str]:
    """The sorted names of the files that are directly in `folder` and have one of the `suffixes`."""
    names = []
    for entry in visible_entries(folder):
        if entry.is_dir():
            skipped.add_folder("are in a subfolder, which is not read", Path(entry.path))
        elif entry.name.lower().endswith(suffixes):
            names.append(entry.name)
        else:
            skipped.add_by_suffix(entry.path, noun)
    return names


def visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    with explain_os_errors(f"list {folder}"), os.scandir(folder) as entries:
        visible = [entry for entry in entries if not is_stray(entry.name)]
    return sorted(visible, key=lambda entry: (composed(entry.name), entry.name))


def natural_order(file: Path) -> list[str | int]:
    """A sort key by which 2.png comes before 10.png."""
    parts = re.split("([0-9]+)", composed(file.stem))
    return [int(part) if position % 2 else part for position, part in enumerate(parts)]


def composed(name: str) -> str:
    """The name in Unicode's NFC. macOS stores é as two characters, which would sort differently."""
    return unicodedata.normalize("NFC", name)


def _printable(name: str) -> str:
    return composed(os.fsencode(name).decode(errors="backslashreplace"))
