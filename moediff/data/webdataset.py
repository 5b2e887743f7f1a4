"""WebDataset shards: tar files of images and labels. An index lets them be read in any order."""

import hashlib
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from moediff.data.image_formats import image_formats
from moediff.data.images import decode_image
from moediff.data.index import Index, name_at, pack_names, stored_index
from moediff.data.passed_over import PassedOver, files_below
from moediff.data.source import Shape
from moediff.data.tars import find_shards, list_images
from moediff.data.unreadable import FileSource, check_file_size, decoding
from moediff.errors import UserError, explain_os_errors

logger = logging.getLogger(__name__)


class WebDatasetSource(FileSource):
    def __init__(self, path: Path, shape: Shape, max_unreadable: float, reading: int = 2) -> None:
        self.path, self.shape, self.reading = path, shape, reading
        with explain_os_errors(f"read {path}"):
            self.shards = find_shards(path)
            self.index = stored_index(
                f"webdataset {image_formats(reading).suffixes}", self.shards, self._list
            )
            passed_over = PassedOver(self.index)
            for file in sorted(set(files_below(path)) - set(self.shards)):
                passed_over.add("are no .tar files that lie directly in that folder", file)
        passed_over.report(path)
        self.shard_ends = self.index["counts"].cumsum()
        self.num_classes, self.class_names = int(self.index["labels"].max()) + 1, None
        self.fingerprint = self.index["fingerprint"].tobytes().hex()
        super().__init__(self.index["labels"], max_unreadable)

    def read_exactly(self, index: int, mirrored: bool) -> np.ndarray:
        shard = self.shards[np.searchsorted(self.shard_ends, index, side="right")]
        name = f"{name_at(self.index, index)} in {shard}"
        offset, size = self.index["places"][index].tolist()
        check_file_size(name, size)
        with explain_os_errors(f"read {shard}"), shard.open("rb") as file:
            file.seek(offset)
            content = file.read(size)
        if len(content) != size:
            raise UserError(f"{shard} has been cut short since this job began. Restore it.")
        with decoding(name):
            return decode_image(content, self.shape, mirrored, self.reading)

    def _list(self) -> Index:
        logger.info("Indexing %d shard(s) at %s.", len(self.shards), self.path)
        rows, passed_over = [], PassedOver()

        def names() -> Iterator[list[str]]:
            for shard in self.shards:
                with explain_os_errors(f"read {shard}"):
                    images = list_images(shard, passed_over, self.reading)
                rows.append(np.array([image[1:] for image in images], dtype=np.int64).reshape(-1, 3))
                yield [image.name for image in images]

        index = pack_names(names())
        if not index["counts"].any():
            raise UserError(f"The shards at {self.path} hold no images, such as 0001.jpg beside 0001.cls.")
        table = np.concatenate(rows)
        labels = table[:, 2].astype("<i4")
        digest = hashlib.sha256(index["names"].tobytes() + labels.tobytes()).digest()
        places, fingerprint = table[:, :2].copy(), np.frombuffer(digest, dtype=np.uint8)
        return {
            **index,
            **passed_over.packed(),
            "places": places,
            "labels": labels,
            "fingerprint": fingerprint,
        }
