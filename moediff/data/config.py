"""The `data` and `vae` sections."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from moediff.config.schema import BaseDataConfig
from moediff.config.section import Fraction, Section


class VaeConfig(Section):
    path: Annotated[str, Field(min_length=1)] = "stabilityai/sd-vae-ft-mse"
    """A diffusers `AutoencoderKL` or `AutoencoderTiny`, as a folder or a Hugging Face name."""
    subfolder: str | None = None
    """Its folder inside that path."""
    scaling: PositiveFloat | None = None
    """The model sees scaling × (latent − the VAE's shift − mean) / std. Default: the VAE's own."""
    latents_mean: tuple[float, ...] | None = None
    """That mean, for each channel; `[]` for none.
    Default: the VAE's own; none with a first release's cache.
    """
    latents_std: tuple[PositiveFloat, ...] | None = None
    """That std, likewise. Default: the VAE's own; none with a first release's cache."""
    fingerprint: str | None = None
    """Checksum of the VAE's weights. A different VAE is refused. Default: filled in."""


class DataConfig(BaseDataConfig):
    kind: Literal[
        "cache",
        "cifar10",
        "cifar100",
        "digits",
        "folder",
        "idx",
        "npz",
        "synthetic",
        "tiny_imagenet",
        "webdataset",
    ]
    """The format. `pixel` takes neither `cache` nor `npz`, which hold latents."""
    path: str | None = None
    """Where the data lie. Default: required, but for `digits` and `synthetic`."""
    flip: bool = False
    """Mirror half of the samples."""
    max_unreadable: Fraction = 0.01
    """The share of unreadable files that may be replaced before the run stops."""

    @model_validator(mode="after")
    def _check_path(self) -> Self:
        # `synthetic` passes over a path, so that this one override turns any config into a timing run.
        if self.kind not in ("digits", "synthetic") and not self.path:
            raise ValueError(f"data.kind={self.kind} needs data.path")
        if self.kind == "digits" and self.path:
            raise ValueError(
                "data.kind=digits reads no data.path. Set data.kind to folder, webdataset, idx, cache or npz"
            )
        return self
