"""Lists of captions in CSV or TSV, as spreadsheets export them and as people type them."""

import csv
import io
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from moediff.data.config import DataConfig
from moediff.data.files.text_files import read_text
from moediff.data.image_formats import image_formats
from moediff.errors import UserError

DELIMITERS = ",;\t|"
TYPED_DELIMITERS = "\t|"  # Captions seldom hold these, so scripts join cells with them and quote nothing.

Row = tuple[int, dict[str, Any]]  # The line number, and the cells by column.


def table_rows(file: Path, config: DataConfig) -> list[Row]:
    """The header is the first row that names the image column, so a title may come before it."""
    text = read_text(file)
    skipped, delimiter = _find_header(text, config.image_column)
    read = partial(_read_table, file, text.split("\n", skipped)[-1], skipped, delimiter)
    if config.reading == 1:
        return list(read())
    if delimiter in TYPED_DELIMITERS and not _is_quoted(read, delimiter):
        return list(read(quoting=csv.QUOTE_NONE))
    rows = list(read(skipinitialspace=True))
    for line, row in rows:
        if _runs_into_next_row(row, delimiter):
            raise UserError(
                f"{file}, line {line}, opens a quote that runs on into the next row. Close it, or put the "
                "caption in double quotes with its own doubled."
            )
    return rows


def _is_quoted(read: Callable[..., Iterator[Row]], delimiter: str) -> bool:
    """Whether the quotes are CSV quoting. In a file whose cells a script just joined, they are text."""
    try:
        rows = [row for _, row in read()]
    except UserError:
        return False
    if any(_runs_into_next_row(row, delimiter) for row in rows):
        return False
    if any("\n" in cell or delimiter in cell for row in rows for cell in row.values()):
        return True
    try:
        written = [row for _, row in read(quoting=csv.QUOTE_NONE)]
    except UserError:
        return True
    # A CSV writer quotes every cell with a quote, and others only for a comma or in a whole column.
    for column in zip(*(row.values() for row in written), strict=True):
        quoted = [cell for cell in column if cell.startswith('"')]
        if any('"' in cell and not cell.startswith('"') for cell in column):
            return False
        if len(quoted) < sum(map(bool, column)) and any(not {*'",;'} & {*cell[1:-1]} for cell in quoted):
            return False
    return True


def _runs_into_next_row(row: dict[str, Any], delimiter: str) -> bool:
    """Whether an unclosed quote took in the next row: a cell has several lines and names an image."""
    for cell in row.values():
        if "\n" in cell and delimiter in cell:
            names = (part.strip(' "').lower() for part in cell.replace("\n", delimiter).split(delimiter))
            if any(name.endswith(image_formats().suffixes) for name in names):
                return True
    return False


def _read_table(file: Path, text: str, skipped: int, delimiter: str, **dialect: Any) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, **dialect)
    line, header = skipped + 1, None
    try:
        for cells in reader:
            if header is None:
                header = cells
                names = [plain_name(name) for name in header if name.strip()]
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
    """The number of lines above the header, and the delimiter."""
    for skipped, line in enumerate(text.split("\n", 20)[:20]):
        for delimiter in DELIMITERS:
            if plain_name(image_column) in (plain_name(cell.strip(' "')) for cell in line.split(delimiter)):
                return skipped, delimiter
    return 0, ","  # The error for the first row will list the columns that it has.


def plain_name(column: str) -> str:
    return column.strip().casefold()
