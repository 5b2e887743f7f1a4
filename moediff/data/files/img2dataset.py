"""What img2dataset writes beside its images: a JSON record for each, and two files for each shard."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from moediff.data.files.text_files import as_text, clean_caption, parse_json

CAPTION_KEYS = ("caption", "text", "txt", "prompt")
SHARD_RECORDS = (".parquet", "_stats.json")


def parse_record(content: bytes, origin: Path) -> dict[str, Any]:
    """A sample's JSON file. It is empty if that holds something other than an object."""
    record = parse_json(as_text(content, origin), origin)
    return record if isinstance(record, dict) else {}


def recorded_caption(record: dict[str, Any], origin: Path) -> str | None:
    return next((clean_caption(record[key], origin) for key in CAPTION_KEYS if key in record), None)


def describes_shard(name: str, shards: Collection[str]) -> bool:
    """Whether this file logs the download of one of the `shards`, which are named without a suffix."""
    return any(name.endswith(ending) and name.removesuffix(ending) in shards for ending in SHARD_RECORDS)
