"""A cache's plan: what it holds, and what it is made from. It is fixed before the first shard is written."""

import hashlib
import json
import math
from typing import Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from moediff.config.loading import as_override
from moediff.data.cache.statistics import LatentStatistics
from moediff.data.config import VaeConfig
from moediff.data.encoders.vae import Vae
from moediff.data.shapes import Shape, Size, spell_shape
from moediff.data.source import ModelInput


class VaeRecord(BaseModel):
    path: str
    subfolder: str | None
    fingerprint: str
    scaling: float
    shift: float
    latents_mean: tuple[float, ...] = ()
    latents_std: tuple[float, ...] = ()

    @classmethod
    def of(cls, vae: Vae, config: VaeConfig) -> "VaeRecord":
        place = config.model_dump(include={"path", "subfolder"})
        scaling = {key: getattr(vae, key) for key in ("scaling", "shift", "latents_mean", "latents_std")}
        return cls(**place, **scaling, fingerprint=vae.fingerprint())

    def mismatch(self, vae: Vae | None, measured: LatentStatistics | None = None) -> str | None:
        overrides = f"{as_override('vae.path', self.path)} {as_override('vae.subfolder', self.subfolder)}"
        if vae is None:
            return f"holds latents, but the config has no vae section. Set {overrides}"
        if self.fingerprint != vae.fingerprint():
            return (
                f"was made with the VAE {self.path} (fingerprint {self.fingerprint}), and the one at "
                f"vae.path has other weights ({vae.fingerprint()}). Set {overrides}"
            )
        if self.shift != vae.shift:
            return f"was made for a shift_factor of {self.shift}, not {vae.shift}. Set {overrides}"
        # The moments are unscaled, so measured statistics suit the cache whatever it was made for.
        used = LatentStatistics(latents_mean=vae.latents_mean, latents_std=vae.latents_std)
        if vae.is_measured or used == measured:
            return None
        # So does the default scaling, which an earlier moediff chose differently for some VAEs.
        if vae.scaling not in (self.scaling, vae.scaling_for_new_model()):
            return (
                f"was made for a scaling of {self.scaling}, not {vae.scaling}. Set vae.scaling={self.scaling}"
            )
        for key in "latents_mean", "latents_std":
            if (made := getattr(self, key)) != getattr(vae, key):
                return f"was made for another {key}. Set {as_override(f'vae.{key}', made)}"
        return None


class EncoderRecord(BaseModel):
    path: str | None
    fingerprint: str | None  # None if the data came with stored features.
    length: PositiveInt
    width: PositiveInt
    dtype: Literal["float16", "float32"]


class Plan(BaseModel):
    samples: PositiveInt
    shard_size: PositiveInt  # In samples.
    sample_bytes: PositiveInt  # An estimate of the mean, for checking the free disk space.
    data_fingerprint: str
    reading: int = 1  # The data.reading that the cache was made with. The first release did not write it.
    probes: list[float]  # The means of a few samples. They tell apart data sets with the same file names.

    vae: VaeRecord | None  # Without a VAE the cache holds pixels.
    downscale: PositiveInt  # The VAE's, or 1.
    shape: Shape  # The network's default sample shape.
    bucket_sizes: list[Size]  # In pixels.
    has_mirrored: bool
    image_channels: NonNegativeInt = 0  # 0 unless the images are stored beside their latents.

    num_classes: int = 0  # 0 if the samples have no labels.
    class_names: list[str] | None = None
    repeats: list[tuple[PositiveInt, PositiveInt]] = []  # As `Source.repeats`.
    encoder: EncoderRecord | None = None  # None if the samples have no captions.
    prompt: str | None = None

    @property
    def fingerprint(self) -> str:
        """It leaves out the latents themselves, which are rounded differently on other hardware.

        Stored runs resume only on data with the fingerprint that they recorded, so it must never change.
        """
        parts: list[object] = [self.data_fingerprint, self.vae and self.vae.fingerprint]
        if self.encoder:
            parts += [self.encoder.fingerprint, self.encoder.length, self.shape, self.has_mirrored]
        else:
            parts += [self.shape]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    @property
    def shards(self) -> int:
        return -(-self.samples // self.shard_size)

    def samples_of(self, shard: int) -> range:
        return range(self.samples)[shard * self.shard_size : (shard + 1) * self.shard_size]

    def moments_shape(self, bucket: int) -> tuple[int, ...]:
        """Of one sample: [plain and mirrored, mean and std, C, H, W]. Pixels have no std."""
        height, width = (side // self.downscale for side in self.bucket_sizes[bucket])
        return 1 + self.has_mirrored, 2 if self.vae else 1, self.shape[0], height, width

    def image_shape(self, bucket: int) -> Shape:
        return self.image_channels, *self.bucket_sizes[bucket]

    def values_bytes(self, bucket: int) -> int:
        """The size of one sample's moments and image."""
        return 4 * math.prod(self.moments_shape(bucket)) + math.prod(self.image_shape(bucket))

    def mismatch(
        self, model: ModelInput, wants_buckets: bool, measured: LatentStatistics | None = None
    ) -> str | None:
        """How the cached values differ from those that this network needs, and what to do about it."""
        if self.vae is None and model.vae is not None:
            return "was made with no VAE. Remove the vae section"
        if self.vae is not None and (mismatch := self.vae.mismatch(model.vae, measured)):
            return mismatch
        if self.shape != model.shape:
            return (
                f"holds {'latents' if self.vae else 'samples'} of {spell_shape(self.shape)} from images of "
                f"{self.shape[1] * self.downscale} pixels, but the model takes {spell_shape(model.shape)}. "
                f"Set model.input_size={self.shape[1]} model.in_channels={self.shape[0]}, or for a stored "
                f"model data.image_size={self.shape[1] * self.downscale}"
            )
        sizes, has_buckets = list(model.buckets(wants_buckets).sizes), len(self.bucket_sizes) > 1
        if self.bucket_sizes == sizes:
            return None
        if has_buckets != wants_buckets:
            return f"was made with data.buckets={str(has_buckets).lower()}. Set that"
        return "has buckets of sizes that this model does not take. Use the model's own cache"
