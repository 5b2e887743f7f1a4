"""Listing folders in an order that is the same on every system."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterator, Sized
from pathlib import Path
from typing import NamedTuple

from moediff.data.files.index import Index, json_at, pack_json
from moediff.data.files.skipped import SkippedFiles
from moediff.data.workers import warn_once
from moediff.errors import UserError, explain_os_errors
from moediff.files import is_stray


class Folder(NamedTuple):
    path: Path
    prefix: str  # Its path below the top of the walk, with a final slash. It is empty for the top.
    files: list[str]
    subfolders: list[str]


def listed_folder(path: Path, prefix: str = "") -> Folder:
    entries = visible_entries(path)
    files = [entry.name for entry in entries if not entry.is_dir()]
    return Folder(path, prefix, files, [entry.name for entry in entries if entry.is_dir()])


def walk(
    folder: Folder, leaving_out: Collection[Path] = (), above: tuple[Path, ...] = ()
) -> Iterator[Folder]:
    """`folder` and then those below it, depth first. Links are followed, and `above` notices a loop."""
    if (real := folder.path.resolve()) in above:
        raise UserError(f"{folder.path} is a link to a folder that holds it. Remove the link.")
    yield folder
    for name in folder.subfolders:
        if (path := folder.path / name) not in leaving_out:
            yield from walk(listed_folder(path, f"{folder.prefix}{name}/"), leaving_out, (*above, real))


class MixedDepths:
    """Counts the files in the subfolders of a folder that also has some of its own. They may be masks."""

    def __init__(self) -> None:
        self.count, self.example, self._top_has_files = 0, "", False

    def add(self, top: Folder, folder: Folder, files: Sized) -> None:
        """Call this for each folder of a `walk` from `top`, with the files that are read from it."""
        if folder is top:
            self._top_has_files = bool(len(files))
        elif self._top_has_files and len(files):
            self.count, self.example = self.count + len(files), self.example or str(folder.path)

    def packed(self) -> Index:
        return {"mixed_depths": pack_json([self.count, self.example])}

    @staticmethod
    def report(index: Index) -> None:
        count, example = json_at(index, "mixed_depths") or (0, "")
        if count:
            warn_once(
                f"{count:,} file(s) are read from subfolders such as {example}, beside those in the folder "
                "above. If they do not belong, set data.subfolders=false."
            )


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


def stem_of(name: str) -> str:
    """As `Path.stem`, which takes seconds for a million names."""
    return composed(name.rpartition(".")[0] or name)


def natural_order(file: Path | str) -> list[str | int]:
    """A sort key by which 2.png comes before 10.png."""
    parts = re.split("([0-9]+)", stem_of(file if isinstance(file, str) else file.name))
    return [int(part) if position % 2 else part for position, part in enumerate(parts)]


def composed(name: str) -> str:
    """The name in Unicode's NFC. macOS stores é as two characters, which would sort differently."""
    return unicodedata.normalize("NFC", name)


def printable(name: str) -> str:
    return composed(os.fsencode(name).decode(errors="backslashreplace"))
