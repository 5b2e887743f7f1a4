"""`data.kind=captioned_folder`: images beside their caption files, as kohya and img2dataset have them."""

import hashlib
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from moediff.data.config import FOLDER_KEYS, DataConfig
from moediff.data.files.caption_files import CaptionedFile, list_captioned
from moediff.data.files.catalog import identity
from moediff.data.files.index import (
    Index,
    fingerprint_of,
    index_path,
    json_at,
    name_at,
    pack_fingerprint,
    pack_json,
    pack_names,
    spot_checked,
    stored_index,
    watching,
)
from moediff.data.files.listing import MixedDepths
from moediff.data.files.skipped import SkippedFiles
from moediff.data.files.threaded_reading import read_each
from moediff.data.listed_source import ListedSource
from moediff.data.shapes import Size
from moediff.data.source import ModelInput, existing_path
from moediff.data.workers import warn, warn_once
from moediff.files import user_path

# The keys of `data` that change what is listed.
LISTING_KEYS = {*FOLDER_KEYS, "reading", "prompt"}


class CaptionedFolderSource(ListedSource):
    """Captions are read with their images and not kept in the index, so that an edited one is never stale."""

    def __init__(self, config: DataConfig, model: ModelInput) -> None:
        self.root = root = existing_path(config)
        kind = f"captioned {root.absolute()} {config.model_dump(include=LISTING_KEYS)}"
        tops = [root / user_path(part) for part in config.parts] or [root]
        self.index = index = stored_index(kind, tops, lambda: _index(root, tops, config))
        self._stored_at, self._has_met_an_edit = index_path(kind, tops), False
        SkippedFiles(index).report(root)
        MixedDepths.report(index)
        for warning in json_at(index, "warnings"):
            warn_once(warning)
        super().__init__(config, model, len(index["caption_crc32"]), fingerprint_of(index), max_captions=1)
        self.repeats = [(count, times) for count, times in json_at(index, "repeats")]

    def image_file(self, index: int) -> Path:
        return self.root / self._file(index).path

    def measure(self, index: int) -> Size | None:
        return self._file(index).stored_size(self.root) or super().measure(index)

    def captions_of(self, index: int) -> Sequence[str]:
        caption = self._file(index).caption(self.root, self.config) or ""
        if _checksum(caption) != self.index["caption_crc32"][index] and not self._has_met_an_edit:
            self._has_met_an_edit = True
            with suppress(OSError):
                self._stored_at.unlink()
            warn(
                f"The caption of {self.image_file(index)} has been edited since the folder was listed. Its "
                "new text is used, and the next start lists the folder again. A run resumes only on "
                "unedited data."
            )
        return [caption]

    def _file(self, index: int) -> CaptionedFile:
        return CaptionedFile(*name_at(self.index, index).split("\0"))


def _index(root: Path, tops: list[Path], config: DataConfig) -> Index:
    files, repeats, folders, skipped, mixed = list_captioned(root, tops, config)
    captions = read_each("captions", lambda file: file.caption(root, config), files)
    digest, warnings = hashlib.sha256(), []
    for file, caption in zip(files, captions, strict=True):
        digest.update(identity(file.path, [caption or ""]))
    if repeats:
        digest.update(repr(repeats).encode())
    if bare := [file.path for file, caption in zip(files, captions, strict=True) if caption is None]:
        warnings.append(
            f"{len(bare):,} image(s) have no .txt file and so an empty caption, such as {root / bare[0]}."
        )
    edited = [text for file in spot_checked(files) for text in file.text_files(root)]
    return {
        **pack_names([["\0".join(file) for file in files]]),
        "caption_crc32": np.array([_checksum(caption or "") for caption in captions], dtype=np.uint32),
        "repeats": pack_json(repeats),
        "warnings": pack_json(warnings),
        **pack_fingerprint(digest),
        **skipped.packed(),
        **mixed.packed(),
        **watching([*folders, *edited]),
    }


def _checksum(caption: str) -> int:
    return zlib.crc32(caption.encode())
