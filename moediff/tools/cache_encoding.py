"""From a source's samples to shards."""

import math
from collections.abc import Generator
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from moediff.data.cache.manifest import Plan
from moediff.data.cache.shards import write_shard
from moediff.data.source import Source
from moediff.data.stream import Batch
from moediff.data.unreadable import FileSource
from moediff.data.vae import PIXELS_AT_ONCE, Vae
from moediff.data.workers import in_workers
from moediff.errors import UserError


def write_shards(
    out: Path, plan: Plan, shards: list[int], source: Source, vae: Vae, device: torch.device, workers: int
) -> Generator[list[int], None, None]:
    """Write each shard, and yield its replaced samples. Workers read on into the next one meanwhile."""
    size = max(1, PIXELS_AT_ONCE // math.prod(plan.image_shape[1:]))

    def parts(shard: int) -> list[range]:
        samples = plan.samples_of(shard)
        return [samples[start : start + size] for start in range(0, len(samples), size)]

    tasks = (part for shard in shards for part in parts(shard))
    pin_memory = device.type == "cuda"
    with closing(
        in_workers(partial(_read, source), tasks, workers=workers, pin_memory=pin_memory)
    ) as batches:
        for shard in shards:
            encoded = [_encode(next(batches), vae, device) for _ in parts(shard)]
            moments, labels, replaced = (torch.cat(column).numpy() for column in zip(*encoded, strict=True))
            write_shard(out, plan, shard, moments, labels, replaced)
            yield (plan.samples_of(shard).start + np.flatnonzero(replaced)).tolist()


def _read(source: Source, indices: range) -> Batch:
    samples = [source.read(index, mirrored=False) for index in indices]
    batch = {
        "labels": torch.tensor([sample.label for sample in samples]),
        "replaced": torch.tensor(
            [isinstance(source, FileSource) and source.substitutes.was_replaced(i) for i in indices]
        ),
    }
    if samples[0].deviation is None:
        return batch | {"pictures": torch.from_numpy(np.stack([sample.values for sample in samples]))}
    pairs = zip(samples, (source.read(index, mirrored=True) for index in indices), strict=True)
    moments = np.array([[(side.values, side.deviation) for side in pair] for pair in pairs])
    return batch | {"moments": torch.from_numpy(moments)}


def _encode(batch: Batch, vae: Vae, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    moments = batch.get("moments")
    if moments is None:
        pictures = batch["pictures"].to(device, non_blocking=True)
        # A VAE is not symmetric: the mirrored picture's latent is not the latent mirrored.
        sides = [torch.stack(vae.moments(side), dim=1) for side in (pictures, pictures.flip(-1))]
        moments = torch.stack(sides, dim=1).float().cpu()
    if not moments.isfinite().all():
        raise UserError("The VAE makes latents that are not finite. Check the weights at vae.path.")
    return moments, batch["labels"], batch["replaced"]
