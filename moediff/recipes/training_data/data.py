"""`TrainingData`: a source together with the encoders and the conditioning of the network that it feeds."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moediff.config.layout import divisors
from moediff.data.cache.manifest import continuing_cache, with_measured_statistics
from moediff.data.config import DataConfig, VaeConfig
from moediff.data.detection import with_found_kind
from moediff.data.encoders.vae import Vae, load_vae
from moediff.data.shapes import Shape, Size, spell_shape
from moediff.data.source import ModelInput, View, existing_path, open_source
from moediff.data.stream import Batch, Example
from moediff.diffusion.objective import Condition
from moediff.errors import UserError, either
from moediff.families.base.conditioning import Conditioning
from moediff.families.base.family import Family
from moediff.recipes.training_data.captions import CaptionInputs, TextSettings, caption_width
from moediff.seeding import random_stream


class TrainingData:
    """An example's `data` is an image in [-1, 1], or a latent's mean if the example also has a `std`."""

    def __init__(
        self,
        network: Family,
        config: DataConfig,
        vae: VaeConfig | None,
        text: TextSettings | None = None,
        one_size: bool = False,
        chooses_vae: bool = False,
    ) -> None:
        """`text` matters only to a network that is conditioned on captions. `one_size` overrules buckets.

        `chooses_vae` is true if the `vae` is the user's choice, and not that of a stored model.
        """
        config, self.evidence = with_found_kind(config, network.condition)
        config.require_condition(network.condition)  # Before any encoder is loaded.
        self.vae: Vae | None = None
        self.config, reads_text = config, network.condition == "text"
        if vae and config.is_cache:
            folder = existing_path(config)
            vae = with_measured_statistics(folder, vae) if vae.statistics else vae
            _, vae = continuing_cache(folder, config, vae)
        # Synthetic latents stand for no images, so a timing run needs no download.
        self.vae, loaded = load_vae(vae, chooses_vae) if vae and config.kind != "synthetic" else (None, None)
        # The config's sections that opening the data has filled in, by name.
        self.resolved: dict[str, Any] = {"data": config} | ({"vae": loaded} if vae else {})

        model = ModelInput(
            network.shape_for(config.image_size, self.vae.downscale if self.vae else 1, "data.image_size"),
            self.vae,
            network.condition,
            patch_size=network.patch_size if network.takes_any_size and not one_size else None,
            caption_width=caption_width(network, config) if reads_text else 0,
            num_classes=network.num_classes or 1,
        )
        self.source = source = open_source(config, model)
        if source.pinned_path:
            self.resolved["data"] = config.model_copy(update={"path": source.pinned_path})
        self.class_names, self.kept = source.class_names, self._in_large_buckets()
        self.buckets = source.bucket_of[self.kept] if source.buckets.are_several else None
        self.repeats: np.ndarray | None = None  # How often an epoch shows each sample.
        if source.repeats:
            counts, times = np.array(source.repeats).T
            self.repeats = np.repeat(times, counts)[self.kept]
        self.fingerprint = source.fingerprint
        if reads_text or self.buckets is not None:
            # It takes the setting and not the number of samples kept, which fixing an image may change.
            identity = f"{source.fingerprint} {config.min_bucket_size}"
            self.fingerprint = hashlib.sha256(identity.encode()).hexdigest()

        # Reading a sample now also stops a host that may list the files but not read them.
        first = source.read(int(self.kept[0]), View())
        self.has_images = first.std is None
        self._reads_images = False  # Whether examples have the image of a stored latent.
        self.captions: CaptionInputs | None = None
        self.constants: Mapping[str, Tensor] = {}  # What every checkpoint stores beside the weights.
        if reads_text:
            self.captions = CaptionInputs(network, source, first, self.fingerprint, text or TextSettings())
            self.constants, self.resolved["text_encoder"] = self.captions.constants, self.captions.config
        self.use_network(network)

    def use_network(self, network: Family) -> None:
        """A new network takes its number of classes from the data, and is then passed to this again."""
        self.null_label = network.num_classes or None
        self.conditioning: Conditioning = (
            self.captions.conditioning if self.captions else network.conditioning()
        )

    def require_images(self, why: str) -> None:
        """Make `clean_images` work. Call it before any example is read. `why` begins the error message."""
        self._reads_images = self.source.stores_images
        if self.has_images or self._reads_images:
            return
        config = self.config
        cure = "Train on the images, or on a cache made from them with `moediff cache --images`."
        if config.stored_latents and not config.is_cache:
            cure = "Set data.stored_latents=false."
        raise UserError(f"{why.rstrip('.')}, but {config.path} gives only latents.\n{cure}")

    def __len__(self) -> int:
        return len(self.kept)

    def describe(self) -> str:
        """A line for the log."""
        config, source = self.config, self.source
        noun = "images" if self.has_images else "latents"
        if self.buckets is not None:
            counts = np.unique(self.buckets, return_counts=True)[1]
            samples = f"{noun} in {len(counts)} bucket(s) of {counts.min():,} to {counts.max():,}"
        elif self.captions:
            samples = f"{noun} of {spell_shape(source.buckets.sizes[0])} pixels"
        else:
            samples = f"samples of {spell_shape(source.model.shape)}"
        if left_out := len(source) - len(self):
            samples += f" ({left_out:,} more in smaller buckets are left out)"
        if source.num_classes:
            samples += f" in {source.num_classes} classes"
        if self.captions:
            samples += f", with {self.captions.describe()}"
        if self.repeats is not None:
            times = either(f"{one:,}" for one in np.unique(self.repeats))
            samples += f", each shown {times} times an epoch as its folder's name asks"
        is_synthetic = config.kind == "synthetic"
        origin = "synthetic (random numbers, good for timing only)" if is_synthetic else config.path
        if self.evidence:
            origin = f"{origin} (read as data.kind={config.kind}, since it has {self.evidence})"
        return f"{origin or config.kind}, {len(self):,} {samples}{source.describe_files()}"

    def tokens_by_bucket(self) -> dict[Size, int]:
        """A sample's tokens at each size in pixels that the data have. It is empty without buckets."""
        model, sizes = self.source.model, self.source.buckets.sizes
        if self.buckets is None or model.patch_size is None:
            return {}
        stride = model.patch_size * model.downscale
        return {sizes[n]: math.prod(sizes[n]) // stride**2 for n in np.unique(self.buckets)}

    def require_whole_slices(self, ranks: int) -> None:
        """Refuse buckets whose tokens the `ranks` of a sequence group cannot share equally."""
        tokens = self.tokens_by_bucket()
        if odd := next((size for size, count in tokens.items() if count % ranks), None):
            raise UserError(
                f"parallel.sequence_parallel is {ranks}, but it must divide the {tokens[odd]} tokens of the "
                f"bucket of {spell_shape(odd)} pixels.\nValues that suit all buckets: "
                f"{either(divisors(math.gcd(*tokens.values())))}. Or set data.buckets=false."
            )

    def caption(self, index: int) -> str:
        """The text that `read` takes without `random`."""
        return self.source.caption(int(self.kept[index]))

    def read(self, index: int, random: np.random.Generator | None, drop_probability: float) -> Example:
        """Without `random`, the sample is not mirrored, is cropped at the centre, and keeps its condition."""
        source, index = self.source, int(self.kept[index])
        view, drop = (View(), 1.0) if random is None else self._draw_view(random)
        sample, is_dropped = source.read(index, view), drop < drop_probability
        example = {"data": sample.values}
        if sample.std is not None:
            example["std"] = sample.std
        if self._reads_images:
            example["clean_image"] = source.read_image(index, view)
        if sample.label is not None:
            example["label"] = np.array(self.null_label if is_dropped and self.null_label else sample.label)
        if self.captions:
            example |= self.captions.arrays(
                sample, source.buckets.ratios[source.bucket_of[index]], is_dropped
            )
        return example

    def condition(self, batch: Batch) -> Condition:
        if self.captions:
            return self.captions.condition(batch)
        return {"label": batch["label"]} if self.null_label else {}

    def sample_shape(self, example: Example) -> Shape:
        """The shape of this example as the network sees it, after any VAE."""
        channels, height, width = example["data"].shape
        if self.vae is None or "std" in example:
            return channels, height, width
        return self.source.model.shape[0], height // self.vae.downscale, width // self.vae.downscale

    def clean_samples(self, batch: Batch) -> Tensor:
        """The batch's images, or with a VAE their latents, as the network sees them without noise."""
        if self.vae is None:
            return batch["data"]
        mean, std = (batch["data"], batch["std"]) if "std" in batch else self.vae.moments(batch["data"])
        noise = batch["latent_noise"]
        return self.vae.latents(
            mean, std, torch.zeros_like(noise) if self.config.posterior == "mode" else noise
        )

    def clean_images(self, batch: Batch) -> Tensor:
        """[B, C, H, W] in [-1, 1], each cropped and mirrored as its latent was. See `require_images`."""
        if self._reads_images:
            return batch["clean_image"].float() / 127.5 - 1
        assert self.has_images, "require_images comes first"
        return batch["data"]

    def pick_held_out(self, count: int) -> np.ndarray:
        """Up to `count` samples of one shape. The choice does not depend on the run's seed."""
        random = random_stream(0, "held out")
        if self.buckets is None:
            return random.choice(len(self), count, replace=False)
        # They come from the largest bucket, which keeps at least half of its samples for training.
        members = np.flatnonzero(self.buckets == np.bincount(self.buckets).argmax())
        # Each sample draws its own number, so that fixing an image changes at most one of those chosen.
        draws = random.random(len(self.source))[np.asarray(self.kept)[members]]
        return members[np.argsort(draws)[: min(count, len(members) // 2)]]

    def _draw_view(self, random: np.random.Generator) -> tuple[View, float]:
        """A view, and the number that decides whether the condition is dropped.

        The noise comes next from the same generator, so the count of draws must never change.
        """
        config = self.config
        if not (self.captions or config.random_crop):
            flip, drop = random.random(2).tolist()
            return View(config.flip and flip < 0.5), drop
        flip, drop, caption, top, left = random.random(5).tolist()
        return View(config.flip and flip < 0.5, (top, left) if config.random_crop else None, caption), drop

    def _in_large_buckets(self) -> np.ndarray | range:
        """The samples of the source that `data.min_bucket_size` keeps."""
        source, least = self.source, self.config.min_bucket_size
        counts = np.bincount(source.bucket_of) if source.buckets.are_several else np.array([len(source)])
        if counts.max() < least:
            raise UserError(
                f"data.min_bucket_size is {least}, but the largest bucket has {counts.max()} samples. "
                "Lower it."
            )
        return np.flatnonzero(counts[source.bucket_of] >= least) if len(counts) > 1 else range(len(source))
