"""Folders of pictures, each with its caption in a text file of the same stem."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from moediff.data.images import IMAGE_SUFFIXES
from moediff.data.listing import visible_entries
from moediff.data.text.catalog import Catalog, Record, pack_records
from moediff.data.text.config import TextDataConfig
from moediff.data.text.text_files import clean_caption, read_text
from moediff.data.workers import warn_once
from moediff.errors import UserError
from moediff.files import user_path


def list_folders(root: Path, config: TextDataConfig) -> Catalog:
    folders = [root / user_path(part) for part in config.parts] or [root]
    return Catalog(root, pack_records(record for one in folders for record in _records(root, one, config)))


def _records(root: Path, folder: Path, config: TextDataConfig) -> Iterator[Record]:
    entries = visible_entries(folder)
    files = [Path(entry.path) for entry in entries if not entry.is_dir()]
    pictures = sorted((file for file in files if file.suffix.lower() in IMAGE_SUFFIXES), key=natural_order)
    nested = [entry.name for entry in entries if entry.is_dir()]
    cure = f" To read folders inside it, name them, as in data.parts=[{nested[0]}]." if nested else ""
    if not pictures:
        raise UserError(f"{folder} has no pictures that end in {' '.join(IMAGE_SUFFIXES)}.{cure}")
    if nested and not config.parts:
        warn_once(f"Only the pictures that lie directly in {folder} are read.{cure}")

    texts = {_stem(file): file for file in files if file.suffix.lower() == ".txt"}
    bare = []
    for picture in pictures:
        caption = ""
        if config.caption_from_name:
            caption = config.caption_prefix + _stem(picture).partition("_")[0].replace("-", " ")
        elif config.prompt is None and _stem(picture) in texts:
            caption = read_text(texts[_stem(picture)])
        elif config.prompt is None:
            bare.append(picture)
        yield Record(os.path.relpath(picture, root), [clean_caption(caption, texts.get(_stem(picture)))])
    if bare:
        warn_once(f"{len(bare):,} picture(s) have no .txt file and so an empty caption, such as {bare[0]}.")


def caption_beside(picture: Path) -> str:
    """Of a single picture. Without a .txt file it is empty."""
    files = [file for file in map(picture.with_suffix, (".txt", ".TXT")) if file.is_file()]
    return clean_caption(read_text(files[0]), files[0]) if files else ""


def _stem(file: Path) -> str:
    """macOS spells é as two characters."""
    return unicodedata.normalize("NFC", file.stem)


def natural_order(file: Path) -> list[str | int]:
    """2.png comes before 10.png."""
    return [int(part) if odd % 2 else part for odd, part in enumerate(re.split("([0-9]+)", _stem(file)))]
