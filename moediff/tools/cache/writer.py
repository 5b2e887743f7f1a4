"""Encoding a data set into shards: each image by the VAE, and each caption by the text encoder."""

import math
from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor

from moediff.data.cache.plan import EncoderRecord, Plan, VaeRecord
from moediff.data.cache.records import Captions, EncodedSample
from moediff.data.cache.shards import finish_cache, write_shard
from moediff.data.cache.statistics import LatentStatistics, ShardSums
from moediff.data.encoders.vae import PIXELS_AT_ONCE
from moediff.data.images import samples_to_bytes
from moediff.data.source import Features, Sample, View, fit_length
from moediff.data.workers import in_workers
from moediff.errors import UserError
from moediff.recipes.training_data.data import TrainingData

MAX_SHARD_BYTES = 2**26  # 1,024 latents of 4×32×32.
MAX_CAPTIONED_SHARD_BYTES = 2**28  # One caption of PixArt-Σ can take 2.3 MiB.
MIN_SHARD_SAMPLES = 16
MIN_SHARDS = 64  # So that ranks can share even a small data set, and a crash loses little work.
PROBES = 16
EVERY_CAPTION = View(caption=None)


class _Details(NamedTuple):
    """All that was read of a sample, except its values."""

    number: int
    sample: Sample
    text: str
    was_replaced: bool


class _Group(NamedTuple):
    """Samples of one bucket. Their values are one tensor, which a worker passes on in shared memory."""

    values: Tensor  # Images [N, C, H, W], or stored moments [N, plain and mirrored, mean and std, C, H, W].
    details: list[_Details]


