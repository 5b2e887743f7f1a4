"""Captioned images or latents, for PixArt, Stable Diffusion and SDXL."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor

from moediff.data.cache.captioned_source import CaptionedCache
from moediff.data.config import VaeConfig
from moediff.data.grids import make_grid
from moediff.data.opening import vae_for
from moediff.data.source import spell_shape
from moediff.data.stream import Batch, Example
from moediff.data.text.config import TextDataConfig, TextEncoderConfig
from moediff.data.text.opening import open_text_source
from moediff.data.text.pixart_features import PixArtSource
from moediff.data.text.source import Features, Reader, View, fit_length
from moediff.data.vae import Vae, load_vae
from moediff.diffusion.objective import Condition
from moediff.distributed.device import default_device
from moediff.engine.outputs import Preview
from moediff.errors import UserError
from moediff.families.base.family import Family
from moediff.families.base.stored import StoredModel
from moediff.families.base.text_conditioning import TextConditioning, widened
from moediff.inference.generation import ImageMaker
from moediff.recipes.tasks.task import PREVIEW_IMAGES, Task
from moediff.recipes.tasks.text_constants import Saved, saved_by_run, take_null_file
from moediff.seeding import random_stream

PREVIEW_PIXELS = 2**20  # In one pass of the network. Larger models draw each prompt once.


class TextTask(Task):
    conditioning: TextConditioning

    def __init__(
        self,
        network: Family,
        data: TextDataConfig,
        vae: VaeConfig | None,
        text_encoder: TextEncoderConfig | None,
        constants: Mapping[str, Tensor],
        prompts: Sequence[str],
    ) -> None:
        """`constants` are those of a stored model. They save loading the encoder for what they hold."""
        self.network, self.data, self.prompts = network, data, prompts
        self._text_encoder, self._stored_constants = text_encoder or TextEncoderConfig(), constants
        self.device = default_device()
        vae = vae_for(data, vae)
        self.vae, vae = load_vae(vae) if vae else (None, None)
        self.resolved = {"vae": vae}
        self.conditioning = cast(TextConditioning, network.conditioning())  # Until `prepare`.
        self.source = open_text_source(data, _reader(network, data, self.vae, self.conditioning))
        self._keep_full_buckets()
        first = self.source.read(int(self.kept[0]), View())
        caption = first.captions[0]
        self.has_images, self.reads_text = first.deviation is None, isinstance(caption, str)
        self._stored_length = None if isinstance(caption, str) else len(caption["caption"])

    def prepare(self, run: Path, base: StoredModel | None) -> None:
        """Constants are the run's own, else its base's, else its cache's. The encoder makes the rest."""
        cache = self.source if isinstance(self.source, CaptionedCache) else None
        config = cache.text_encoder(self._text_encoder) if cache else self._text_encoder
        inherited = Saved(
            self._stored_constants, (base.usage.text_encoder if base else None) or Saved().config
        )
        own = saved_by_run(run, self.fingerprint).suiting(self.conditioning, config.max_length)
        length = len(own.constants["null_caption"]) if own.constants else config.max_length
        inherited = inherited.suiting(self.conditioning, length)
        constants = {**(cache.constants if cache else {}), **inherited.constants, **own.constants}
        if not (config.max_length or constants):
            config = config.model_copy(update={"max_length": self._stored_length})

        downscale = self.vae.downscale if self.vae else 1
        self.conditioning = cast(TextConditioning, self.network.conditioning(config, constants, downscale))
        take_null_file(self.conditioning, inherited, own)
        if cache and cache.doubts(self._text_encoder) and config.path != own.config.path:
            self._compare_encoder(cache)
        self.constants = self.conditioning.prepare(self.prompts, self.device)
        self.length = len(self.constants["null_caption"])
        filled: dict[str, object] = {"max_length": self.length}
        if self.reads_text:
            filled["fingerprint"] = self.conditioning.encoder(self.device).fingerprint
        else:
            self.conditioning.free_encoder()
        self.resolved["text_encoder"] = config.model_copy(update=filled)

    def _compare_encoder(self, cache: CaptionedCache) -> None:
        try:
            self.conditioning.encoder(self.device)  # It checks its weights against the cache's fingerprint.
        except UserError as error:
            raise UserError(
                f"{error}\nThe cache {cache.folder} was made with {cache.plan.encoder.path}. If that is the "
                "model's encoder, set text_encoder.path to it. If not, make a new cache with `moediff cache`."
            ) from error

    def _keep_full_buckets(self) -> None:
        counts = np.bincount(self.source.bucket_of)
        self.kept = np.flatnonzero(counts[self.source.bucket_of] >= self.data.min_bucket_size)
        if not len(self.kept):
            raise UserError(
                f"data.min_bucket_size is {self.data.min_bucket_size}, but the largest bucket has "
                f"{counts.max()} samples. Lower it."
            )
        self.buckets = self.source.bucket_of[self.kept] if len(self.source.buckets.sizes) > 1 else None
        # The setting, and not the number kept, which a mended image may change.
        identity = f"{self.source.fingerprint} {self.data.min_bucket_size}"
        self.fingerprint = hashlib.sha256(identity.encode()).hexdigest()

    def __len__(self) -> int:
        return len(self.kept)

    def describe(self) -> str:
        sizes = f"of {spell_shape(self.source.buckets.sizes[0])} pixels"
        if self.buckets is not None:
            counts = np.unique(self.buckets, return_counts=True)[1]
            sizes = f"in {len(counts)} bucket(s) of {counts.min():,} to {counts.max():,}"
        if left_out := len(self.source) - len(self):
            sizes += f" ({left_out:,} more in smaller buckets are left out)"
        folders = ""
        if isinstance(self.source, PixArtSource):
            used = [str(one) for one in (self.source.latent_folder, *self.source.caption_folders) if one]
            folders = f" (read from {', '.join(used)})" if used else ""
        return (
            f"{self.data.path or self.data.kind}, {len(self):,} "
            f"{'images' if self.has_images else 'latents'} {sizes}, "
            f"with {'captions' if self.reads_text else 'stored caption features'} of {self.length} tokens"
            f"{folders}"
        )

    def caption(self, index: int) -> str:
        """The text that `read` takes without `random`."""
        return self.source.caption(int(self.kept[index]))

    def read(self, index: int, random: np.random.Generator | None, drop_probability: float) -> Example:
        view, drop, index = View(), 1.0, int(self.kept[index])
        if random is not None:
            flip, drop, caption, top, left = random.random(5).tolist()
            view = View(
                self.data.flip and flip < 0.5, (top, left) if self.data.random_crop else None, caption
            )
        sample = self.source.read(index, view)
        example = {
            "data": sample.values,
            "original_size": np.array(sample.original_size, dtype=np.float32),
            "ratio": np.array([self.source.buckets.ratios[self.source.bucket_of[index]]], dtype=np.float32),
            "dropped": np.array(drop < drop_probability),
            **self._caption_arrays(sample.captions[0]),
        }
        return example if sample.deviation is None else example | {"deviation": sample.deviation}

    def _caption_arrays(self, caption: str | Features) -> Example:
        if isinstance(caption, str):
            return {"tokens": self.conditioning.encoder(self.device).tokenize(caption)}
        return fit_length(caption, self.length)

    def condition(self, batch: Batch) -> Condition:
        conditioning, dropped = self.conditioning, batch["dropped"]
        if self.reads_text:
            features = conditioning.encoder(self.device)(batch["tokens"].cpu().numpy())
        else:
            features = {name: batch[name] for name in conditioning.names}
        features = widened(features)
        null = conditioning.null(features)
        features = {
            name: torch.where(dropped.view(-1, *[1] * (values.dim() - 1)), null[name], values)
            for name, values in features.items()
        }
        size = [side * (1 if self.has_images else conditioning.downscale) for side in batch["data"].shape[2:]]
        return features | conditioning.sizes(batch["original_size"], batch["ratio"], size)

    def clean_samples(self, batch: Batch) -> Tensor:
        if self.vae and self.data.posterior == "mode":
            batch = batch | {"latent_noise": torch.zeros_like(batch["latent_noise"])}
        return super().clean_samples(batch)

    def pick_held_out(self, count: int) -> np.ndarray:
        """From the largest bucket, which keeps half of its samples at least."""
        if self.buckets is None:
            return super().pick_held_out(count)
        members = np.flatnonzero(self.buckets == np.bincount(self.buckets).argmax())
        # Each sample has a lot of its own, so that a mended image changes one of them at most.
        lots = random_stream(0, "held out").random(len(self.source))[self.kept[members]]
        return members[np.argsort(lots)[: min(count, len(members) // 2)]]

    def preview(self, maker: ImageMaker, seed: int) -> Preview | None:
        if not (prompts := self.prompts):
            return None
        _, height, width = self.vae.image_shape(maker.shape) if self.vae else maker.shape
        at_once = min(max(1, PREVIEW_PIXELS // (height * width)), PREVIEW_IMAGES)
        numbers = range(len(prompts) * max(1, at_once // len(prompts)))
        images = np.concatenate(
            [maker.numbered_images(seed, numbers[start : start + at_once]) for start in numbers[::at_once]]
        )
        captioned = [
            (prompt, make_grid(images[first :: len(prompts)], 1)) for first, prompt in enumerate(prompts)
        ]
        return Preview(make_grid(images, len(prompts)), captioned)


def _reader(network: Family, data: TextDataConfig, vae: Vae | None, conditioning: TextConditioning) -> Reader:
    if data.kind == "pixart" and data.stored_captions and conditioning.kind != "t5":
        raise UserError(f"A {network.class_name} cannot read T5's features. Set data.stored_captions=false.")
    return Reader(network.sample_shape, network.patch_size, conditioning.width, vae)
