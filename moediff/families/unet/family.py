"""Unconditional UNets: diffusers' `UNet2DModel`, and our `PixelUNet` with DDAE's changes to it."""

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from moediff.checkpoint.reader import RangeReader
from moediff.config.section import Section
from moediff.families.base.built_in import BuiltInFamily
from moediff.families.base.family import Exporter
from moediff.families.base.stored import Usage
from moediff.families.unet.config import PUBLISHED_SECTIONS, UNetConfig
from moediff.families.unet.diffusers_pipeline import write_unet_pipeline
from moediff.models.dropout import SEED_LIMIT
from moediff.seeding import random_stream


class UNetFamily(BuiltInFamily):
    title = "pixel-space UNet"
    classes = {"UNet2DModel": "diffusers", "PixelUNet": "moediff.models.unet"}  # noqa: RUF012
    condition = "none"
    default_objective = "ddpm"
    changeable_keys = ("dropout",)
    output_weight = "conv_out.weight"
    has_decoder_blocks = True
    component = "unet"
    drawn_inputs = ("dropout_seeds",)

    @classmethod
    def schema(cls) -> type[Section]:
        return UNetConfig

    @classmethod
    def from_settings(cls, settings: UNetConfig) -> Self:
        return cls("PixelUNet", settings.architecture()).with_defaults()

    @classmethod
    def default_sections(cls, objective: str) -> Mapping[str, Mapping[str, Any]]:
        return PUBLISHED_SECTIONS.get(objective, {})

    def model_keys(self) -> dict[str, Any]:
        return UNetConfig.describing(self.as_pixel_unet().architecture)

    def with_settings(self, settings: UNetConfig) -> Self:
        return self.as_pixel_unet().with_arguments(dropout=settings.dropout)

    def as_pixel_unet(self) -> Self:
        """This network as a `PixelUNet`, which computes the same, but whose dropout is the same on any
        layout.
        """
        if self.class_name == "PixelUNet":
            return self
        shared = dict(self.architecture)
        widths = shared.pop("block_out_channels")
        own = {"widths": widths, "stem_width": widths[0], "output_norm_groups": shared["norm_num_groups"]}
        return type(self)("PixelUNet", {**shared, **own, "label_size": 0})

    def initial_weights(self, seed: int) -> RangeReader:
        """PyTorch's default distributions."""
        model = self.build()

        def read(name: str, start: int, stop: int) -> Tensor:
            path, _, kind = name.rpartition(".")
            layer: Any = model.get_submodule(path)
            if isinstance(layer, nn.GroupNorm):
                return torch.full((stop - start,), float(kind == "weight"))
            bound = 1 / math.sqrt(layer.weight.shape[1:].numel())
            uniform = random_stream(seed, "weights", name).random(stop, dtype=np.float32)[start:]
            return torch.from_numpy(uniform).sub_(0.5).mul_(2 * bound)

        return read

    def draw(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        return {"dropout_seeds": np.array(random.integers(SEED_LIMIT), dtype=np.int32)}

    def exporters(self) -> Mapping[str, Exporter]:
        return {"pipeline": write_unet_pipeline}

    def pipeline_call(self, usage: Usage) -> dict[str, object]:
        for_ddim = {"eta": usage.sample.eta, "use_clipped_model_output": True}
        return super().pipeline_call(usage) | (for_ddim if usage.sample.solver == "ddim" else {})
