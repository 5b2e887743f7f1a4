"""From a stored model to the things that make images with it."""

from collections.abc import Mapping

import torch
from torch import Tensor

from moediff.data.text.config import TextEncoderConfig
from moediff.data.vae import load_vae
from moediff.families.base.conditioning import Conditioning, Forward, LabelConditioning, NoConditioning
from moediff.families.base.family import Network
from moediff.families.base.stored import StoredModel
from moediff.inference.generation import ImageMaker


def conditioning_of(
    network: Network,
    text_encoder: TextEncoderConfig | None,
    constants: Mapping[str, Tensor],
    downscale: int = 8,
) -> Conditioning:
    """`downscale` is the VAE's."""
    if dit := network.dit:
        return LabelConditioning(dit)
    if network.family.condition == "none":
        return NoConditioning()
    from moediff.families.base.text_conditioning import text_conditioning  # transformers is slow to import.

    return text_conditioning(network, text_encoder or TextEncoderConfig(), constants, downscale)


def image_maker_of(stored: StoredModel, model: Forward, device: torch.device) -> ImageMaker:
    """With the stored `sample` section."""
    usage = stored.usage
    vae = load_vae(usage.vae)[0] if usage.vae else None
    return ImageMaker(
        model,
        conditioning_of(stored.network, usage.text_encoder, stored.constants, vae.downscale if vae else 1),
        stored.network.sample_shape,
        vae,
        usage.objective,
        usage.sample,
        device,
    )
