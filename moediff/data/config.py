"""The `data` and `vae` sections."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from moediff.config.section import Fraction, Section


class VaeConfig(Section):
    path: Annotated[str, Field(min_length=1)] = "stabilityai/sd-vae-ft-mse"
    subfolder: str | None = None
    scaling: PositiveFloat | None = None
    fingerprint: str | None = None


class DataConfig(Section):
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
    path: str | None = None
    flip: bool = False
    workers: NonNegativeInt = 0
    max_unreadable: Fraction = 0.01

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
