"""Indexing a parquet file, so that any one sample can be read without decoding its row group.

An image that the file holds uncompressed is read at its offset. All else that a sample needs is copied
once into a pack, a plain file beside the index.
"""

import json
import logging
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from moediff.config.limits import MAX_CLASSES
from moediff.data.config import ConditionKind, DataConfig
from moediff.data.files.catalog import listed_path
from moediff.data.files.index import Index, pack_json
from moediff.data.files.text_files import clean_caption
from moediff.data.files.unreadable import UnreadableError, decoding
from moediff.data.formats.parquet.columns import Columns, choose_columns
from moediff.data.formats.parquet.rows import ROW, Place
from moediff.data.images import open_image, upright_size
from moediff.errors import UserError, explain_os_errors, summary
from moediff.files import replacing

logger = logging.getLogger(__name__)

Span = tuple[int, int, int]  # An offset, a length and a checksum.

ROWS_AT_ONCE = 64
MAX_GAP_BYTES = 2**16  # Between two images in a file: page headers and their statistics.


def index_file(file: Path, pack: Path, config: DataConfig, condition: ConditionKind) -> Index:
    logger.info("Indexing %s.", file)
    with explain_os_errors(f"read {file}"):
        raw = file.open("rb")
    with raw:
        table = _opened(file, raw)
        columns = choose_columns(file, table.schema_arrow, config, condition)
        try:
            pack.parent.mkdir(parents=True, exist_ok=True)
            with replacing(pack) as draft, draft.open("wb") as packed:
                return _Indexer(file, raw, packed, columns).index(table)
        except (OSError, UserError) as error:
            if not isinstance(cause := error.__cause__ or error, OSError):
                raise
            raise UserError(
                f"Cannot write {pack}, which holds what {file} has compressed: {cause.strerror}.\n"
                "Set XDG_CACHE_HOME to a writable folder with as much free space as the data take."
            ) from error


def _opened(file: Path, raw: BinaryIO) -> parquet.ParquetFile:
    if raw.read(24) == b"version https://git-lfs.":
        raise UserError(f"{file} is a Git LFS pointer, and not the data. Run `git lfs pull`.")
    try:
        # With a buffer, a row group of gigabytes is read in pieces.
        return parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
    except (pa.ArrowException, OSError) as error:
        raise _damaged(file, error) from None


def _damaged(file: Path, error: Exception) -> UserError:
    return UserError(
        f"{file} is cut short, damaged or not a parquet file ({summary(error)}). Copy or download it again."
    )


class _Indexer:
    def __init__(self, file: Path, raw: BinaryIO, pack: BinaryIO, columns: Columns) -> None:
        self.file, self.raw, self.pack, self.columns = file, raw, pack, columns
        self.cursor: int | None = None  # Where the next image is expected, if they are uncompressed.
        self.label_names: dict[str, int] = {}  # For a column of text, in the order in which they are met.

    def index(self, table: parquet.ParquetFile) -> Index:
        rows, without_image = [], []
        for number, cells in enumerate(self._cells(table)):
            if image := self._image(cells[self.columns.image], origin := f"{self.file}, row {number}"):
                rows.append((number, *image, *self._captions(cells, origin), self._label(cells, origin)))
            else:
                without_image.append(number)
        notes = {
            "columns": self.columns.describe(),
            "class_names": self.columns.class_names,
            "label_column": self.columns.label,
            "label_names": list(self.label_names),
            "without_image": [len(without_image), min(without_image, default=0)],
            "pack_bytes": self.pack.tell(),
        }
        return {"rows": np.array(rows, dtype=ROW).view(np.uint8), "notes": pack_json(notes)}

    def _cells(self, table: parquet.ParquetFile) -> Iterator[dict[str, Any]]:
        names, image = list(dict.fromkeys(filter(None, self.columns[:3]))), self.columns.image
        try:
            for number in range(table.num_row_groups):
                group, self.cursor = table.metadata.row_group(number), None
                for chunk in map(group.column, range(group.num_columns)):
                    if (
                        chunk.path_in_schema in (image, f"{image}.bytes")
                        and chunk.compression == "UNCOMPRESSED"
                    ):
                        self.cursor = chunk.dictionary_page_offset or chunk.data_page_offset
                for batch in table.iter_batches(ROWS_AT_ONCE, [number], names, use_threads=False):
                    yield from batch.to_pylist()
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise _damaged(self.file, error) from None

    def _image(self, cell: Any, origin: str) -> tuple[Place, Span, int, int] | None:
        """Its place, span, height and width. img2dataset leaves a failed download empty."""
        content = (cell["bytes"] or cell.get("path")) if isinstance(cell, dict) else cell
        if not content:
            return None
        if isinstance(content, str):
            if "://" in content:
                raise UserError(
                    f"{origin}, has the URL {content[:60]} in place of an image. Download the images with "
                    "img2dataset, and set data.path to its output."
                )
            return Place.OWN_FILE, self._packed(os.fsencode(listed_path(content, origin))), 0, 0
        size = 0, 0
        with suppress(UnreadableError), decoding(origin), open_image(content) as image:
            size = upright_size(image)
        if (offset := self._offset_of(content)) is None:
            return Place.PACK, self._packed(content), *size
        return Place.PARQUET, (offset, len(content), zlib.crc32(content)), *size

    def _offset_of(self, content: bytes) -> int | None:
        """pyarrow does not tell where a value lies, so it is looked for just after the one before."""
        if self.cursor is None:
            return None
        found = os.pread(self.raw.fileno(), len(content) + MAX_GAP_BYTES, self.cursor).find(content)
        if found < 0:
            return None
        offset = self.cursor + found
        self.cursor = offset + len(content)
        return offset

    def _packed(self, content: bytes) -> Span:
        offset = self.pack.tell()
        self.pack.write(content)
        return offset, len(content), zlib.crc32(content)

    def _captions(self, cells: dict[str, Any], origin: str) -> tuple[Span, int]:
        """Their span in the pack, and their number."""
        if self.columns.caption is None:
            return (0, 0, 0), 0
        cell = cells[self.columns.caption]
        captions = [clean_caption(one, origin) for one in (cell if isinstance(cell, list) else [cell])] or [
            ""
        ]
        return self._packed(json.dumps(captions).encode()), len(captions)

    def _label(self, cells: dict[str, Any], origin: str) -> int:
        if (column := self.columns.label) is None:
            return 0
        label, limit = cells[column], len(self.columns.class_names or range(MAX_CLASSES))
        if isinstance(label, str) and (name := clean_caption(label, origin)):
            return self.label_names.setdefault(name, len(self.label_names))
        if not (isinstance(label, int) and 0 <= label < limit):
            raise UserError(
                f"{origin}, has {label!r} as its {column}, and not a class from 0 to {limit - 1:,}. Test "
                "splits often have no labels: set data.split to one that has, or data.label_column to "
                "another column."
            )
        return label
