"""Folders of pictures, each with its caption in a text file of the same stem."""

import os
import re
import unicodedata
from pathlib import Path

from moediff.data.images import IMAGE_SUFFIXES
from moediff.data.listing import visible_entries
from moediff.data.text.catalog import Catalog, Record, pack_records
from moediff.data.text.config import TextDataConfig
from moediff.data.text.many_files import read_each
from moediff.data.text.text_files import clean_caption, read_text
from moediff.data.workers import warn_once
from moediff.errors import UserError
from moediff.files import user_path


def list_folders(root: Path, config: TextDataConfig) -> Catalog:
    folders = [root / user_path(part) for part in config.parts] or [root]
    pairs = [pair for folder in folders for pair in _pictures_with_texts(folder, config)]
    if config.caption_from_name:
        names = (_stem(picture).partition("_")[0].replace("-", " ") for picture, _ in pairs)
        captions = [clean_caption(config.caption_prefix + name, "data.caption_prefix") for name in names]
    else:
        captions = _read_captions(pairs) if config.prompt is None else [""] * len(pairs)
    records = (
        Record(os.path.relpath(picture, root), [caption])
        for (picture, _), caption in zip(pairs, captions, strict=True)
    )
    return Catalog(root, pack_records(records))


def _pictures_with_texts(folder: Path, config: TextDataConfig) -> list[tuple[Path, Path | None]]:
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
    return [(picture, texts.get(_stem(picture))) for picture in pictures]


def _read_captions(pairs: list[tuple[Path, Path | None]]) -> list[str]:
    texts = [text for _, text in pairs if text]
    captions = iter(read_each("captions", texts, lambda n: clean_caption(read_text(texts[n]), texts[n])))
    if bare := [picture for picture, text in pairs if not text]:
        warn_once(f"{len(bare):,} picture(s) have no .txt file and so an empty caption, such as {bare[0]}.")
    return [next(captions) if text else "" for _, text in pairs]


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
