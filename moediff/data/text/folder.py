"""Folders of images, each with its caption in a text file of the same stem."""

import os
import re
import unicodedata
from pathlib import Path

from moediff.config.loading import as_override
from moediff.data.image_formats import image_formats
from moediff.data.listing import visible_entries
from moediff.data.passed_over import PassedOver
from moediff.data.text.catalog import Catalog, Record, pack_records
from moediff.data.text.config import TextDataConfig
from moediff.data.text.many_files import read_each
from moediff.data.text.text_files import MAX_CAPTION_BYTES, clean_caption, read_text
from moediff.data.workers import warn_once
from moediff.errors import UserError
from moediff.files import user_path


def list_folders(root: Path, config: TextDataConfig) -> Catalog:
    folders = [root / user_path(part) for part in config.parts] or [root]
    passed_over = PassedOver()
    pairs = [pair for folder in folders for pair in _images_with_texts(folder, folders, config, passed_over)]
    passed_over.report(root)
    if config.caption_from_name:
        names = (_stem(image).partition("_")[0].replace("-", " ") for image, _ in pairs)
        captions = [clean_caption(config.caption_prefix + name, "data.caption_prefix") for name in names]
    else:
        captions = _read_captions(pairs) if config.prompt is None else [""] * len(pairs)
    records = (
        Record(os.path.relpath(image, root), [caption])
        for (image, _), caption in zip(pairs, captions, strict=True)
    )
    return Catalog(root, pack_records(records))


def _images_with_texts(
    folder: Path, folders: list[Path], config: TextDataConfig, passed_over: PassedOver
) -> list[tuple[Path, Path | None]]:
    """Those of `folder`, which is one of the `folders` that are read."""
    entries, suffixes = visible_entries(folder), image_formats(config.reading).suffixes
    files = [Path(entry.path) for entry in entries if not entry.is_dir()]
    images = sorted((file for file in files if file.suffix.lower() in suffixes), key=natural_order)
    nested = [Path(entry.path) for entry in entries if entry.is_dir() and Path(entry.path) not in folders]
    cure = ""
    if nested:
        parts = [*config.parts, os.path.relpath(nested[0], user_path(str(config.path)))]
        parts = [".", *parts] if images and not config.parts else parts
        cure = f"To read folders inside it, name them, as in {as_override('data.parts', parts)}"
    if not images:
        raise UserError(f"{folder} has no images, such as .jpg or .png files. {cure}".rstrip())
    for each in nested:
        passed_over.add_folder(f"do not lie directly in {folder}. {cure}", each)

    texts = {_stem(file): file for file in files if file.suffix.lower() == ".txt"}
    pairs = [(image, texts.get(_stem(image))) for image in images]
    used = {file for pair in pairs for file in pair}
    for file in (file for file in files if file not in used):
        if file.suffix.lower() == ".txt":
            passed_over.add("are captions with no image of the same name", file)
        else:
            passed_over.add_by_suffix(file)
    return pairs


def _read_captions(pairs: list[tuple[Path, Path | None]]) -> list[str]:
    texts = [text for _, text in pairs if text]
    captions = iter(
        read_each(
            "captions", texts, lambda n: clean_caption(read_text(texts[n], MAX_CAPTION_BYTES), texts[n])
        )
    )
    if bare := [image for image, text in pairs if not text]:
        warn_once(f"{len(bare):,} image(s) have no .txt file and so an empty caption, such as {bare[0]}.")
    return [next(captions) if text else "" for _, text in pairs]


def caption_beside(image: Path) -> str:
    """Of a single image. Without a .txt file it is empty."""
    files = [file for file in map(image.with_suffix, (".txt", ".TXT")) if file.is_file()]
    return clean_caption(read_text(files[0], MAX_CAPTION_BYTES), files[0]) if files else ""


def _stem(file: Path) -> str:
    """macOS spells é as two characters."""
    return unicodedata.normalize("NFC", file.stem)


def natural_order(file: Path) -> list[str | int]:
    """2.png comes before 10.png."""
    return [int(part) if odd % 2 else part for odd, part in enumerate(re.split("([0-9]+)", _stem(file)))]
