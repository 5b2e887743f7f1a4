"""A data set of one file for each sample, in a folder or in a zip archive."""

import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np

from moediff.data.files.index import Index, fingerprint_of, json_at, name_at
from moediff.data.files.listing import MixedDepths
from moediff.data.files.skipped import SkippedFiles
from moediff.data.files.unreadable import MAX_FILE_BYTES, check_file_size, decoding, read_at, read_file
from moediff.data.workers import warn_once
from moediff.errors import UserError

# The fixed part of a zip member's header. It ends with the lengths of the two fields that precede the data.
LOCAL_HEADER = struct.Struct("<26xHH")


class FileList:
    def __init__(self, root: Path, index: Index) -> None:
        """`index` has the files' names below `root`, and may have `labels`, `classes` and `members`."""
        self.root, self.index, self.fingerprint = root, index, fingerprint_of(index)
        self.labels: np.ndarray | None = index.get("labels")
        self.classes: list[str] | int | None = json_at(index, "classes")
        self.is_zip = "members" in index
        SkippedFiles(index).report(root)
        MixedDepths.report(index)
        if absent := json_at(index, "absent"):
            warn_once(
                f"{absent[0]:,} file(s) that dataset.json lists are not in {root}, such as {absent[1]}."
            )

    def __len__(self) -> int:
        return len(self.index["name_starts"]) - 1

    def file(self, number: int) -> Path:
        return self.root if self.is_zip else self.root / name_at(self.index, number)

    def read(self, number: int) -> tuple[bytes, str]:
        """A file's content, and its name for messages."""
        if not self.is_zip:
            return read_file(path := self.file(number)), str(path)
        name = f"{name_at(self.index, number)} in {self.root}"
        offset, size, method, checksum = self.index["members"][number].tolist()
        check_file_size(name, size)
        lengths = LOCAL_HEADER.unpack(read_at(self.root, offset, LOCAL_HEADER.size))
        content = read_at(self.root, offset + LOCAL_HEADER.size + sum(lengths), size)
        with decoding(name):
            if method == zipfile.ZIP_DEFLATED:
                content = zlib.decompressobj(-zlib.MAX_WBITS).decompress(content, MAX_FILE_BYTES)
            if zlib.crc32(content) != checksum:
                raise ValueError("it does not match its checksum")
        return content, name


def pack_members(archive: Path, members: list[zipfile.ZipInfo]) -> Index:
    """With their offsets, no worker needs `zipfile`, which holds an object for each member."""
    for member in members:
        is_encrypted = member.flag_bits & 1
        if is_encrypted or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UserError(
                f"{member.filename} in {archive} is encrypted, or compressed by a rare method. "
                "Unpack the archive, and set data.path to the folder."
            )
    rows = [(each.header_offset, each.compress_size, each.compress_type, each.CRC) for each in members]
    return {"members": np.array(rows, dtype=np.int64)}
