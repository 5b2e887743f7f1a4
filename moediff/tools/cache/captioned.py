"""From captioned images to shards: each one's latent, and the features of each of its captions."""

import zlib
from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch
from safetensors.torch import save

from moediff.data.cache import captioned
from moediff.data.cache.captioned import CONSTANTS_FILE, CaptionedManifest, CaptionedPlan, EncoderRecord
from moediff.data.cache.manifest import MANIFEST_FILE, VaeRecord, write_record
from moediff.data.cache.shards import write_index
from moediff.data.source import Shape
from moediff.data.text.source import CaptionedSample, CatalogSource, Features, View, fit_length
from moediff.data.workers import in_workers
from moediff.errors import UserError
from moediff.files import replacing
from moediff.recipes.tasks.text import TextTask
from moediff.tools.cache.folder import probed_samples, shard_size

MAX_SHARD_BYTES = 2**28  # A caption of Sigma's alone can have 2.3 MiB.
SAMPLES_AT_ONCE = 16
EVERY_CAPTION = View(caption=None)


class _Read(NamedTuple):
    sample: CaptionedSample
    text: str
    was_replaced: bool


class CaptionedCacheMaker:
    manifest_class = CaptionedManifest
    trains_as = "captioned_cache"

    def __init__(self, task: TextTask, shape: Shape) -> None:
        self.task, self.source = task, cast(CatalogSource, task.source)
        self.substitutes, encoder = self.source.substitutes, task.resolved["text_encoder"]
        # Features keep the precision that they were computed in.
        self.dtype = "float32" if task.reads_text and task.device.type == "cpu" else "float16"
        probed = [self._read(index) for index in probed_samples(len(self.source))]
        records = self._records(probed)
        self.plan = CaptionedPlan(
            samples=len(self.source),
            shard_size=shard_size(len(self.source), self._longest_record(records), MAX_SHARD_BYTES),
            data_fingerprint=self.source.fingerprint,
            reading=task.data.reading,
            probes=[round(float(read.sample.values.mean()), 6) for read in probed],
            vae=VaeRecord.of(task.vae, task.resolved["vae"]) if task.vae else None,
            encoder=EncoderRecord(
                path=encoder.path,
                fingerprint=encoder.fingerprint,
                length=task.length,
                width=task.conditioning.width,
                dtype=self.dtype,
            ),
            shape=shape,
            bucket_sizes=list(self.source.buckets.sizes),
            has_mirrored=task.data.flip,
            prompt=task.data.prompt,
            record_bytes=sum(map(len, records)) // len(records),
        )

    def describe(self) -> str:
        return self.task.describe()

    def mismatch(self, earlier: CaptionedPlan) -> str | None:
        before, now = map(_settings, (earlier, self.plan))
        changed = [name for name in now if before[name] != now[name]]
        return f"was begun with another {changed[0]}. Undo the change" if changed else None

    def inspect_shard(self, out: Path, shard: int) -> list[int] | None:
        return captioned.inspect_shard(out, self.plan, shard, self.source.bucket_of)

    def is_unreadable(self, index: int) -> bool:
        return self._read(index).was_replaced

    def write_shards(self, out: Path, shards: list[int]) -> Generator[list[int], None, None]:
        plan, self.dtype = self.plan, self.plan.encoder.dtype
        indices = (index for shard in shards for index in plan.samples_of(shard))
        with closing(in_workers(self._read, indices, workers=self.task.data.workers)) as reads:
            for shard in shards:
                samples, records, replaced = plan.samples_of(shard), [], []
                mine = islice(reads, len(samples))
                while part := list(islice(mine, SAMPLES_AT_ONCE)):
                    records += self._records(part)
                    replaced += [read.was_replaced for read in part]
                captioned.write_shard(out, plan, shard, records, replaced, self.source.bucket_of)
                yield (samples.start + np.flatnonzero(replaced)).tolist()

    def finish(self, out: Path, replaced: list[int]) -> None:
        constants = save({name: values.contiguous() for name, values in self.task.constants.items()})
        (out / MANIFEST_FILE).unlink(missing_ok=True)  # Its checksum is that of the earlier prompts.
        with replacing(out / CONSTANTS_FILE) as draft:
            draft.write_bytes(constants)
        index = write_index(out, self.plan, "records", ("ends", "crc32", "buckets"))
        manifest = CaptionedManifest(
            plan=self.plan, replaced=sorted(replaced), constants_crc32=zlib.crc32(constants), **index
        )
        write_record(out / MANIFEST_FILE, manifest)

    def _longest_record(self, records: Sequence[bytes]) -> int:
        """The bytes of the largest of these, if it had as many captions as any sample, all of full length."""
        values, size, text, _ = max(map(captioned.unpack_record, records), key=lambda one: one[0].nbytes)
        null = {name: self.task.constants[f"null_{name}"].numpy() for name in self.task.conditioning.names}
        full = {
            name: np.ones(one.shape, one.dtype if name == "mask" else self.dtype)
            for name, one in null.items()
        }
        most = self.source.catalog.index["caption_counts"].max() if self.task.data.prompt is None else 1
        return len(captioned.pack_record(values, size, text, [full] * int(most)))

    def _read(self, index: int) -> _Read:
        sample = self.source.read(index, EVERY_CAPTION)
        text = first if isinstance(first := sample.captions[0], str) else self.source.caption(index)
        return _Read(sample, text, self.substitutes.was_replaced(index))

    def _records(self, reads: Sequence[_Read]) -> list[bytes]:
        samples = [read.sample for read in reads]
        values: dict[int, np.ndarray] = {}
        for shape in {sample.values.shape for sample in samples}:
            alike = [number for number, sample in enumerate(samples) if sample.values.shape == shape]
            values.update(zip(alike, self._values([samples[number] for number in alike]), strict=True))
        features = iter(self._features([caption for sample in samples for caption in sample.captions]))
        return [
            captioned.pack_record(
                values[number], sample.original_size, text, list(islice(features, len(sample.captions)))
            )
            for number, (sample, text, _) in enumerate(reads)
        ]

    def _values(self, samples: list[CaptionedSample]) -> np.ndarray:
        """[sample, plain or mirrored, mean or deviation, C, H, W]"""
        if not self.task.has_images:
            return np.array([[(sample.values, sample.deviation)] for sample in samples])
        images = torch.from_numpy(np.array([sample.values for sample in samples])).to(self.task.device)
        sides, vae = [images, images.flip(-1)][: 1 + self.task.data.flip], self.task.vae
        values = torch.stack(
            [torch.stack(vae.moments(side) if vae else [side], dim=1) for side in sides], dim=1
        )
        if not values.isfinite().all():
            raise UserError("The VAE makes latents that are not finite. Check the weights at vae.path.")
        return values.cpu().numpy()

    def _features(self, captions: list[str | Features]) -> list[Features]:
        if self.task.reads_text:
            encoder = self.task.conditioning.encoder(self.task.device)
            encoded = encoder(np.array([encoder.tokenize(cast(str, caption)) for caption in captions]))
            if not encoded["caption"].isfinite().all():
                raise UserError("The text encoder makes features that are not finite. Check its weights.")
            arrays = {name: values.cpu().numpy() for name, values in encoded.items()}
            captions = [{name: arrays[name][number] for name in arrays} for number in range(len(captions))]
        return [
            {name: one if name == "mask" else one.astype(self.dtype) for name, one in features.items()}
            for features in (fit_length(cast(Features, caption), self.task.length) for caption in captions)
        ]


def _settings(plan: CaptionedPlan) -> dict[str, object]:
    return {
        "VAE": plan.vae and plan.vae.model_dump(exclude={"path", "subfolder"}),
        "text encoder": plan.encoder.fingerprint,
        "text_encoder.max_length": plan.encoder.length,
        "sample size": plan.shape,
        "data.buckets": plan.bucket_sizes,
        "data.flip": plan.has_mirrored,
        "data.prompt": plan.prompt,
    }
