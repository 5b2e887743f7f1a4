"""`data.kind=webdataset`: tar shards of images with labels or captions, indexed for reading in any order."""

import hashlib
import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tarfile import TarInfo
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from moediff.config.limits import MAX_CLASSES
from moediff.data.config import ConditionKind, DataConfig
from moediff.data.files.catalog import listed_size
from moediff.data.files.img2dataset import describes_shard, parse_record, recorded_caption
from moediff.data.files.index import (
    Index,
    fingerprint_of,
    name_at,
    pack_fingerprint,
    pack_names,
    stored_index,
)
from moediff.data.files.skipped import SkippedFiles, files_below
from moediff.data.files.tars import Members, check_regular, find_shards, list_samples
from moediff.data.files.text_files import as_text, clean_caption
from moediff.data.files.unreadable import check_file_size, decoding, read_at
from moediff.data.image_formats import COMMON_SUFFIXES, image_formats
from moediff.data.images import open_image
from moediff.data.listed_source import ListedSource
from moediff.data.shapes import Size
from moediff.data.source import ModelInput
from moediff.data.workers import warn_once
from moediff.errors import UserError, explain_os_errors
from moediff.files import user_path

logger = logging.getLogger(__name__)

MAX_ANNOTATION_BYTES = 2**20
CAPTION_SUFFIXES = (".txt", ".text", ".caption")
LABEL_KEYS = ("label", "cls")
ABSENT = -1  # The label, or the caption's offset, of a sample that has none.


class Entry(NamedTuple):
    """A sample of a shard."""

    name: str
    place: tuple[int, int]  # The image's offset and size in bytes.
    label: int = ABSENT
    caption_place: tuple[int, int, bool] = (ABSENT, 0, False)  # The last is whether it is in a JSON record.
    caption: str = ""
    size: Size = (0, 0)  # As its JSON record gives it.


class Wanted(NamedTuple):
    """What is read of each sample."""

    suffixes: tuple[str, ...]  # Of images.
    condition: ConditionKind
    sizes: bool


class WebDatasetSource(ListedSource):
    """The network decides what is read with each image: its label, or its caption."""

    def __init__(self, config: DataConfig, model: ModelInput) -> None:
        path, has_buckets = user_path(str(config.path)), model.buckets(config.buckets).are_several
        wanted = Wanted(image_formats(config.reading).suffixes, model.condition, has_buckets)
        with explain_os_errors(f"read {path}"):
            self.shards = shards = find_shards(path)
            self.index = index = stored_index(
                f"webdataset {wanted}", shards, lambda: _index_shards(path, shards, wanted)
            )
            skipped, stems = SkippedFiles(index), {shard.stem for shard in shards}
            for file in sorted(set(files_below(path)) - set(shards)):
                if not describes_shard(file.name, stems):
                    skipped.add("are not .tar files directly in that folder", file)
        skipped.report(path)
        self.shard_ends, reads_text = index["counts"].cumsum(), model.condition == "text"
        if reads_text and config.prompt is None:
            self._check_captions(path)
        super().__init__(
            config,
            model,
            len(index["places"]),
            fingerprint_of(index),
            labels=index.get("labels"),
            max_captions=int(reads_text),
            sizes=index.get("sizes"),
        )

    def image_file(self, index: int) -> Path:
        return self.shards[np.searchsorted(self.shard_ends, index, side="right")]

    @contextmanager
    def open_image(self, index: int) -> Iterator[Image.Image]:
        name, (offset, size) = self._name(index), self.index["places"][index].tolist()
        check_file_size(name, size)
        content = read_at(self.image_file(index), offset, size)
        with decoding(name), open_image(content, self.config.reading) as image:
            yield image

    def captions_of(self, index: int) -> Sequence[str]:
        if not self.max_captions:
            return ()
        offset, size, is_in_record = self.index["caption_places"][index].tolist()
        shard = self.image_file(index)
        return [_caption(read_at(shard, offset, size), shard, is_in_record) or "" if size else ""]

    def _name(self, index: int) -> str:
        return f"{name_at(self.index, index)} in {self.image_file(index)}"

    def _check_captions(self, path: Path) -> None:
        bare = np.flatnonzero(self.index["caption_places"][:, 0] == ABSENT)
        if len(bare) == len(self.index["places"]):
            raise UserError(
                f"The model is conditioned on captions, but the shards at {path} have none, such as 0001.txt "
                "beside 0001.jpg. Add them, or set data.prompt."
            )
        if len(bare):
            example = self._name(int(bare[0]))
            warn_once(f"{len(bare):,} image(s) have no .txt file and so an empty caption, such as {example}.")


