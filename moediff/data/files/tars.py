"""Finding tar shards, and listing the files in one by sample."""

import re
import tarfile
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from moediff.config.loading import as_override
from moediff.errors import UserError
from moediff.files import is_stray

MAX_SHARDS = 100_000
MAX_PADDING_BYTES = 2**21
SHARD_NAME = re.compile(r"\.(tar(\.(gz|bz2|xz|zst))?|tgz)$", re.IGNORECASE)
SPLIT_NAME = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])")
UNPACKERS = {b"\x1f\x8b": "gunzip", b"BZh91AY": "bunzip2", b"\xfd7zXZ": "unxz", b"\x28\xb5\x2f\xfd": "unzstd"}

Members = dict[str, tarfile.TarInfo]  # The files of one sample, by suffix.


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


def _numbered(path: Path, span: re.Match[str]) -> list[Path]:
    numbers = range(int(span[1]), int(span[2]) + 1)
    if not 0 < numbers.stop - numbers.start <= MAX_SHARDS:
        raise UserError(f"The range {span[0]} in data.path should count from 1 to {MAX_SHARDS:,} shards.")
    shards = [path.with_name(path.name.replace(span[0], str(n).zfill(len(span[1])), 1)) for n in numbers]
    if missing := [shard for shard in shards if not shard.is_file()]:
        raise UserError(f"{len(missing):,} shard(s) of data.path are missing, such as {missing[0]}.")
    return shards


def list_samples(shard: Path, file: BinaryIO) -> list[Members]:
    """The files of one sample have the same name up to the first dot. The rest of a name is its suffix."""
    start, advice = file.read(8), "Copy or download it again."
    for magic, unpacker in UNPACKERS.items():
        if start.startswith(magic):
            raise UserError(
                f"{shard} is compressed, so its samples cannot be read in a shuffled order. "
                f"Unpack the shards to plain .tar files with {unpacker}."
            )
    file.seek(0)
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            members, end = archive.getmembers(), archive.offset
    except tarfile.TarError as error:
        raise UserError(f"{shard} is cut short, or is not a tar file ({error}). {advice}") from error
    file.seek(end)
    rest = file.read(MAX_PADDING_BYTES + 1)
    # tarfile mistakes a bad header, or the zeros that a broken download leaves, for the end of the archive.
    if not tarfile.BLOCKSIZE <= len(rest) <= MAX_PADDING_BYTES or rest.strip(b"\0"):
        raise UserError(f"{shard} is cut short or damaged at byte {end:,}. {advice}")

    samples, latest = [], dict[str, Members]()
    for member in members:
        path = PurePosixPath(member.name)
        if member.isdir() or any(is_stray(part) and part != ".." for part in path.parts):
            continue
        stem, _, suffix = path.name.partition(".")
        key, suffix = f"{path.parent}/{stem}", f".{suffix.lower()}"
        if key not in latest or suffix in latest[key]:
            latest[key] = {}
            samples.append(latest[key])
        latest[key][suffix] = member
    return samples


def check_regular(shard: Path, member: tarfile.TarInfo) -> None:
    """Only a regular file can be read at its offset."""
    if not member.isreg() or member.issparse():
        raise UserError(
            f"{member.name} in {shard} is a link or a sparse file. "
            "Pack the shard with `tar --dereference --hard-dereference`."
        )
