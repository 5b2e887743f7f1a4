"""Pictures listed in metadata.jsonl or metadata.csv, as in Hugging Face's image folders."""

import csv
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moediff.data.index import stored_index
from moediff.data.text.catalog import Catalog, Record, listed_path, listed_size, pack_records
from moediff.data.text.config import TextDataConfig
from moediff.data.text.text_files import clean_caption, parse_json, read_text
from moediff.errors import UserError, either, explain_os_errors
from moediff.files import user_path

FILE_NAMES = ("metadata.jsonl", "metadata.csv")
DELIMITERS = ",;\t|"

Row = tuple[int, dict[str, Any]]  # With its line.


def list_metadata(path: Path, config: TextDataConfig) -> Catalog:
    """`path` is a metadata file or its folder."""
    root = path if path.is_dir() else path.parent
    with explain_os_errors(f"read the metadata in {root}"):
        files = [_metadata_file(part) for part in [root / user_path(part) for part in config.parts] or [path]]
        kind = repr(["metadata", root.absolute(), config.image_column, config.caption_column, config.prompt])
        index = stored_index(
            kind, files, lambda: pack_records(one for file in files for one in _records(root, file, config))
        )
    if not len(catalog := Catalog(root, index)):
        raise UserError(f"{files[0]} lists no pictures.")
    return catalog


def _metadata_file(path: Path) -> Path:
    if path.is_file():
        return path
    for folder in (path, path / "train"):
        found = sorted(file for file in folder.glob("*") if file.name.lower() in FILE_NAMES)
        if len(found) > 1:
            raise UserError(f"{folder} has both {' and '.join(FILE_NAMES)}. Set data.path to one of them.")
        if found:
            return found[0]
    raise UserError(f"{path} is no metadata file, and has no {either(FILE_NAMES)}. Check data.path.")


def _records(root: Path, file: Path, config: TextDataConfig) -> Iterator[Record]:
    is_table = file.suffix.lower() in (".csv", ".tsv")
    name, folder = os.path.relpath(file, root), os.path.relpath(file.parent, root)
    for line, row in _table_rows(file, config.image_column) if is_table else _json_rows(file):
        place, cells = f"{file}, line {line}", {_plain(key): value for key, value in row.items()}
        columns = {"image_column": config.image_column}
        if config.prompt is None:
            columns["caption_column"] = config.caption_column
        for key, column in columns.items():
            if _plain(column) not in cells:
                raise UserError(
                    f"{place}, has no {column}, only {', '.join(list(row)[:10]) or 'empty braces'}. "
                    f"Add it, or set data.{key}."
                )
        captions = cells[_plain(config.caption_column)] if config.prompt is None else ""
        yield Record(
            os.path.normpath(Path(folder, listed_path(cells[_plain(config.image_column)], place))),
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
            raise UserError(f"{file}, line {line}, should hold one JSON object, for one picture.")
        yield line, row


def _table_rows(file: Path, image_column: str) -> Iterator[Row]:
    """The header is the first row that names `image_column`, so a title may stand above it."""
    text = read_text(file)
    skipped, delimiter = _find_header(text, image_column)
    reader = csv.reader(io.StringIO(text.split("\n", skipped)[-1]), delimiter=delimiter, strict=True)
    line, header = skipped + 1, None
    try:
        for cells in reader:
            if header is None:
                header = cells
                names = [_plain(name) for name in header if name.strip()]
                if len(set(names)) < len(names):
                    raise csv.Error("two columns have the same name")
            elif any(map(str.strip, cells)) and cells != header:
                if any(map(str.strip, cells[len(header) :])):
                    raise csv.Error(f"it has {len(cells)} cells, and the header has {len(header)}")
                yield line, dict(zip(header, cells + [""] * len(header), strict=False))
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{file}, line {line}, is not valid CSV: {error}. A caption that holds {delimiter!r} or a quote "
            "goes in double quotes, with its own doubled."
        ) from None


def _find_header(text: str, image_column: str) -> tuple[int, str]:
    """The lines above it, and the delimiter."""
    for skipped, line in enumerate(text.split("\n", 20)[:20]):
        for delimiter in DELIMITERS:
            if _plain(image_column) in (_plain(cell.strip(' "')) for cell in line.split(delimiter)):
                return skipped, delimiter
    return 0, ","  # The first row will name the columns that there are.


def _plain(column: str) -> str:
    return column.strip().casefold()