def _index_shards(path: Path, shards: list[Path], wanted: Wanted) -> Index:
    logger.info("Indexing %d shard(s) at %s.", len(shards), path)
    rows, skipped, captions_digest, condition = [], SkippedFiles(), hashlib.sha256(), wanted.condition

    def names() -> Iterator[list[str]]:
        for shard in shards:
            with explain_os_errors(f"read {shard}"):
                entries = list_entries(shard, wanted, skipped)
            numbers = [(*entry.place, *entry.caption_place, entry.label, *entry.size) for entry in entries]
            rows.append(np.array(numbers, dtype=np.int64).reshape(-1, 8))
            for entry in entries if condition == "text" else ():
                captions_digest.update(json.dumps(entry.caption).encode())
            yield [entry.name for entry in entries]

    index = pack_names(names())
    if not index["counts"].any():
        raise UserError(f"The shards at {path} hold no images, such as 0001.jpg.")
    places, caption_places, labels, sizes = np.split(np.concatenate(rows), [2, 5, 6], axis=1)
    index["places"], digest = places.copy(), hashlib.sha256(index["names"].tobytes())
    if condition == "text":
        index["caption_places"] = caption_places.copy()
        digest.update(captions_digest.digest())
    elif (labels != ABSENT).all():
        index["labels"] = labels[:, 0].astype("<i4")
        digest.update(index["labels"].tobytes())
    if wanted.sizes:
        index["sizes"] = sizes.astype(np.int32)
    return index | skipped.packed() | pack_fingerprint(digest)


def list_entries(shard: Path, wanted: Wanted, skipped: SkippedFiles) -> list[Entry]:
    entries = []
    annotations = (".cls", ".json", *(() if wanted.condition == "label" else CAPTION_SUFFIXES))
    with shard.open("rb") as file:
        for members in list_samples(shard, file):
            image = _find_image(shard, members, wanted.suffixes)
            if image:
                entry = _entry(shard, file, members, image, wanted.condition)
                entries.append(entry._replace(size=_size(shard, file, members)) if wanted.sizes else entry)
            for suffix, member in members.items():
                name = f"{shard.name}/{member.name}"
                if image is None:
                    skipped.add_by_suffix(name)
                elif suffix not in annotations and member is not image:
                    skipped.add("are in a sample, but are neither its image nor what the model reads", name)
    return entries


def _find_image(shard: Path, members: Members, suffixes: tuple[str, ...]) -> TarInfo | None:
    # Beside its image, a sample may hold a mask or a depth map, with a longer suffix or in a rarer format.
    for known in COMMON_SUFFIXES, suffixes:
        images = [member for suffix, member in members.items() if suffix in known] or [
            member for suffix, member in members.items() if suffix.endswith(known)
        ]
        if images:
            break
    if not images and ".cls" not in members:
        return None
    if len(images) != 1:
        raise _incomplete(shard, next(iter(images or members.values())), members, "one image.")
    check_regular(shard, images[0])
    return images[0]


def _entry(shard: Path, file: BinaryIO, members: Members, image: TarInfo, condition: ConditionKind) -> Entry:
    entry = Entry(image.name, (image.offset_data, image.size))
    if condition == "text":
        if not (suffix := next((one for one in (*CAPTION_SUFFIXES, ".json") if one in members), None)):
            return entry
        text, is_in_record = members[suffix], suffix == ".json"
        caption = _caption(_read_annotation(shard, file, text), shard / text.name, is_in_record)
        place = text.offset_data, text.size, is_in_record
        return entry if caption is None else entry._replace(caption_place=place, caption=caption)
    if label := members.get(".cls") or members.get(".json"):
        return entry._replace(label=_label(shard, file, label, is_required=condition == "label"))
    if condition == "label":
        needs = "one image and a .cls or .json label. For class folders, use data.kind=folder."
        raise _incomplete(shard, image, members, needs)
    return entry


def _incomplete(shard: Path, member: TarInfo, members: Members, needs: str) -> UserError:
    return UserError(
        f"{member.name} in {shard} belongs to a sample of {' '.join(members)}. A sample is the files with "
        f"the same name up to the first dot, and needs {needs}"
    )


def _read_annotation(shard: Path, file: BinaryIO, member: TarInfo) -> bytes:
    check_regular(shard, member)
    if member.size > MAX_ANNOTATION_BYTES:
        raise UserError(f"{member.name} in {shard} is larger than 1 MiB, the limit for a label or a caption.")
    file.seek(member.offset_data)
    return file.read(member.size)


def _caption(content: bytes, origin: Path, is_in_record: bool) -> str | None:
    if is_in_record:
        return recorded_caption(parse_record(content, origin), origin)
    return clean_caption(as_text(content, origin), origin)


def _size(shard: Path, file: BinaryIO, members: Members) -> Size:
    with suppress(UserError):  # The image's own header has the size too.
        if record := members.get(".json"):
            return listed_size(parse_record(_read_annotation(shard, file, record), shard / record.name))
    return 0, 0


def _label(shard: Path, file: BinaryIO, member: TarInfo, is_required: bool) -> int:
    content = _read_annotation(shard, file, member)
    text = content.decode(json.detect_encoding(content), errors="replace").strip()
    value: object = text
    try:
        if member.name.lower().endswith(".json") and isinstance(value := json.loads(text), dict):
            value = next((value[key] for key in LABEL_KEYS if key in value), None)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{member.name} in {shard} cannot be read: {error}. Write it again.") from None
    if value is None and not is_required:
        return ABSENT
    number = re.fullmatch(r"\s*(\d{1,12})(\.0)?\s*", str(value))
    if not number or int(number[1]) >= MAX_CLASSES:
        raise UserError(
            f"{member.name} in {shard} holds {text[:60]!r}. A label is a whole number from 0 to "
            f'{MAX_CLASSES - 1:,}: alone in a .cls file, or under "label" or "cls" in a .json file.'
        )
    return int(number[1])
