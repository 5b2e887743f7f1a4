"""Choosing the columns of a parquet file that hold the image, the label and the caption."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import types

from moediff.data.config import ConditionKind, DataConfig
from moediff.errors import UserError, either

# The names that are tried, in turn, while a key has its default. `jpg`, `png` and `txt` are img2dataset's.
USUAL_NAMES = {
    "image_column": [("image",), ("img", "jpg", "jpeg", "png", "webp")],
    "label_column": [("label",), ("labels", "cls", "class")],
    "caption_column": [("text",), ("txt",), ("caption", "captions", "prompt")],
}
CONTENTS = {
    "image_column": "images or their paths",
    "label_column": "classes, as whole numbers or names",
    "caption_column": "captions",
}


class Columns(NamedTuple):
    image: str
    label: str | None
    caption: str | None
    class_names: list[str] | None  # As the `datasets` library stores them in the file.

    def describe(self) -> str:
        return " and ".join(name for name in self[:3] if name)


def choose_columns(file: Path, schema: pa.Schema, config: DataConfig, condition: ConditionKind) -> Columns:
    features = _features(schema)

    def choose(key: str, suits: Callable[[pa.DataType], bool], *further: list[str]) -> str:
        given, suitable = getattr(config, key), [field.name for field in schema if suits(field.type)]
        tried = [[given]]
        if given == DataConfig.model_fields[key].default:
            tried = [*map(list, USUAL_NAMES[key]), *further, [given]]
        for names in tried:
            if len(found := [name for name in suitable if name in names]) > 1:
                raise UserError(
                    f"{file} has {CONTENTS[key]} in several columns. Set data.{key} to {either(found)}."
                )
            if found:
                return found[0]
        raise _missing(file, schema, key, given, suitable)

    embedded = [field.name for field in schema if _holds_bytes(field.type)]
    image = choose("image_column", lambda kind: _holds_bytes(kind) or _is_text(kind), embedded)
    label = caption = None
    if condition == "label":
        declared = [name for name, feature in features.items() if feature.get("_type") == "ClassLabel"]
        label = choose(
            "label_column", lambda kind: types.is_integer(_plain(kind)) or _is_text(kind), declared
        )
    elif condition == "text" and config.prompt is None:
        caption = choose("caption_column", _holds_text)
    names = features.get(label or "", {}).get("names")
    return Columns(
        image, label, caption, list(map(str, names)) if isinstance(names, list) and names else None
    )


def _missing(file: Path, schema: pa.Schema, key: str, given: str, suitable: list[str]) -> UserError:
    columns = ", ".join(f"{field.name} ({str(field.type).partition('<')[0]})" for field in list(schema)[:20])
    cure = f"Set data.{key} to {either(suitable[:20])}." if suitable else "Use data that have them."
    if key == "image_column" and any(name.lower().endswith("url") for name in schema.names):
        cure = "If it lists URLs, download the images with img2dataset, and set data.path to its output."
    elif key == "caption_column":
        cure += " data.prompt gives all images one caption."
    named = "" if given == DataConfig.model_fields[key].default else f" {given}"
    return UserError(f"{file} has no column{named} of {CONTENTS[key]}, only {columns}.\n{cure}")


def _features(schema: pa.Schema) -> dict[str, dict[str, Any]]:
    """What the `datasets` library has recorded of each column. Other writers record nothing."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {name: feature for name, feature in features.items() if isinstance(feature, dict)}
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}


def _plain(kind: pa.DataType) -> pa.DataType:
    """pandas stores a categorical column as a dictionary."""
    return kind.value_type if types.is_dictionary(kind) else kind


def _is_text(kind: pa.DataType) -> bool:
    return _plain(kind) in (pa.string(), pa.large_string(), pa.string_view())


def _holds_text(kind: pa.DataType) -> bool:
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    return _is_text(kind.value_type if is_list else kind)


def _holds_bytes(kind: pa.DataType) -> bool:
    """The Hub's images are structs of `bytes` and a `path`."""
    if types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return _plain(kind) in (pa.binary(), pa.large_binary(), pa.binary_view())
