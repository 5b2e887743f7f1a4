"""From labelled images to shards."""

import math
from collections.abc import Generator
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from moediff.data.cache.manifest import Manifest, Plan, VaeRecord, moments_bytes
from moediff.data.cache.shards import finish_cache, inspect_shard, write_shard
from moediff.data.config import DataConfig, VaeConfig
from moediff.data.opening import open_source
from moediff.data.source import Shape, Source, spell_shape
from moediff.data.stream import Batch
from moediff.data.unreadable import FileSource
from moediff.data.vae import PIXELS_AT_ONCE, Vae, load_vae
from moediff.data.workers import in_workers
from moediff.errors import UserError
from moediff.tools.cache.folder import probed_samples, shard_size

MAX_SHARD_BYTES = 2**26  # 1,024 latents of 4×32×32.


def make_plan(source: Source, vae: Vae, config: VaeConfig, shape: Shape, reading: int = 2) -> Plan:
    probed = probed_samples(len(source))
    return Plan(
        vae=VaeRecord.of(vae, config),
        image_shape=vae.image_shape(shape),
        latent_shape=shape,
        samples=len(source),
        shard_size=shard_size(len(source), moments_bytes(shape), MAX_SHARD_BYTES),
        num_classes=source.num_classes,
        class_names=source.class_names,
        data_fingerprint=source.fingerprint,
        reading=reading,
        probes=[round(float(source.read(index, mirrored=False).values.mean()), 6) for index in probed],
    )


class LabelledCacheMaker:
    manifest_class = Manifest
    trains_as = "cache"

    def __init__(self, data: DataConfig, vae: VaeConfig, shape: Shape, device: torch.device) -> None:
        self.vae, vae = load_vae(vae)
        self.source, self.workers, self.device = open_source(data, shape, 0, self.vae), data.workers, device
        self.substitutes = self.source.substitutes if isinstance(self.source, FileSource) else None
        self.plan = make_plan(self.source, self.vae, vae, shape, data.reading)

    def describe(self) -> str:
        plan = self.plan
        return f"{plan.samples:,} latents of {spell_shape(plan.latent_shape)} in {plan.num_classes} classes"

    def mismatch(self, earlier: Plan) -> str | None:
        return earlier.mismatch(self.vae, self.plan.latent_shape)

    def inspect_shard(self, out: Path, shard: int) -> list[int] | None:
        return inspect_shard(out, self.plan, shard)

    def is_unreadable(self, index: int) -> bool:
        self.source.read(index, mirrored=False)
        return self.substitutes is not None and self.substitutes.was_replaced(index)

    def write_shards(self, out: Path, shards: list[int]) -> Generator[list[int], None, None]:
        plan, size = self.plan, max(1, PIXELS_AT_ONCE // math.prod(self.plan.image_shape[1:]))

        def parts(shard: int) -> list[range]:
            samples = plan.samples_of(shard)
            return [samples[start : start + size] for start in range(0, len(samples), size)]

        tasks = (part for shard in shards for part in parts(shard))
        read, pin_memory = partial(_read, self.source), self.device.type == "cuda"
        with closing(in_workers(read, tasks, workers=self.workers, pin_memory=pin_memory)) as batches:
            for shard in shards:
                encoded = [_encode(next(batches), self.vae, self.device) for _ in parts(shard)]
                moments, labels, replaced = (
                    torch.cat(column).numpy() for column in zip(*encoded, strict=True)
                )
                write_shard(out, plan, shard, moments, labels, replaced)
                yield (plan.samples_of(shard).start + np.flatnonzero(replaced)).tolist()

    def finish(self, out: Path, replaced: list[int]) -> None:
        finish_cache(out, self.plan, replaced)


def _read(source: Source, indices: range) -> Batch:
    samples = [source.read(index, mirrored=False) for index in indices]
    batch = {
        "labels": torch.tensor([sample.label for sample in samples]),
        "replaced": torch.tensor(
            [isinstance(source, FileSource) and source.substitutes.was_replaced(i) for i in indices]
        ),
    }
    if samples[0].deviation is None:
        return batch | {"images": torch.from_numpy(np.stack([sample.values for sample in samples]))}
    pairs = zip(samples, (source.read(index, mirrored=True) for index in indices), strict=True)
    moments = np.array([[(side.values, side.deviation) for side in pair] for pair in pairs])
    return batch | {"moments": torch.from_numpy(moments)}


def _encode(batch: Batch, vae: Vae, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    moments = batch.get("moments")
    if moments is None:
        images = batch["images"].to(device, non_blocking=True)
        # A VAE is not symmetric: the mirrored image's latent is not the latent mirrored.
        sides = [torch.stack(vae.moments(side), dim=1) for side in (images, images.flip(-1))]
        moments = torch.stack(sides, dim=1).float().cpu()
    if not moments.isfinite().all():
        raise UserError("The VAE makes latents that are not finite. Check the weights at vae.path.")
    return moments, batch["labels"], batch["replaced"]