class CacheWriter:
    """`plan` is made from the data. If the folder has one from an earlier start, that replaces it."""

    def __init__(self, data: TrainingData, device: torch.device, with_images: bool = False) -> None:
        """`with_images` also stores the crop that each latent is made from."""
        if with_images and not data.has_images:
            raise UserError(
                f"--images stores each latent's image, but {data.config.path} gives only latents. "
                "Make the cache from the images, or leave out --images."
            )
        if with_images and data.vae is None:
            raise UserError("With no VAE, the cache holds the images anyway. Leave out --images.")
        self.data, self.source, self.device = data, data.source, device
        self.plan = self._new_plan(with_images)
        self.sums: list[ShardSums] = []  # Of the shards that this rank has written or found sound.

    def is_unreadable(self, index: int) -> bool:
        return self._read_one(index).was_replaced

    def write_shards(self, out: Path, shards: list[int]) -> Generator[list[int], None, None]:
        """Write each shard, and yield its replaced samples. Meanwhile workers read on into the next one."""
        size = max(1, PIXELS_AT_ONCE // math.prod(self.source.model.image_shape[1:]))

        def parts(shard: int) -> list[range]:
            indices = self.plan.samples_of(shard)
            return [indices[start : start + size] for start in range(0, len(indices), size)]

        tasks = (part for shard in shards for part in parts(shard))
        workers, pin_memory = self.data.config.workers, self.device.type == "cuda"
        with closing(in_workers(self._read, tasks, workers=workers, pin_memory=pin_memory)) as results:
            for shard in shards:
                encoded: dict[int, EncodedSample] = {}
                for groups in islice(results, len(parts(shard))):
                    for group in groups:
                        encoded |= self._encode(group)
                indices = self.plan.samples_of(shard)
                samples = [encoded[index] for index in indices]
                write_shard(out, self.plan, shard, samples)
                self.sums.append(ShardSums.of(shard, samples))
                yield [index for index in indices if encoded[index].was_replaced]

    def finish(self, out: Path, replaced: list[int], sums: Sequence[ShardSums] = ()) -> None:
        """`sums` are those of all ranks."""
        constants = {name: values.contiguous() for name, values in self.data.constants.items()}
        statistics = LatentStatistics.of(sums, self.plan.vae.shift) if self.plan.vae and sums else None
        finish_cache(out, self.plan, replaced, save(constants) if self.plan.encoder else None, statistics)

    # Planning

    def _new_plan(self, with_images: bool) -> Plan:
        data, source, count = self.data, self.source, len(self.source)
        probed = [self._read_one(index) for index in range(0, count, math.ceil(count / PROBES))]
        encoder = self._encoder_record()
        plan = Plan(
            samples=count,
            shard_size=1,  # The two sizes are worked out below, from the rest of the plan.
            sample_bytes=1,
            data_fingerprint=source.fingerprint,
            reading=data.config.reading,
            probes=[round(float(details.sample.values.mean()), 6) for details in probed],
            vae=VaeRecord.of(data.vae, data.resolved["vae"]) if data.vae else None,
            downscale=source.model.downscale,
            shape=source.model.shape,
            bucket_sizes=list(source.buckets.sizes),
            # Class-conditional recipes usually flip, so a cache without captions is ready for it.
            has_mirrored=data.config.flip or (source.can_mirror and not encoder),
            image_channels=source.model.image_shape[0] if with_images else 0,
            num_classes=source.num_classes,
            class_names=source.class_names,
            repeats=list(source.repeats),
            encoder=encoder,
            prompt=data.config.prompt,
        )
        sizes = np.array([plan.values_bytes(n) for n in range(len(plan.bucket_sizes))])[source.bucket_of]
        mean, largest, limit = sizes.mean(), sizes.max(), MAX_SHARD_BYTES
        if encoder:
            mean += np.mean([len(record) for record in self._packed_captions(probed, encoder.dtype)])
            largest, limit = largest + self._most_caption_bytes(encoder.dtype), MAX_CAPTIONED_SHARD_BYTES
        shard_size = max(min(limit // int(largest), math.ceil(count / MIN_SHARDS)), MIN_SHARD_SAMPLES)
        return plan.model_copy(update={"shard_size": shard_size, "sample_bytes": int(mean)})

    def _encoder_record(self) -> EncoderRecord | None:
        if (captions := self.data.captions) is None:
            return None
        return EncoderRecord(
            path=captions.config.path,
            fingerprint=captions.config.fingerprint,
            length=captions.length,
            width=captions.conditioning.width,
            # Features keep the precision that they were computed in.
            dtype="float32" if captions.are_text and self.device.type == "cpu" else "float16",
        )

    def _most_caption_bytes(self, dtype: str) -> int:
        """For a sample with as many captions as any has, each of full length."""
        null = {
            name.removeprefix("null_"): one for name, one in self.data.constants.items() if "null_" in name
        }
        full = {name: np.ones(one.shape, np.int64 if name == "mask" else dtype) for name, one in null.items()}
        return len(Captions([full] * self.source.max_captions, "", (0, 0)).packed())

    # Reading, which workers do

    def _read_one(self, index: int) -> _Details:
        sample, substitutes = self.source.read(index, EVERY_CAPTION), self.source.substitutes
        text = next(iter(sample.captions), "")
        return _Details(
            index,
            sample,
            text if isinstance(text, str) else self.source.caption(index),
            substitutes is not None and substitutes.was_replaced(index),
        )

    def _read(self, indices: range) -> list[_Group]:
        by_bucket: dict[int, list[_Details]] = {}
        for index in indices:
            by_bucket.setdefault(int(self.source.bucket_of[index]), []).append(self._read_one(index))
        return [
            _Group(
                torch.from_numpy(np.stack([self._values(details) for details in members])),
                [one._replace(sample=one.sample._replace(values=np.empty(0), std=None)) for one in members],
            )
            for members in by_bucket.values()
        ]

    def _values(self, details: _Details) -> np.ndarray:
        if details.sample.std is None:
            return details.sample.values
        sides = [details.sample]
        if self.plan.has_mirrored:
            sides.append(self.source.read(details.number, View(mirrored=True)))
        return np.array([(side.values, side.std) for side in sides])

    # Encoding

    def _encode(self, group: _Group) -> dict[int, EncodedSample]:
        captions = [b""] * len(group.details)
        if self.plan.encoder:
            captions = self._packed_captions(group.details, self.plan.encoder.dtype)
        images: Sequence[np.ndarray | None] = [None] * len(group.details)
        if self.plan.image_channels:  # Every source decodes to 8 bits, so this loses nothing.
            images = list(samples_to_bytes(group.values.numpy()).transpose(0, 3, 1, 2))
        rows = zip(group.details, self._moments(group.values), captions, images, strict=True)
        return {
            index: EncodedSample(
                moments, sample.label, packed, int(self.source.bucket_of[index]), was_replaced, image
            )
            for (index, sample, _, was_replaced), moments, packed, image in rows
        }

    def _moments(self, values: Tensor) -> np.ndarray:
        """[N, plain and mirrored, mean and std, C, H, W]"""
        if self.data.has_images:
            images, vae = values.to(self.device, non_blocking=True), self.data.vae
            # A VAE is not symmetric: the mirrored image's latent is not the mirrored latent.
            sides = [images, images.flip(-1)] if self.plan.has_mirrored else [images]
            encoded = [torch.stack(vae.moments(side) if vae else [side], dim=1) for side in sides]
            values = torch.stack(encoded, dim=1).float().cpu()
        if not values.isfinite().all():
            raise UserError("The VAE makes latents that are not finite. Check the weights at vae.path.")
        return values.numpy()

    def _packed_captions(self, samples: Sequence[_Details], dtype: str) -> list[bytes]:
        features = iter(
            self._features([one for details in samples for one in details.sample.captions], dtype)
        )
        records = []
        for _, sample, text, _ in samples:
            assert sample.original_size, "a sample with captions has its original size"
            own = list(islice(features, len(sample.captions)))
            records.append(Captions(own, text, sample.original_size).packed())
        return records

    def _features(self, captions: list[str | Features], dtype: str) -> list[Features]:
        """The captions are all text, or all stored features."""
        assert self.data.captions
        features = [caption for caption in captions if not isinstance(caption, str)]
        if not features:
            encoder = self.data.captions.encoder()
            encoded = encoder(np.array([encoder.tokenize(str(caption)) for caption in captions]))
            # numpy has no bf16. A large feature could also overflow in fp16.
            stored = {
                name: one.to(getattr(torch, dtype)) if one.is_floating_point() else one
                for name, one in encoded.items()
            }
            if not all(values.isfinite().all() for values in stored.values()):
                raise UserError("The text encoder makes features that are not finite. Check its weights.")
            arrays = {name: values.cpu().numpy() for name, values in stored.items()}
            features = [{name: arrays[name][number] for name in arrays} for number in range(len(captions))]
        fitted = (fit_length(each, self.data.captions.length) for each in features)
        return [
            {name: one if name == "mask" else one.astype(dtype) for name, one in each.items()}
            for each in fitted
        ]
