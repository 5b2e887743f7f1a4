"""`data.kind=webdataset`: tar shards of images with labels or captions, indexed for reading in any order."""

import hashlib
import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tarfile import TarInfo
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from moediff.data.config import ConditionKind, DataConfig
from moediff.data.files.index import Index, name_at, pack_names, stored_index
from moediff.data.files.skipped import SkippedFiles, files_below
from moediff.data.files.tars import Members, check_regular, find_shards, list_samples
from moediff.data.files.text_files import as_text, clean_caption
from moediff.data.files.unreadable import check_file_size, decoding
from moediff.data.image_formats import COMMON_SUFFIXES, image_formats
from moediff.data.images import open_image
from moediff.data.listed_source import ListedSource
from moediff.data.source import ModelInput
from moediff.data.workers import warn_once
from moediff.errors import UserError, explain_os_errors
from moediff.files import user_path

logger = logging.getLogger(__name__)

MAX_CLASSES = 1_000_000
MAX_ANNOTATION_BYTES = 2**20
LABEL_KEYS = ("label", "cls")
ABSENT = -1  # The label, or the caption's offset, of a sample that has none.


class Entry(NamedTuple):
    """A sample of a shard."""

    name: str
    place: tuple[int, int]  # The image's offset and size in bytes.
    label: int = ABSENT
    caption_place: tuple[int, int] = (ABSENT, 0)
    caption: str = ""


class WebDatasetSource(ListedSource):
    """The network decides what is read with each image: its label, or the caption in its .txt file."""

    def __init__(self, config: DataConfig, model: ModelInput) -> None:
        path, suffixes = user_path(str(config.path)), image_formats(config.reading).suffixes
        with explain_os_errors(f"read {path}"):
            self.shards = find_shards(path)
            self.index = index = stored_index(
                f"webdataset {model.condition} {suffixes}",
                self.shards,
                lambda: _index_shards(path, self.shards, model.condition, suffixes),
            )
            skipped = SkippedFiles(index)
            for file in sorted(set(files_below(path)) - set(self.shards)):
                skipped.add("are not .tar files directly in that folder", file)
        skipped.report(path)
        self.shard_ends, reads_text = index["counts"].cumsum(), model.condition == "text"
        if reads_text and config.prompt is None:
            self._check_captions(path)
        count, fingerprint = len(index["places"]), index["fingerprint"].tobytes().hex()
        super().__init__(
            config, model, count, fingerprint, labels=index.get("labels"), max_captions=int(reads_text)
        )

    def image_file(self, index: int) -> Path:
        return self.shards[np.searchsorted(self.shard_ends, index, side="right")]

    @contextmanager
    def open_image(self, index: int) -> Iterator[Image.Image]:
        name, (offset, size) = self._name(index), self.index["places"][index].tolist()
        check_file_size(name, size)
        content = _read_at(self.image_file(index), offset, size)
        with decoding(name), open_image(content, self.config.reading) as image:
            yield image

    def captions_of(self, index: int) -> Sequence[str]:
        if not self.max_captions:
            return ()
        offset, size = self.index["caption_places"][index].tolist()
        shard = self.image_file(index)
        return [_caption(_read_at(shard, offset, size), shard) if size else ""]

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


def _read_at(shard: Path, offset: int, size: int) -> bytes:
    with explain_os_errors(f"read {shard}"), shard.open("rb") as file:
        file.seek(offset)
        content = file.read(size)
    if len(content) != size:
        raise UserError(f"{shard} has been cut short since this job began. Restore it.")
    return content


def _index_shards(
    path: Path, shards: list[Path], condition: ConditionKind, suffixes: tuple[str, ...]
) -> Index:
    logger.info("Indexing %d shard(s) at %s.", len(shards), path)
    rows, skipped, captions_digest = [], SkippedFiles(), hashlib.sha256()

    def names() -> Iterator[list[str]]:
        for shard in shards:
            with explain_os_errors(f"read {shard}"):
                entries = list_entries(shard, condition, suffixes, skipped)
            numbers = [(*entry.place, *entry.caption_place, entry.label) for entry in entries]
            rows.append(np.array(numbers, dtype=np.int64).reshape(-1, 5))
            for entry in entries if condition == "text" else ():
                captions_digest.update(json.dumps(entry.caption).encode())
            yield [entry.name for entry in entries]

    index = pack_names(names())
    if not index["counts"].any():
        raise UserError(f"The shards at {path} hold no images, such as 0001.jpg.")
    table, digest = np.concatenate(rows), hashlib.sha256(index["names"].tobytes())
    index["places"] = table[:, :2].copy()
    if condition == "text":
        index["caption_places"] = table[:, 2:4].copy()
        digest.update(captions_digest.digest())
    elif (table[:, 4] != ABSENT).all():
        index["labels"] = table[:, 4].astype("<i4")
        digest.update(index["labels"].tobytes())
    return index | skipped.packed() | {"fingerprint": np.frombuffer(digest.digest(), dtype=np.uint8)}


def list_entries(
    shard: Path, condition: ConditionKind, suffixes: tuple[str, ...], skipped: SkippedFiles
) -> list[Entry]:
    entries = []
    annotations = (".cls", ".json") if condition == "label" else (".cls", ".json", ".txt")
    with shard.open("rb") as file:
        for members in list_samples(shard, file):
            image = _find_image(shard, members, suffixes)
            if image:
                entries.append(_entry(shard, file, members, image, condition))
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
        if not (text := members.get(".txt")):
            return entry
        caption = _caption(_read_annotation(shard, file, text), shard / text.name)
        return entry._replace(caption_place=(text.offset_data, text.size), caption=caption)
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


def _caption(content: bytes, origin: Path) -> str:
    return clean_caption(as_text(content, origin), origin)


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
