"""`data.kind=captioned_folder`: images, each with its caption in a text file of the same stem."""

import os
from pathlib import Path

from moediff.config.loading import as_override
from moediff.data.config import DataConfig
from moediff.data.files.catalog import Catalog, Record, pack_records
from moediff.data.files.listing import composed, natural_order, visible_entries
from moediff.data.files.skipped import SkippedFiles
from moediff.data.files.text_files import MAX_CAPTION_BYTES, clean_caption, read_text
from moediff.data.files.threaded_reading import read_each
from moediff.data.image_formats import image_formats
from moediff.data.listed_source import CatalogSource
from moediff.data.source import ModelInput, existing_path
from moediff.data.workers import warn_once
from moediff.errors import UserError
from moediff.files import user_path


class CaptionedFolderSource(CatalogSource):
    def __init__(self, config: DataConfig, model: ModelInput) -> None:
        super().__init__(config, model, list_folders(existing_path(config), config))


def list_folders(root: Path, config: DataConfig) -> Catalog:
    folders = [root / user_path(part) for part in config.parts] or [root]
    skipped = SkippedFiles()
    pairs = [pair for folder in folders for pair in _images_with_texts(folder, folders, config, skipped)]
    skipped.report(root)
    if config.caption_from_name:
        names = (composed(image.stem).partition("_")[0].replace("-", " ") for image, _ in pairs)
        captions = [clean_caption(config.caption_prefix + name, "data.caption_prefix") for name in names]
    else:
        captions = _read_captions(pairs) if config.prompt is None else [""] * len(pairs)
    records = (
        Record(os.path.relpath(image, root), [caption])
        for (image, _), caption in zip(pairs, captions, strict=True)
    )
    return Catalog(root, pack_records(records))


def _images_with_texts(
    folder: Path, folders: list[Path], config: DataConfig, skipped: SkippedFiles
) -> list[tuple[Path, Path | None]]:
    """The images in `folder`, each with its caption file. `folders` are all the folders that are read."""
    entries, suffixes = visible_entries(folder), image_formats(config.reading).suffixes
    files = [Path(entry.path) for entry in entries if not entry.is_dir()]
    images = sorted((file for file in files if file.suffix.lower() in suffixes), key=natural_order)
    nested = [Path(entry.path) for entry in entries if entry.is_dir() and Path(entry.path) not in folders]
    advice = ""
    if nested:
        parts = [*config.parts, os.path.relpath(nested[0], user_path(str(config.path)))]
        parts = [".", *parts] if images and not config.parts else parts
        advice = f"To read folders inside it, name them, as in {as_override('data.parts', parts)}"
    if not images:
        raise UserError(f"{folder} has no images, such as .jpg or .png files. {advice}".rstrip())
    for each in nested:
        skipped.add_folder(f"are not directly in {folder}. {advice}", each)

    texts = {composed(file.stem): file for file in files if file.suffix.lower() == ".txt"}
    pairs = [(image, texts.get(composed(image.stem))) for image in images]
    used = {file for pair in pairs for file in pair}
    for file in (file for file in files if file not in used):
        if file.suffix.lower() == ".txt":
            skipped.add("are captions with no image of the same name", file)
        else:
            skipped.add_by_suffix(file)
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
    """The caption of a single image, which is empty if the image has no .txt file."""
    files = [file for file in map(image.with_suffix, (".txt", ".TXT")) if file.is_file()]
    return clean_caption(read_text(files[0], MAX_CAPTION_BYTES), files[0]) if files else ""
