"""Pairing the images in folders with the files that hold their captions."""

import os
import re
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from moediff.config.loading import as_override
from moediff.data.config import DataConfig
from moediff.data.files.catalog import listed_size
from moediff.data.files.img2dataset import describes_shard, parse_record, recorded_caption
from moediff.data.files.listing import (
    Folder,
    MixedDepths,
    listed_folder,
    natural_order,
    printable,
    stem_of,
    walk,
)
from moediff.data.files.skipped import SkippedFiles
from moediff.data.files.splits import refuse_split_folders
from moediff.data.files.text_files import MAX_CAPTION_BYTES, clean_caption, read_bytes, read_text
from moediff.data.image_formats import image_formats
from moediff.data.shapes import Size
from moediff.errors import UserError

CAPTION_SUFFIXES = (".txt", ".caption")
# kohya's `10_red fox`. Longer numbers and those with leading zeros are taken for years or for numbering.
KOHYA_FOLDER = re.compile(r"(0|[1-9][0-9]{0,2})_(.+)")


class CaptionedFile(NamedTuple):
    path: str  # The image's, relative to the root.
    text: str  # The name of its caption file. It is empty if there is none, as are the next two.
    record: str  # The name of its JSON file.
    subject: str  # The words in the name of its kohya folder.

    def caption(self, root: Path, config: DataConfig) -> str | None:
        if config.caption_from_name:
            words = stem_of(self.path.rpartition("/")[2]).partition("_")[0].replace("-", " ")
            return clean_caption(config.caption_prefix + words, "data.caption_prefix")
        if config.prompt is not None:
            return ""
        if self.text:
            return _read_caption(self._beside(root, self.text))
        if self.record:
            file = self._beside(root, self.record)
            if (caption := recorded_caption(_read_record(file), file)) is not None:
                return caption
        return self.subject or None

    def stored_size(self, root: Path) -> Size | None:
        with suppress(UserError):  # The image's own header has the size too.
            if self.record and all(size := listed_size(_read_record(self._beside(root, self.record)))):
                return size
        return None

    def text_files(self, root: Path) -> list[Path]:
        return [self._beside(root, name) for name in (self.text, self.record) if name]

    def _beside(self, root: Path, name: str) -> Path:
        folder, slash, _ = self.path.rpartition("/")
        return root / f"{folder}{slash}{name}"


class Listing(NamedTuple):
    files: list[CaptionedFile]
    repeats: list[tuple[int, int]]  # As `Source.repeats`.
    folders: list[Path]  # All that were listed.
    skipped: SkippedFiles
    mixed: MixedDepths


def list_captioned(root: Path, tops: list[Path], config: DataConfig) -> Listing:
    """`tops` are the folders that `data.parts` names, or else the root."""
    files, times, folders, skipped = list[CaptionedFile](), list[int](), list[Path](), SkippedFiles()
    mixed = MixedDepths()
    for path in tops:
        top, before = listed_folder(path), len(files)
        if config.is_nested:
            refuse_split_folders(top._replace(subfolders=_unnamed_subfolders(top, tops)))
        for folder in walk(top, leaving_out=tops) if config.is_nested else [top]:
            folders.append(folder.path)
            below_root = Path(os.path.relpath(folder.path, root)).parts
            repeats, subject = _kohya_name(below_root, config)
            pairs = _pair(folder, "".join(f"{name}/" for name in below_root), subject, config, skipped)
            mixed.add(top, folder, pairs)
            for file in pairs:
                if repeats:
                    files.append(file)
                    times.append(repeats)
                else:
                    skipped.add("are in a folder whose name asks for 0 repeats", root / file.path)
        advice = "" if config.is_nested else _skip_subfolders(root, top, tops, config, skipped)
        if len(files) == before:
            raise UserError(f"{path} has no images, such as .jpg or .png files. {advice}".rstrip())
    runs = [(len(list(run)), repeats) for repeats, run in groupby(times)] if max(times) > 1 else []
    return Listing(files, runs, folders, skipped, mixed)


def caption_beside(image: Path) -> str:
    """The caption of a single image, which is empty if the image has no caption file."""
    suffixes = (spelling for suffix in CAPTION_SUFFIXES for spelling in (suffix, suffix.upper()))
    return next((_read_caption(file) for file in map(image.with_suffix, suffixes) if file.is_file()), "")


def _kohya_name(folders: tuple[str, ...], config: DataConfig) -> tuple[int, str]:
    """The repeats and the subject, from the innermost of the `folders` that is named in kohya's way."""
    if config.repeats and config.reading > 1:
        for name in reversed(folders):
            if match := KOHYA_FOLDER.fullmatch(name):
                return int(match[1]), printable(match[2]).strip()
    return 1, ""


def _pair(
    folder: Folder, prefix: str, subject: str, config: DataConfig, skipped: SkippedFiles
) -> list[CaptionedFile]:
    def by_stem(*suffixes: str) -> dict[str, str]:
        """Where a stem has several of the suffixes, the first wins."""
        names = (name for suffix in suffixes[::-1] for name in folder.files if name.lower().endswith(suffix))
        return {stem_of(name): name for name in names}

    suffixes, is_first_release = image_formats(config.reading).suffixes, config.reading == 1
    usual = CAPTION_SUFFIXES[:1] if is_first_release else CAPTION_SUFFIXES
    text_suffixes = (f".{config.caption_suffix.lstrip('.').lower()}",) if config.caption_suffix else usual
    texts, records = by_stem(*text_suffixes), {} if is_first_release else by_stem(".json")
    images = sorted((name for name in folder.files if name.lower().endswith(suffixes)), key=natural_order)
    stems = list(map(stem_of, images))
    files = [
        CaptionedFile(prefix + name, texts.get(stem, ""), records.get(stem, ""), subject)
        for name, stem in zip(images, stems, strict=True)
    ]
    used = {*images, *(file.text for file in files), *(file.record for file in files)}
    with_image, shards = set(stems), set(folder.subfolders)
    for name in folder.files:
        if name in used or describes_shard(name, shards):
            continue
        if not name.lower().endswith((*text_suffixes, *usual)):
            skipped.add_by_suffix(folder.path / name)
        elif stem_of(name) in with_image:
            skipped.add("are other captions of an image. data.caption_suffix chooses", folder.path / name)
        else:
            skipped.add("are captions with no image of the same name", folder.path / name)
    return files


def _unnamed_subfolders(top: Folder, tops: list[Path]) -> list[str]:
    return [name for name in top.subfolders if top.path / name not in tops]


def _skip_subfolders(
    root: Path, top: Folder, tops: list[Path], config: DataConfig, skipped: SkippedFiles
) -> str:
    """Count their files, and return advice on how to read them."""
    if not (names := _unnamed_subfolders(top, tops)):
        return ""
    parts = [*config.parts, os.path.relpath(top.path / names[0], root)]
    has_images = any(name.lower().endswith(image_formats(config.reading).suffixes) for name in top.files)
    parts = [".", *parts] if has_images and not config.parts else parts
    advice = f"To read folders inside it, name them, as in {as_override('data.parts', parts)}"
    for name in names:
        skipped.add_folder(f"are not directly in {top.path}. {advice}", top.path / name)
    return advice


def _read_caption(file: Path) -> str:
    return clean_caption(read_text(file, MAX_CAPTION_BYTES), file)


def _read_record(file: Path) -> dict[str, Any]:
    return parse_record(read_bytes(file, MAX_CAPTION_BYTES), file)
