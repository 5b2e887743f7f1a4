"""Encoding condition images and passing them to the adapted model, in training and in sampling."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from moediff.adapters.conditional.config import CONTROLNET, AdapterConfig, ControlNetConfig, Controls
from moediff.adapters.conditional.encoders import Encoder
from moediff.adapters.conditional.mappers import stem_stride
from moediff.adapters.conditional.model import AdaptedModel
from moediff.data.encoders.vae import Vae
from moediff.data.shapes import Shape
from moediff.errors import UserError
from moediff.families.base.conditioning import Forward
from moediff.families.base.family import Family
from moediff.files import located
from moediff.inference.conditional.pretrained import checked_sum, emptied, load_controlnet, load_encoder


class AdapterSetup:
    """The adapters of one base, with their encoders loaded. A ControlNet counts as one more condition."""

    def __init__(self, controls: Controls, network: Family, vae: Vae | None) -> None:
        if network.condition == "none":
            raise UserError(
                f"Conditional adapters need a base that takes labels or captions, not a {network.class_name}."
            )
        self.network, self.downscale = network, vae.downscale if vae else 1
        self.image_shape: Shape = vae.image_shape(network.shape_in_use) if vae else network.shape_in_use
        self.encoders: dict[str, Encoder] = {}
        # The frozen encoders and the ControlNet, which are not in the adapted model.
        self.helpers: dict[str, nn.Module] = {}
        adapters = dict(controls.adapters)
        for name, adapter in controls.enabled.items():
            zoom = 1 if adapter.mapper == "vector" else _pyramid(network, self.downscale, adapter.mapper)[1]
            self.encoders[name], encoder = load_encoder(f"adapters.{name}.encoder", adapter.encoder, zoom)
            adapters[name] = adapter.model_copy(update={"encoder": encoder})
        controlnet = controls.controlnet and self._add_controlnet(controls.controlnet)
        self.controls = Controls(adapters=adapters, controlnet=controlnet)  # With fingerprints.
        self.adapters = self.controls.enabled
        self.helpers |= {
            f"encoder_{name}": encoder
            for name, encoder in self.encoders.items()
            if encoder.network is not None and not self.holds_encoder(name)
        }

    def holds_encoder(self, name: str) -> bool:
        return name in self.adapters and self.adapters[name].holds_encoder

    def build_model(self) -> AdaptedModel:
        """The adapted model, with its parameters on the meta device."""
        widths = {name: self.encoders[name].width for name in self.adapters}
        tuned = {name: emptied(self.encoders[name]) for name in self.adapters if self.holds_encoder(name)}
        return adapted_model(self.network, self.adapters, self.downscale, widths, tuned)

    def _add_controlnet(self, config: ControlNetConfig) -> ControlNetConfig:
        source = located(config.path)
        module: Any = load_controlnet(source, self.network)
        checksum = checked_sum("controlnet.checksum", config.checksum, module.state_dict(), source)
        zoom = 2 ** (len(module.config.conditioning_embedding_out_channels) - 1) / self.downscale
        self.helpers[CONTROLNET] = module
        self.encoders[CONTROLNET], encoder = load_encoder("controlnet.encoder", config.encoder, zoom)
        return config.model_copy(update={"path": source, "checksum": checksum, "encoder": encoder})


def adapted_model(
    network: Family,
    adapters: Mapping[str, AdapterConfig],
    downscale: int,
    widths: Mapping[str, int],
    encoders: Mapping[str, nn.Module],
) -> AdaptedModel:
    """`widths` are those of each adapter's encoder, and `encoders` are the ones that are tuned."""
    model = AdaptedModel(network.build())
    for name, adapter in adapters.items():
        level = 0 if adapter.mapper == "vector" else _pyramid(network, downscale, adapter.mapper)[0]
        model.add_adapter(name, adapter, width=widths[name], first_level=level, encoder=encoders.get(name))
    return model


def _pyramid(network: Family, downscale: int, mapper: str) -> tuple[int, float]:
    """The pyramid level that matches the base's finest grid, and the zoom of the maps that makes it match."""
    stride = downscale * network.patch_size
    level = max(0, int(math.log2(stride / stem_stride(mapper))))
    return level, stem_stride(mapper) * 2**level / stride


@dataclass(frozen=True)
class ConditionedModel:
    """An `AdapterSetup` with weights: sharded ones in training, whole ones in sampling."""

    setup: AdapterSetup
    model: Forward  # An `AdaptedModel`.
    helpers: Mapping[str, Forward]

    @torch.no_grad()
    def encode(self, name: str, images: Tensor) -> Tensor:
        if self.setup.holds_encoder(name):
            return images
        return self.helpers.get(f"encoder_{name}", self.setup.encoders[name])(images)

    def given(self, features: Mapping[str, Tensor]) -> Forward:
        """A function with the base model's signature that is conditioned on `features`."""

        def forward(*arguments: Any, **options: Any) -> Any:
            if CONTROLNET in features:
                assert self.setup.controls.controlnet
                down, middle = self.helpers[CONTROLNET](
                    *arguments,
                    **{key: value for key, value in options.items() if key != "return_dict"},
                    controlnet_cond=features[CONTROLNET],
                    conditioning_scale=self.setup.controls.controlnet.scale,
                    return_dict=False,
                )
                options |= {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
            adapters = {name: values for name, values in features.items() if name != CONTROLNET}
            return self.model(*arguments, features=adapters, **options)

        return forward
