"""Listing a folder whose labels are its subfolders' names, are in a dataset.json, or do not exist."""

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moediff.config.loading import as_override
from moediff.data.config import DataConfig
from moediff.data.files import dataset_json
from moediff.data.files.file_list import FileList
from moediff.data.files.index import Index, pack_fingerprint, pack_json, pack_names, stored_index, watching
from moediff.data.files.listing import Folder, MixedDepths, composed, listed_folder, printable, walk
from moediff.data.files.skipped import SkippedFiles
from moediff.data.files.splits import refuse_split_folders
from moediff.errors import UserError


class Wanted(NamedTuple):
    suffixes: tuple[str, ...]
    noun: str  # For messages, as is the usual suffix.
    usual_suffix: str
    needs_labels: bool


def list_labelled(root: Path, wanted: Wanted, config: DataConfig) -> FileList:
    def build() -> Index:
        if root.is_file():
            return dataset_json.index_zip(root, wanted.suffixes, wanted.noun, wanted.needs_labels)
        return _Lister(root, wanted, config).index()

    return FileList(root, stored_index(f"files {wanted} {config.reading} {config.is_nested}", [root], build))


class _Lister:
    def __init__(self, root: Path, wanted: Wanted, config: DataConfig) -> None:
        self.root, self.wanted, self.config = root, wanted, config
        self.top, self.skipped, self.watched = listed_folder(root), SkippedFiles(), list[Path]()
        self.mixed = MixedDepths()

    def index(self) -> Index:
        index = self._class_index(self._by_subfolder()) if self.config.reading == 1 else self._index()
        return index | self.skipped.packed() | self.mixed.packed() | watching(self.watched)

    def _index(self) -> Index:
        top, wanted = self.top, self.wanted
        if dataset_json.NAME in top.files:
            self.watched.append(file := self.root / dataset_json.NAME)
            if labels := dataset_json.read(file):
                own = top._replace(files=[name for name in top.files if name != dataset_json.NAME])
                names = self._own_files(own) + [name for group in self._by_subfolder() for name in group]
                return labels.index_of(names, wanted.noun, wanted.needs_labels)
        refuse_split_folders(top)
        if wanted.needs_labels and any(f"{name}_stats.json" in top.files for name in top.subfolders):
            raise UserError(
                f"{self.root} is img2dataset's output, whose folders are shards and not classes.\n"
                "For labels, download with --output_format webdataset or parquet, and save the label's "
                "column."
            )
        groups = self._by_subfolder()
        has_own = any(name.lower().endswith(wanted.suffixes) for name in top.files)
        if not wanted.needs_labels and (has_own or (any(groups) and not all(groups))):
            names = self._own_files(top) + [name for group in groups for name in group]
            return pack_names([names]) | _fingerprint([names])
        if has_own and not any(groups):
            raise UserError(
                f"{self.root} has {wanted.noun}s but no class folders, and the model is conditioned on "
                "labels.\n"
                "Move them into a folder for each class, or into a single one to train without classes. "
                "An unconditional model, such as that of recipe=pixel, takes the folder as it is."
            )
        if wanted.needs_labels and len(groups) == 1:
            self._refuse_outer_folder(groups[0])
        return self._class_index(groups)

    def _by_subfolder(self) -> list[list[str]]:
        """For each subfolder of the root, the paths of its files below the root."""
        tops = (listed_folder(self.root / name, f"{name}/") for name in self.top.subfolders)
        return [self._files_below(top) for top in tops]

    def _files_below(self, top: Folder) -> list[str]:
        names = []
        for folder in walk(top, above=(self.root.resolve(),)) if self.config.is_nested else [top]:
            self.watched.append(folder.path)
            if self.config.reading > 1 and dataset_json.NAME in folder.files:
                dataset_json.refuse_below(self.root, folder.path)
            names += (own := self._own_files(folder))
            self.mixed.add(top, folder, own)
        for name in () if self.config.is_nested else top.subfolders:
            self.skipped.add_folder("are in a subfolder, which is not read", top.path / name)
        return names

    def _own_files(self, folder: Folder) -> list[str]:
        names = []
        for name in folder.files:
            if name.lower().endswith(self.wanted.suffixes):
                names.append(folder.prefix + name)
            else:
                self.skipped.add_by_suffix(folder.path / name, self.wanted.noun)
        return names

    def _refuse_outer_folder(self, names: list[str]) -> None:
        inner = {name.split("/")[1] if name.count("/") > 1 else None for name in names}
        if len(inner) > 1 and None not in inner:
            folder = self.root / self.top.subfolders[0]
            raise UserError(
                f"{folder} may be the only class, or the {len(inner):,} folders in it may be the classes.\n"
                f"For the latter, set {as_override('data.path', folder)}. "
                f"For the former, move one {self.wanted.noun} directly into it."
            )

    def _class_index(self, groups: list[list[str]]) -> Index:
        """A label is the position of its folder among the sorted names."""
        root, noun = self.root, self.wanted.noun
        for file in (root / name for name in self.top.files):
            if not file.exists():  # It may have been a class folder.
                raise UserError(f"{file} is a broken link. Fix it or remove it.")
            self.skipped.add("are not in a class folder", file)
        if not any(groups):
            raise UserError(
                f"{root} has no {noun}s in class folders. "
                f"Expected {root / '<class>' / f'<{noun}>'}, such as a {self.wanted.usual_suffix} file."
            )
        if not all(groups):  # Skipping it would shift the labels of the classes after it.
            empty = root / self.top.subfolders[groups.index([])]
            raise UserError(f"The class folder {empty} has no {noun}s. Fill it or remove it.")
        index = pack_names(groups)
        index["labels"] = np.repeat(np.arange(len(groups), dtype=np.int32), index["counts"])
        index["classes"] = pack_json(list(map(printable, self.top.subfolders)))
        return index | _fingerprint(groups)


def _fingerprint(groups: list[list[str]]) -> Index:
    names = "\0".join(name for group in groups for name in group)
    return pack_fingerprint(hashlib.sha256(os.fsencode(composed(names))))
