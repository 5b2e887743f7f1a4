"""`data.kind=parquet`: images with labels or captions, read one by one through the files' indexes."""

import hashlib
import json
import os
import time
import zlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from moediff.data.config import DataConfig
from moediff.data.files.index import Index, index_path, json_at, stored_index
from moediff.data.files.skipped import SkippedFiles
from moediff.data.files.unreadable import check_file_size, decoding, read_at
from moediff.data.formats.parquet.finding import find_files
from moediff.data.formats.parquet.rows import ROW, Place
from moediff.data.images import open_image
from moediff.data.listed_source import ListedSource, open_listed_image
from moediff.data.source import ModelInput, Source
from moediff.errors import UserError

SECONDS_BETWEEN_TOUCHES = 86400


class Shard(NamedTuple):
    file: Path
    pack: Path
    rows: np.ndarray  # Of the type `ROW`.
    notes: dict[str, Any]


class ParquetSource(ListedSource):
    def __init__(self, config: DataConfig, model: ModelInput) -> None:
        found = find_files(config)
        self.pinned_path, self._touched = found.pinned_name, -float("inf")
        self.shards = shards = [_open_shard(file, config, model) for file in found.files]
        self.starts = [0, *accumulate(len(shard.rows) for shard in shards)]
        skipped = SkippedFiles()
        for shard in shards:
            count, first = shard.notes["without_image"]
            if count:
                skipped.add("have no image", f"row {first} of {shard.file}", count)
        skipped.report(config.path, "row")
        if not self.starts[-1]:
            raise UserError(f"The parquet files at {config.path} hold no images. Check data.image_column.")

        labels, classes = _labels(shards, found.class_names) if model.condition == "label" else (None, None)
        digest = hashlib.sha256(b"" if labels is None else labels.tobytes())
        for part in "image", "captions":
            digest.update(np.concatenate([shard.rows[part]["crc32"] for shard in shards]).tobytes())
        counts = [int(shard.rows["caption_count"].max(initial=0)) for shard in shards]
        sides = [np.concatenate([shard.rows[side] for shard in shards]) for side in ("height", "width")]
        super().__init__(
            config,
            model,
            self.starts[-1],
            digest.hexdigest(),
            labels=labels,
            classes=classes,
            max_captions=max(1, *counts) if model.condition == "text" else 0,
            sizes=np.stack(sides, axis=1),
        )

    @classmethod
    def test_split(cls, config: DataConfig, model: ModelInput) -> Source:
        return cls(config.model_copy(update={"split": "test"}), model)

    def describe_files(self) -> str:
        first = self.shards[0]
        return f" (columns {first.notes['columns']} of {len(self.shards):,} file(s), from {first.file.name})"

    def image_file(self, index: int) -> Path:
        shard, row = self._row(index)
        if row["place"] == Place.OWN_FILE:
            return shard.file.parent / os.fsdecode(self._read(shard.pack, row["image"], shard))
        return shard.file

    @contextmanager
    def open_image(self, index: int) -> Iterator[Image.Image]:
        shard, row = self._row(index)
        name = f"row {row['number']} of {shard.file}"
        if row["place"] == Place.OWN_FILE:
            with open_listed_image(self.image_file(index), name, self.config.reading) as image:
                yield image
            return
        check_file_size(name, int(row["image"]["length"]))
        content = self._read(shard.file if row["place"] == Place.PARQUET else shard.pack, row["image"], shard)
        with decoding(name), open_image(content, self.config.reading) as image:
            yield image

    def captions_of(self, index: int) -> Sequence[str]:
        shard, row = self._row(index)
        return json.loads(self._read(shard.pack, row["captions"], shard)) if row["caption_count"] else ()

    def _row(self, index: int) -> tuple[Shard, Any]:
        number = bisect_right(self.starts, index) - 1
        return self.shards[number], self.shards[number].rows[index - self.starts[number]]

    def _read(self, file: Path, span: Any, shard: Shard) -> bytes:
        self._keep_packs()
        offset, length, checksum = span.item()
        content = read_at(file, offset, length)
        if zlib.crc32(content) != checksum:
            cure = (
                "Restore it"
                if file == shard.file
                else f"Delete it, and the next start copies {shard.file} again"
            )
            raise UserError(f"{file} has changed at byte {offset:,} since it was indexed. {cure}.")
        return content

    def _keep_packs(self) -> None:
        """Other jobs delete what has been unused for weeks, and a run may last that long."""
        if time.monotonic() - self._touched > SECONDS_BETWEEN_TOUCHES:
            self._touched = time.monotonic()
            for shard in self.shards:
                with suppress(OSError):
                    os.utime(shard.pack)


def _open_shard(file: Path, config: DataConfig, model: ModelInput) -> Shard:
    """Each file has its own index, so that an interrupted first start keeps its work."""
    columns = config.image_column, config.label_column, config.prompt is None and config.caption_column
    kind = f"parquet {model.condition} {columns}"
    pack = index_path(kind, [file]).with_suffix(".pack")

    def build() -> Index:
        from moediff.data.formats.parquet.indexing import index_file  # pyarrow is slow to import.

        return index_file(file, pack, config, model.condition)

    def has_pack(index: Index) -> bool:
        with suppress(OSError):
            if pack.stat().st_size == json_at(index, "notes")["pack_bytes"]:
                with suppress(OSError):
                    os.utime(pack)  # Or storing the next file's index might delete it as unused.
                return True
        return False

    index = stored_index(kind, [file], build, has_pack)
    return Shard(file, pack, index["rows"].view(ROW), json_at(index, "notes"))


def _labels(shards: list[Shard], on_card: dict[str, list[str]]) -> tuple[np.ndarray, list[str] | None]:
    """All labels, and the classes' names. Classes given as text are numbered in the order of their names."""
    first, *others = shards = [shard for shard in shards if len(shard.rows)]
    for shard in others:
        is_text = [bool(each.notes["label_names"]) for each in (first, shard)]
        if shard.notes["class_names"] != first.notes["class_names"] or is_text[0] != is_text[1]:
            raise UserError(
                f"{first.file} and {shard.file} have different classes. Set data.path to the files of one "
                "data set."
            )
    if names := sorted({name for shard in shards for name in shard.notes["label_names"]}):
        number_of = {name: number for number, name in enumerate(names)}
        parts = [
            np.array([number_of[name] for name in each.notes["label_names"]])[each.rows["label"]]
            for each in shards
        ]
        return np.concatenate(parts).astype("<i4"), names
    labels = np.concatenate([shard.rows["label"] for shard in shards])
    declared = first.notes["class_names"] or on_card.get(first.notes["label_column"])
    if declared and labels.max() >= len(declared):
        raise UserError(
            f"The card beside {first.file} names {len(declared):,} classes, but the labels go up to "
            f"{labels.max()}. Correct its README.md."
        )
    return labels, declared
