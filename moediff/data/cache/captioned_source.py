"""Training from a finished cache of captioned images."""

import os
import zlib
from pathlib import Path

from safetensors.torch import load as load_tensors

from moediff.data.cache.captioned import CONSTANTS_FILE, CaptionedManifest, CaptionedPlan, unpack_record
from moediff.data.cache.manifest import damaged
from moediff.data.cache.source import open_shards, read_checked, read_manifest
from moediff.data.source import spell_shape
from moediff.data.text.buckets import Buckets
from moediff.data.text.config import TextDataConfig, TextEncoderConfig
from moediff.data.text.source import CaptionedSample, Reader, View
from moediff.data.workers import warn_once
from moediff.errors import UserError, explain_os_errors


class CaptionedCache:
    """Checks the files' sizes at the start, and each record against its checksum as it is read."""

    def __init__(self, folder: Path, config: TextDataConfig, reader: Reader, buckets: Buckets) -> None:
        manifest = read_manifest(folder, CaptionedManifest, "captioned_folder, metadata or pixart")
        self.folder, self.plan, self.config, self.buckets = folder, manifest.plan, config, buckets
        if mismatch := _mismatch(self.plan, config, reader, buckets):
            raise self._refusal(mismatch)
        self.fingerprint, self.offsets = self.plan.fingerprint, [shard.offset for shard in manifest.shards]
        self.paths, index = open_shards(folder, manifest)
        self.ends, self.checksums, self.bucket_of = index["ends"], index["crc32"], index["buckets"]
        self.constants = load_tensors(read_checked(folder / CONSTANTS_FILE, manifest.constants_crc32))

    def __len__(self) -> int:
        return self.plan.samples

    def text_encoder(self, config: TextEncoderConfig) -> TextEncoderConfig:
        """`config` with what the cache knows of its encoder."""
        made = self.plan.encoder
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
                f"Nothing can tell whether {config.path} is the same one."
            )
        known = {"path": config.path or made.path, "fingerprint": config.fingerprint or made.fingerprint}
        return config.model_copy(update={"max_length": made.length, **known})

    def doubts(self, config: TextEncoderConfig) -> bool:
        """Whether only the weights at `config.path` can tell if they are those that made the cache."""
        made = self.plan.encoder
        return bool(made.fingerprint) and not config.fingerprint and config.path not in (None, made.path)

    def read(self, index: int, view: View) -> CaptionedSample:
        sides, original_size, _, captions = unpack_record(self._record(index))
        values, *deviation = sides[int(view.mirrored)]
        picked = [captions[number] for number in view.pick(len(captions), self.config.real_prompt_ratio)]
        return CaptionedSample(values, deviation[0] if deviation else None, picked, original_size)

    def caption(self, index: int) -> str:
        return unpack_record(self._record(index))[2]

    def _record(self, index: int) -> bytes:
        shard, row = divmod(index, self.plan.shard_size)
        path, start = self.paths[shard], int(self.ends[index - 1]) if row else 0
        with explain_os_errors(f"read {path}"), path.open("rb", buffering=0) as file:
            record = os.pread(file.fileno(), int(self.ends[index]) - start, self.offsets[shard] + start)
        if zlib.crc32(record) != self.checksums[index]:
            raise damaged(path, f"does not match its checksum at sample {index:,}")
        return record

    def _refusal(self, mismatch: str) -> UserError:
        return UserError(f"The cache {self.folder} {mismatch}, or make a new cache with `moediff cache`.")


def _mismatch(plan: CaptionedPlan, config: TextDataConfig, reader: Reader, buckets: Buckets) -> str | None:
    """How the cache differs from what this run would make, with the cure."""
    if plan.vae is None and reader.vae is not None:
        return "was made with no VAE. Remove the vae section"
    if plan.vae is not None and (
        mismatch := plan.vae.mismatch(reader.vae)
        if reader.vae
        else f"holds latents. Set {plan.vae.overrides}"
    ):
        return mismatch
    if (has_buckets := len(plan.bucket_sizes) > 1) != config.buckets:
        return f"was made with data.buckets={str(has_buckets).lower()}. Set that"
    if (plan.shape, tuple(plan.bucket_sizes)) != (reader.shape, buckets.sizes):
        return (
            f"was made for another model, with samples of {spell_shape(plan.shape)}. This one takes "
            f"{spell_shape(reader.shape)} in patches of {reader.patch_size}. Use its own cache"
        )
    if plan.encoder.width != reader.caption_width:
        return f"has captions of width {plan.encoder.width}, not {reader.caption_width}. Use another one"
    if config.flip and not plan.has_mirrored:
        return "was made without mirrored images. Set data.flip=false"
    if config.prompt not in (None, plan.prompt):
        return "was made with other captions than data.prompt. Remove that key"
    return None
