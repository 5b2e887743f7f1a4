"""`data.kind=metadata`: images listed in metadata.jsonl or metadata.csv, as on the Hugging Face Hub."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from moediff.data.config import DataConfig
from moediff.data.files.catalog import Catalog, Record, listed_path, listed_size, pack_records
from moediff.data.files.index import Index, json_at, pack_json, stored_index
from moediff.data.files.listing import visible_entries
from moediff.data.files.skipped import SkippedFiles, files_below
from moediff.data.files.tables import Row, plain_name, table_rows
from moediff.data.files.text_files import clean_caption, parse_json, read_text
from moediff.data.image_formats import image_formats
from moediff.data.listed_source import CatalogSource
from moediff.data.source import ModelInput, existing_path
from moediff.data.workers import warn_once
from moediff.errors import UserError, either, explain_os_errors
from moediff.files import user_path

FILE_NAMES = ("metadata.jsonl", "metadata.csv")


class MetadataSource(CatalogSource):
    def __init__(self, config: DataConfig, model: ModelInput) -> None:
        super().__init__(config, model, list_metadata(existing_path(config), config))


def list_metadata(path: Path, config: DataConfig) -> Catalog:
    """`path` is a metadata file or its folder."""
    root = path if path.is_dir() else path.parent
    with explain_os_errors(f"read the metadata in {root}"):
        files = [_metadata_file(part) for part in [root / user_path(part) for part in config.parts] or [path]]
        kind = repr(["metadata", root.absolute(), config.image_column, config.caption_column, config.prompt])
        index = stored_index(f"{kind} {config.reading}", files, lambda: _pack(root, files, config))
    if not len(catalog := Catalog(root, index)):
        raise UserError(f"{files[0]} lists no images.")
    if index["differs_from_new_runs"][0]:
        warn_once(
            f"{files[0]} is read as the first release did, since data.reading is 1. "
            "A new run would read its quotes differently."
        )
    _report_unlisted(catalog, files, searches_all=path.is_dir() and not config.parts)
    return catalog


def _pack(root: Path, files: list[Path], config: DataConfig) -> Index:
    def read(settings: DataConfig) -> list[Record]:
        return [record for file in files for record in _records(root, file, settings)]

    records = today = read(config)
    if config.reading == 1:
        today = []
        with suppress(UserError):
            today = read(config.model_copy(update={"reading": 2}))
    folders = sorted({str(Path(record.path).parent) for record in records})
    return pack_records(records) | {
        "differs_from_new_runs": np.array([today != records]),
        "folders": pack_json(folders),
    }


def _report_unlisted(catalog: Catalog, lists: list[Path], searches_all: bool) -> None:
    """Warn of images that the metadata leave out.

    If data.path is the metadata file, it may be in a home folder, so only its images' folders are searched.
    """
    folders = [catalog.root / name for name in json_at(catalog.index, "folders")]
    folders = [folder for folder in folders if os.access(folder, os.R_OK) and folder.is_dir()]

    def search() -> Index:
        listed = {os.path.normpath(catalog.root / catalog[number].path) for number in range(len(catalog))}
        skipped = SkippedFiles()
        beside = (Path(entry.path) for folder in folders for entry in visible_entries(folder))
        for file in files_below(catalog.root) if searches_all else beside:
            if file.name.lower().endswith(image_formats().suffixes) and os.path.normpath(file) not in listed:
                skipped.add(f"are images that {lists[0].name} does not list", file)
        return skipped.packed()

    kind = f"unlisted {catalog.root} {catalog.fingerprint} {searches_all}"
    SkippedFiles(stored_index(kind, [catalog.root, *lists, *folders], search)).report(catalog.root)


def _metadata_file(path: Path) -> Path:
    if path.is_file():
        return path
    for folder in (path, path / "train"):
        found = sorted(file for file in folder.glob("*") if file.name.lower() in FILE_NAMES)
        if len(found) > 1:
            raise UserError(f"{folder} has both {' and '.join(FILE_NAMES)}. Set data.path to one of them.")
        if found:
            return found[0]
    raise UserError(f"{path} is not a metadata file, and has no {either(FILE_NAMES)}. Check data.path.")


def _records(root: Path, file: Path, config: DataConfig) -> Iterator[Record]:
    is_table = file.suffix.lower() in (".csv", ".tsv")
    name, folder = os.path.relpath(file, root), os.path.relpath(file.parent, root)
    for line, row in table_rows(file, config) if is_table else _json_rows(file):
        place, cells = f"{file}, line {line}", {plain_name(key): value for key, value in row.items()}
        columns = {"image_column": config.image_column}
        if config.prompt is None:
            columns["caption_column"] = config.caption_column
        for key, column in columns.items():
            if plain_name(column) not in cells:
                raise UserError(
                    f"{place}, has no {column}, only {', '.join(list(row)[:10]) or 'empty braces'}. "
                    f"Add it, or set data.{key}."
                )
        captions = cells[plain_name(config.caption_column)] if config.prompt is None else ""
        yield Record(
            os.path.normpath(Path(folder, listed_path(cells[plain_name(config.image_column)], place))),
            [clean_caption(one, place) for one in (captions if isinstance(captions, list) else [captions])]
            or [""],
            f"{name}, line {line}",
            listed_size(cells),
        )


def _json_rows(file: Path) -> Iterator[Row]:
    for line, text in enumerate(read_text(file).split("\n"), 1):
        if not text.strip():
            continue
        if not isinstance(row := parse_json(text, file, line), dict):
            raise UserError(f"{file}, line {line}, should hold one JSON object, for one image.")
        yield line, row
