"""PixArt's data_info.json, and the names under which it stores a record's features."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import numpy as np

from moediff.data.index import Index, stored_index
from moediff.data.text.catalog import Catalog, Record, listed_path, listed_size, pack_records
from moediff.data.text.config import TextDataConfig
from moediff.data.text.text_files import clean_caption, parse_json, read_text
from moediff.data.workers import warn_once
from moediff.errors import UserError, explain_os_errors
from moediff.files import user_path


def data_folder(path: Path) -> Path:
    """Where the lists and the features lie. `path` is that folder or the one above it."""
    return path / "InternData" if (path / "InternData").is_dir() else path


def feature_names(path: str) -> tuple[str, str]:
    """PixArt's readers join the image's stem to its folder, or take the stem alone."""
    image = PurePosixPath(path)
    return "_".join(str(image.with_suffix("")).rsplit("/", 1)), image.stem


def list_data_info(path: Path, config: TextDataConfig) -> Catalog:
    """Its index also has `is_shared` [N, 2]: whether another image has the same `feature_names`."""
    folder = data_folder(path)
    with explain_os_errors(f"read the lists in {folder}"):
        files = [_find_list(folder, name) for name in config.parts or ["data_info.json"]]
        kind = repr(["data_info", folder.absolute(), config.max_ratio, config.real_prompt_ratio == 1])
        index = stored_index(kind, files, lambda: _pack(folder, files, config))
    catalog = Catalog(Path(os.path.normpath(folder.absolute() / ".." / "InternImgs")), index)
    if not len(catalog):
        raise UserError(f"{files[0]} lists no images whose ratio is within data.max_ratio.")
    if left_out := int(index["too_tall"][0]):
        warn_once(f"{left_out:,} record(s) are left out, as their ratio is above data.max_ratio.")
    return catalog


def _find_list(folder: Path, name: str) -> Path:
    for file in (folder / user_path(name), folder / "partition" / name):
        if file.is_file():
            return file
    raise UserError(
        f"There is no {folder / name}. Set data.path to the folder that holds InternData and InternImgs, "
        "and data.parts to the lists in InternData."
    )


def _pack(folder: Path, files: list[Path], config: TextDataConfig) -> Index:
    listed = [record for file in files for record in _records(folder, file, config)]
    records = [record for record in listed if record.size[0] <= config.max_ratio * record.size[1]]
    names = [feature_names(path) for path in {record.path for record in listed}]
    counts = [Counter(pair[kind] for pair in names) for kind in range(2)]
    is_shared = [
        [count[name] > 1 for count, name in zip(counts, feature_names(record.path), strict=True)]
        for record in records
    ]
    return pack_records(records) | {
        "is_shared": np.array(is_shared, dtype=bool).reshape(-1, 2),
        "too_tall": np.array([len(listed) - len(records)]),
    }


def _records(folder: Path, file: Path, config: TextDataConfig) -> Iterator[Record]:
    entries, name = parse_json(read_text(file), file), os.path.relpath(file, folder)
    if not isinstance(entries, list):
        raise UserError(f"{file} should hold a list of records, each with path, height, width and prompt.")
    for number, entry in enumerate(entries, 1):
        place = f"{file}, record {number}"
        if not (
            isinstance(entry, dict) and "path" in entry and "prompt" in entry and all(listed_size(entry))
        ):
            raise UserError(f"{place}, needs a path, a prompt, and a height and a width in whole pixels.")
        captions = [clean_caption(entry["prompt"], place)]
        if config.real_prompt_ratio != 1 and (long := clean_caption(entry.get("sharegpt4v"), place)):
            captions.append(long)
        yield Record(
            listed_path(entry["path"], place), captions, f"{name}, record {number}", listed_size(entry)
        )
