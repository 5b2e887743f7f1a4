"""Finding tar shards, and listing the labelled images in one."""

import json
import re
import tarfile
from pathlib import Path, PurePosixPath
from typing import BinaryIO, NamedTuple

from moediff.config.loading import as_override
from moediff.data.image_formats import COMMON_SUFFIXES, image_formats
from moediff.data.passed_over import PassedOver
from moediff.errors import UserError
from moediff.files import is_stray

MAX_SHARDS = 100_000
MAX_CLASSES = 1_000_000
MAX_LABEL_BYTES = 2**20
MAX_PADDING_BYTES = 2**21
LABEL_KEYS = ("label", "cls")
SHARD_NAME = re.compile(r"\.(tar(\.(gz|bz2|xz|zst))?|tgz)$", re.IGNORECASE)
SPLIT_NAME = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])")
UNPACKERS = {b"\x1f\x8b": "gunzip", b"BZh91AY": "bunzip2", b"\xfd7zXZ": "unxz", b"\x28\xb5\x2f\xfd": "unzstd"}


class Image(NamedTuple):
    name: str
    offset: int
    size: int
    label: int


def find_shards(path: Path) -> list[Path]:
    """`path` is a tar file, a folder of them, or a name with `*` or `{0000..1023}` in its last part."""
    if path.is_file():
        return [path]
    if not path.is_dir() and (span := re.search(r"\{(\d+)\.\.(\d+)\}", path.name)):
        return _numbered(path, span)
    folder, pattern = (path, "*") if path.is_dir() else (path.parent, path.name)
    shards = sorted(f for f in folder.glob(pattern) if SHARD_NAME.search(f.name) and not is_stray(f.name))
    if not shards:
        raise UserError(f"There are no .tar files at data.path, {path} (the working folder is {Path.cwd()}).")
    shards = [shard for shard in shards if shard.suffix == ".tar" or shard.with_suffix("") not in shards]
    if path.is_dir() and len({tuple(SPLIT_NAME.findall(shard.name.lower())) for shard in shards}) > 1:
        raise UserError(
            f"{path} holds more than one split, from {shards[0].name} to {shards[-1].name}. "
            f"Choose one, as in {as_override('data.path', path / '*train*.tar')}."
        )
    return shards


def list_images(shard: Path, passed_over: PassedOver, reading: int) -> list[Image]:
    with shard.open("rb") as file:
        start = file.read(8)
        for magic, unpacker in UNPACKERS.items():
            if start.startswith(magic):
                raise UserError(
                    f"{shard} is compressed, so its samples cannot be read in a shuffled order. "
                    f"Unpack the shards to plain .tar files with {unpacker}."
                )
        images = []
        for sample in _samples(shard, file):
            image = _image(shard, file, sample, image_formats(reading).suffixes)
            images += [image] if image else []
            for ending, member in sample.items():
                if image is None:
                    passed_over.add_by_suffix(f"{shard.name}/{member.name}")
                elif ending not in (".cls", ".json") and member.offset_data != image.offset:
                    passed_over.add(
                        "are neither the image nor the label of their sample", f"{shard.name}/{member.name}"
                    )
        return images


def _numbered(path: Path, span: re.Match[str]) -> list[Path]:
    numbers = range(int(span[1]), int(span[2]) + 1)
    if not 0 < numbers.stop - numbers.start <= MAX_SHARDS:
        raise UserError(f"The range {span[0]} in data.path should count from 1 to {MAX_SHARDS:,} shards.")
    shards = [path.with_name(path.name.replace(span[0], str(n).zfill(len(span[1])), 1)) for n in numbers]
    if missing := [shard for shard in shards if not shard.is_file()]:
        raise UserError(f"{len(missing):,} shard(s) of data.path are missing, such as {missing[0]}.")
    return shards


def _samples(shard: Path, file: BinaryIO) -> list[dict[str, tarfile.TarInfo]]:
    """Members by ending. Those of one sample have the same name up to its first dot."""
    cure = "Copy or download it again."
    file.seek(0)
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            members, end = archive.getmembers(), archive.offset
    except tarfile.TarError as error:
        raise UserError(f"{shard} is cut short, or is no tar file ({error}). {cure}") from error
    file.seek(end)
    rest = file.read(MAX_PADDING_BYTES + 1)
    # tarfile takes a bad header for the end, and so too the hole that a broken download leaves.
    if not tarfile.BLOCKSIZE <= len(rest) <= MAX_PADDING_BYTES or rest.strip(b"\0"):
        raise UserError(f"{shard} is cut short or damaged at byte {end:,}. {cure}")

    samples, latest = [], dict[str, dict[str, tarfile.TarInfo]]()
    for member in members:
        path = PurePosixPath(member.name)
        if member.isdir() or any(is_stray(part) and part != ".." for part in path.parts):
            continue
        stem, _, ending = path.name.partition(".")
        key, ending = f"{path.parent}/{stem}", f".{ending.lower()}"
        if key not in latest or ending in latest[key]:
            latest[key] = {}
            samples.append(latest[key])
        latest[key][ending] = member
    return samples


def _image(
    shard: Path, file: BinaryIO, sample: dict[str, tarfile.TarInfo], suffixes: tuple[str, ...]
) -> Image | None:
    # Beside an image, a sample may hold a mask or a depth map under a longer ending or in a rarer format.
    for known in COMMON_SUFFIXES, suffixes:
        images = [member for ending, member in sample.items() if ending in known] or [
            member for ending, member in sample.items() if ending.endswith(known)
        ]
        if images:
            break
    label = sample.get(".cls") or sample.get(".json")
    if not images and ".cls" not in sample:
        return None
    name = next(iter(images or sample.values())).name
    if len(images) != 1 or label is None:
        raise UserError(
            f"{name} in {shard} belongs to a sample of {' '.join(sample)}. Each needs one image and a .cls "
            "or .json label, with the same name up to the first dot. For class folders, use data.kind=folder."
        )
    for member in (images[0], label):
        if not member.isreg() or member.issparse():
            raise UserError(
                f"{member.name} in {shard} is a link or a sparse file. "
                "Pack the shard with `tar --dereference --hard-dereference`."
            )
    return Image(name, images[0].offset_data, images[0].size, _label(shard, file, label))


def _label(shard: Path, file: BinaryIO, member: tarfile.TarInfo) -> int:
    if member.size > MAX_LABEL_BYTES:
        raise UserError(f"{member.name} in {shard} is larger than 1 MiB, the limit for a label.")
    file.seek(member.offset_data)
    content = file.read(member.size)
    text = content.decode(json.detect_encoding(content), errors="replace").strip()
    value: object = text
    try:
        if member.name.lower().endswith(".json") and isinstance(value := json.loads(text), dict):
            value = next((value[key] for key in LABEL_KEYS if key in value), None)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{member.name} in {shard} cannot be read: {error}. Write it again.") from None
    number = re.fullmatch(r"\s*(\d{1,12})(\.0)?\s*", str(value))
    if not number or int(number[1]) >= MAX_CLASSES:
        raise UserError(
            f"{member.name} in {shard} holds {text[:60]!r}. A label is a whole number from 0 to "
            f'{MAX_CLASSES - 1:,}: alone in a .cls file, or under "label" or "cls" in a .json file.'
        )
    return int(number[1])
