"""Telling the user which files among their data are not read, and why."""

import os
from collections.abc import Iterator
from pathlib import Path

from moediff.data.files.index import Index, json_at, pack_json
from moediff.data.image_formats import image_formats
from moediff.data.workers import warn_once
from moediff.files import is_stray


class SkippedFiles:
    """Counts the files for each reason, and keeps one example. A reason completes the sentence "They …"."""

    def __init__(self, index: Index | None = None) -> None:
        """Start with the files that `packed` stored in `index`."""
        self.found: dict[str, tuple[int, str]] = json_at(index, "skipped") if index else {}

    def add(self, reason: str, file: object, number: int = 1) -> None:
        count, example = self.found.get(reason, (0, str(file)))
        self.found[reason] = count + number, example

    def add_folder(self, reason: str, folder: Path) -> None:
        for file in files_below(folder):
            self.add(reason, file)

    def add_by_suffix(self, file: object, noun: str = "image") -> None:
        if noun == "image" and str(file).lower().endswith(image_formats().suffixes):
            self.add("have a suffix that the first release did not read, and data.reading is 1", file)
        else:
            self.add(f"do not have the suffix of any {noun} format", file)

    def packed(self) -> Index:
        return {"skipped": pack_json(self.found)}

    def report(self, place: object, noun: str = "file") -> None:
        for reason, (count, example) in self.found.items():
            warn_once(f"Skipped {count:,} {noun}(s) in {place}, such as {example}. They {reason}.")


def files_below(folder: Path) -> Iterator[Path]:
    """All files at any depth, except the hidden ones that systems and editors leave behind."""
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not is_stray(name))
        yield from (Path(parent, name) for name in sorted(files) if not is_stray(name))
