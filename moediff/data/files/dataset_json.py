"""The dataset.json of EDM2, REPA and StyleGAN, which gives each file's label, whatever its folder."""

import hashlib
import os
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moediff.config.limits import MAX_CLASSES
from moediff.config.loading import as_override
from moediff.data.files.catalog import listed_path
from moediff.data.files.file_list import pack_members
from moediff.data.files.index import Index, pack_fingerprint, pack_json, pack_names
from moediff.data.files.listing import composed
from moediff.data.files.skipped import SkippedFiles
from moediff.data.files.text_files import as_text, parse_json, read_text
from moediff.errors import UserError, explain_os_errors, summary
from moediff.files import is_stray

NAME = "dataset.json"
MAX_BYTES = 2**31


class Labels(NamedTuple):
    file: Path
    by_name: dict[str, int] | None  # The file holds null for a data set without labels.

    def index_of(self, names: list[str], noun: str, needs_labels: bool) -> Index:
        """`names` are the paths of the files that exist, below the folder of dataset.json."""
        if not names:
            other = "npy" if noun == "image" else "folder"
            raise UserError(f"{self.file.parent} has a {NAME} but no {noun}s. Try data.kind={other}.")
        index, digest = pack_names([names]), hashlib.sha256(os.fsencode(composed("\0".join(names))))
        if self.by_name is None:
            if needs_labels:
                raise UserError(
                    f"{self.file} has no labels, and the model is conditioned on labels. Convert the data "
                    "again from class folders, or use an unconditional model."
                )
            return index | pack_fingerprint(digest)
        try:
            index["labels"] = np.array([self.by_name[composed(name)] for name in names], dtype="<i4")
        except KeyError as error:
            raise UserError(
                f"{self.file} has no label for {error.args[0]}. Add one, or remove that file."
            ) from None
        digest.update(index["labels"].tobytes())
        if absent := self.by_name.keys() - set(map(composed, names)):
            index["absent"] = pack_json([len(absent), min(absent)])
        # A part of a data set keeps the whole one's classes, so that models of both agree on them.
        return index | {"classes": pack_json(max(self.by_name.values()) + 1)} | pack_fingerprint(digest)


def read(file: Path) -> Labels | None:
    """None if the file is of some other format."""
    return _parse(read_text(file, MAX_BYTES), file)


def refuse_below(root: Path, folder: Path) -> None:
    """Seen from `root`, such a data set would be taken for a single class."""
    if read(folder / NAME):
        raise UserError(
            f"{folder} is a data set of its own, with a {NAME}, and not a class of {root}. "
            f"Set {as_override('data.path', folder)}."
        )


def index_zip(archive: Path, suffixes: tuple[str, ...], noun: str, needs_labels: bool) -> Index:
    with explain_os_errors(f"read {archive}"):
        try:
            with zipfile.ZipFile(archive) as opened:
                members = {each.filename: each for each in opened.infolist() if not each.is_dir()}
                is_listed = NAME in members and members[NAME].file_size <= MAX_BYTES
                text = as_text(opened.read(members.pop(NAME)), archive / NAME) if is_listed else "{}"
        except (zipfile.BadZipFile, RuntimeError) as error:
            raise UserError(
                f"{archive} is not a folder, nor a whole zip archive ({summary(error)}). "
                "Check data.path and data.kind, or copy the archive again."
            ) from error
    if not (labels := _parse(text, archive / NAME)):
        raise UserError(
            f"{archive} has no {NAME} with labels at its top, as EDM2's archives have. "
            "Unpack it, and set data.path to the folder."
        )
    names, skipped = [], SkippedFiles()
    for name in sorted(name for name in members if not any(map(is_stray, name.split("/")))):
        if name.lower().endswith(suffixes):
            names.append(name)
        else:
            skipped.add_by_suffix(name, noun)
    index = labels.index_of(names, noun, needs_labels)
    return index | pack_members(archive, [members[name] for name in names]) | skipped.packed()


def _parse(text: str, file: Path) -> Labels | None:
    content = parse_json(text, file)
    if not (isinstance(content, dict) and "labels" in content):
        return None
    if (entries := content["labels"]) is None:
        return Labels(file, None)
    if isinstance(entries, dict):  # EDM2 reads the list with `dict`, so it takes this form too.
        entries = list(map(list, entries.items()))
    by_name: dict[str, int] = {}
    for number, entry in enumerate(entries if isinstance(entries, list) else [entries], 1):
        match entry:
            case [str(name), int() | float() as label] if 0 <= label < MAX_CLASSES and label % 1 == 0:
                name = composed(listed_path(name, f"{file}, entry {number}")).removeprefix("./")
                if by_name.setdefault(name, int(label)) != label:
                    raise UserError(f"{file} gives {name} two labels, {by_name[name]} and {label}. Keep one.")
            case _:
                raise UserError(
                    f"{file}, entry {number}, is {str(entry)[:60]}. Each should be a file's path and its "
                    f'class, a whole number below {MAX_CLASSES:,}, as in ["00000/img00000000.png", 6].'
                )
    return Labels(file, by_name)
