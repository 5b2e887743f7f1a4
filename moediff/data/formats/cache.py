"""`data.kind=cache` and `captioned_cache`: a folder that `moediff cache` has written."""

import math
import os
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors.numpy import load
from safetensors.torch import load as load_tensors
from torch import Tensor

from moediff.data.cache import version_1
from moediff.data.cache.manifest import damaged, read_manifest
from moediff.data.cache.records import Captions
from moediff.data.cache.shards import CONSTANTS_FILE, INDEX_FILE, moments_checksum, shard_path
from moediff.data.cache.statistics import LatentStatistics
from moediff.data.config import DataConfig, TextEncoderConfig
from moediff.data.source import ModelInput, Sample, Source, View, existing_path, one_bucket
from moediff.data.workers import warn_once
from moediff.errors import UserError, explain_os_errors


class CacheSource(Source):
    """It checks the files' sizes at the start, and each sample against its checksum when it is read."""

    def __init__(self, config: DataConfig, model: ModelInput) -> None:
        super().__init__(config, model)
        self.folder = folder = existing_path(config)
        manifest = read_manifest(folder)
        self.plan = plan = manifest.plan
        if mismatch := self._mismatch(manifest.statistics):
            raise self._refusal(mismatch)
        self.fingerprint = plan.fingerprint + ("" if config.repeats or not plan.repeats else " once each")
        self.num_classes, self.class_names = plan.num_classes, plan.class_names
        self.repeats = plan.repeats if config.repeats else ()

        self.shards, self.paths = manifest.shards, [shard_path(folder, n) for n in range(plan.shards)]
        for path, shard in zip(self.paths, self.shards, strict=True):
            if (size := _file_size(path)) != shard.size:
                raise damaged(path, f"has {size:,} bytes, not {shard.size:,}")
        self.index = load(_read_checked(folder / INDEX_FILE, manifest.index_crc32))
        self.constants: Mapping[str, Tensor] = {}  # The features of the null caption and of sample.prompts.
        if manifest.constants_crc32 is not None:
            self.constants = load_tensors(_read_checked(folder / CONSTANTS_FILE, manifest.constants_crc32))

        self.bucket_of = self.index.get("buckets", one_bucket(plan.samples))
        self._shapes = [plan.moments_shape(bucket) for bucket in range(len(plan.bucket_sizes))]
        self._areas = [math.prod(size) for size in plan.bucket_sizes]
        self._starts = None  # With buckets: the pixels of all samples before each one.
        if self.buckets.are_several:
            self._starts = np.concatenate([[0], np.array(self._areas)[self.bucket_of].cumsum()])
        self.stores_images = plan.image_channels > 0
        self._has_whole_records = version_1.RECORD_ENDS in self.index

    def read(self, index: int, view: View) -> Sample:
        label = int(self.index["labels"][index]) if self.num_classes else None
        captions: Captions | None
        if self._has_whole_records:
            sides, captions = self._read_version_1(index)
            moments = sides[int(view.mirrored)]
        else:
            moments = self._read_moments(index, int(view.mirrored), label)
            captions = self._read_captions(index) if self.model.condition == "text" else None
        std = moments[1] if len(moments) > 1 else None
        if captions is None:
            return Sample(moments[0], std, label)
        numbers = view.pick_captions(len(captions.features), self.config.real_prompt_ratio)
        return Sample(moments[0], std, label, [captions.features[n] for n in numbers], captions.original_size)

    def read_image(self, index: int, view: View) -> np.ndarray:
        shard = index // self.plan.shard_size
        image = np.empty(self.plan.image_shape(self.bucket_of[index]), dtype=np.uint8)
        offset = self.shards[shard].images_offset + self._bytes_before(index, image.nbytes)
        is_whole = self._read_into(image, shard, offset)
        if not is_whole or zlib.crc32(image.data) != self.index["image_crc32"][index]:
            raise self._damaged_sample(index)
        return image[..., ::-1] if view.mirrored else image

    def caption(self, index: int) -> str:
        if self._has_whole_records:
            return self._read_version_1(index)[1].text
        return self._read_captions(index).text if self.plan.encoder else ""

    def text_encoder(self, config: TextEncoderConfig) -> TextEncoderConfig:
        """`config`, completed with what the cache records of its encoder. Another encoder is refused."""
        made = self.plan.encoder
        assert made, "a cache without captions is refused for a model that reads text"
        if config.max_length not in (None, made.length):
            raise self._refusal(
                f"has captions of {made.length} tokens. Set text_encoder.max_length={made.length}"
            )
        if made.fingerprint and config.fingerprint not in (None, made.fingerprint):
            raise self._refusal(
                f"was made with the text encoder {made.path} (fingerprint {made.fingerprint}), but the "
                f"model's is {config.fingerprint}. Use the model's own cache"
            )
        if not made.fingerprint and made.path and config.path not in (None, made.path):
            warn_once(
                f"The cache {self.folder} was made from stored features, for the text encoder {made.path}. "
                f"There is no way to check that {config.path} is the same encoder."
            )
        known = {"path": config.path or made.path, "fingerprint": config.fingerprint or made.fingerprint}
        return config.model_copy(update={"max_length": made.length, **known})

    def _read_moments(self, index: int, side: int, label: int | None) -> np.ndarray:
        shard, shape = index // self.plan.shard_size, self._shapes[self.bucket_of[index]]
        moments = np.empty(shape[1:], dtype="<f4")
        start = self._bytes_before(index, shape[0] * moments.nbytes)
        is_whole = self._read_into(moments, shard, self.shards[shard].offset + start + side * moments.nbytes)
        if not is_whole or moments_checksum(moments, label) != self.index["crc32"][index, side]:
            raise self._damaged_sample(index)
        return moments

    def _bytes_before(self, index: int, own_bytes: int) -> int:
        """Where a sample begins in a tensor of its shard that has the same bytes for every pixel."""
        row = index % self.plan.shard_size
        if self._starts is None:
            return row * own_bytes
        pixels = int(self._starts[index] - self._starts[index - row])
        return pixels * own_bytes // self._areas[self.bucket_of[index]]

    def _read_captions(self, index: int) -> Captions:
        offset = self.shards[index // self.plan.shard_size].captions_offset
        return Captions.of(load(self._read_record(index, offset, "caption_ends", "caption_crc32")))

    def _read_version_1(self, index: int) -> tuple[np.ndarray, Captions]:
        offset = self.shards[index // self.plan.shard_size].offset
        return version_1.unpack_record(self._read_record(index, offset, version_1.RECORD_ENDS, "crc32"))

    def _read_record(self, index: int, offset: int, ends: str, checksums: str) -> bytes:
        """`ends` and `checksums` name tensors of the index. The shard's records begin at `offset`."""
        shard, row = divmod(index, self.plan.shard_size)
        start = int(self.index[ends][index - 1]) if row else 0
        record = np.empty(int(self.index[ends][index]) - start, dtype=np.uint8)
        is_whole = self._read_into(record, shard, offset + start)
        if not is_whole or zlib.crc32(record.data) != self.index[checksums][index]:
            raise self._damaged_sample(index)
        return record.tobytes()

    def _damaged_sample(self, index: int) -> UserError:
        path = self.paths[index // self.plan.shard_size]
        return damaged(path, f"does not match its checksum at sample {index:,}")

    def _read_into(self, array: np.ndarray, shard: int, offset: int) -> bool:
        """Returns whether the file was long enough."""
        # With a memory map, a shard that fails or shrinks would end the job with SIGBUS and name no file.
        with explain_os_errors(f"read {self.paths[shard]}"):
            descriptor = os.open(self.paths[shard], os.O_RDONLY)
            try:
                return os.preadv(descriptor, [array.data], offset) == array.nbytes
            finally:
                os.close(descriptor)

    def _mismatch(self, measured: LatentStatistics | None) -> str | None:
        """How the cache differs from what this run needs, and what to do about it."""
        plan, config, model = self.plan, self.config, self.model
        if model.condition == "label" and not plan.num_classes:
            return "has no labels, and the model is conditioned on labels. Use a cache that has them"
        if model.condition == "text":
            if plan.encoder is None:
                return "has no captions, and the model is conditioned on captions. Use a cache that has them"
            if plan.encoder.width != model.caption_width:
                return (
                    f"has captions of width {plan.encoder.width}, not {model.caption_width}. "
                    "Use the model's own cache"
                )
        if config.flip and not plan.has_mirrored:
            return "was made without mirrored images. Set data.flip=false"
        if config.prompt not in (None, plan.prompt):
            return "was made with other captions than data.prompt. Remove that key"
        return plan.mismatch(model, config.buckets, measured)

    def _refusal(self, mismatch: str) -> UserError:
        return UserError(f"The cache {self.folder} {mismatch}, or make a new cache with `moediff cache`.")


def _read_checked(path: Path, checksum: int) -> bytes:
    _file_size(path)
    with explain_os_errors(f"read {path}"):
        content = path.read_bytes()
    if zlib.crc32(content) != checksum:
        raise damaged(path, "does not match its checksum")
    return content


def _file_size(path: Path) -> int:
    with explain_os_errors(f"read {path}"):
        try:
            return path.stat().st_size
        except FileNotFoundError:
            raise damaged(path, "is missing") from None
