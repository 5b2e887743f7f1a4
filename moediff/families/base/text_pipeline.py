"""A text-to-image model as diffusers' own pipeline, which loads without moediff."""

import logging
from pathlib import Path
from typing import Any

import diffusers
import torch

from moediff.data.encoders.text import TextEncoder
from moediff.data.encoders.vae import load_vae
from moediff.diffusion.config import DdpmConfig, SampleConfig
from moediff.diffusion.consistency import TIMESTEP_SCALING
from moediff.errors import UserError
from moediff.families.base.stored import StoredModel
from moediff.families.base.text_conditioning import TextConditioning

logger = logging.getLogger(__name__)


def text_pipeline_parts(
    stored: StoredModel, misfits: list[str], applies_latent_statistics: bool = False, steps_offset: int = 0
) -> tuple[TextEncoder, dict[str, Any]]:
    """The text encoder, and the pipeline's arguments other than the network.

    `misfits` are the family's own reasons why diffusers' pipeline would compute something else.
    """
    usage, objective = stored.usage, stored.usage.objective
    vae = load_vae(usage.vae)[0] if usage.vae else None
    problems = {
        "it has no VAE": vae is None,
        "its VAE shifts the latents": vae is not None and vae.shift != 0,
        "only SDXL's pipeline applies a VAE's latents_mean and latents_std": vae is not None
        and vae.has_statistics
        and not applies_latent_statistics,
        "they apply latents_mean and latents_std to 4 channels only": vae is not None
        and vae.has_statistics
        and vae.channels != 4,
        "its VAE is no AutoencoderKL": vae is not None and not vae.is_like_kl,
        "its objective is not ddpm": not isinstance(objective, DdpmConfig),
        "its timesteps are fractions": isinstance(objective, DdpmConfig) and objective.time_input != "index",
    }
    if misfits := [*(problem for problem, applies in problems.items() if applies), *misfits]:
        raise UserError(
            f"diffusers' pipelines cannot hold this model: {'; '.join(misfits)}.\n"
            "Export the network alone, with --format model."
        )
    assert vae is not None
    assert isinstance(objective, DdpmConfig)
    conditioning = stored.network.conditioning(usage.text_encoder, stored.constants)
    assert isinstance(conditioning, TextConditioning)
    encoder = conditioning.encoder(torch.device("cpu"))
    parts = {"vae": vae.module_for_export(), "scheduler": _scheduler(objective, usage.sample, steps_offset)}
    for suffix, tokenizer, module in zip(("", "_2"), encoder.tokenizers, encoder.modules, strict=False):
        parts |= {f"tokenizer{suffix}": tokenizer, f"text_encoder{suffix}": module}
    return encoder, parts


def save_text_pipeline(pipeline: Any, stored: StoredModel, folder: Path) -> None:
    pipeline.save_pretrained(folder)
    # The pipelines' defaults would guide a distilled student twice.
    call = stored.network.pipeline_call(stored.usage)
    arguments = ", ".join(f"{name}={value}" for name, value in call.items())
    logger.info("Call this %s with %s.", type(pipeline).__name__, arguments)


def _scheduler(objective: DdpmConfig, sample: SampleConfig, steps_offset: int) -> Any:
    """The betas are always given, because LCMScheduler would silently default to Stable Diffusion's."""
    settings = {
        **objective.scheduler_settings(),
        "clip_sample": False,
        "steps_offset": steps_offset,
    }
    if sample.solver == "lcm":
        return diffusers.LCMScheduler(
            **settings, original_inference_steps=sample.grid_steps, timestep_scaling=TIMESTEP_SCALING
        )
    # The pipelines drop the learned variance, and DDIMScheduler's even spacing misses its own timesteps.
    spacing = "trailing" if sample.spacing == "even" else sample.spacing
    if (sample.solver, sample.spacing) != ("ddim", spacing):
        logger.info("The pipeline samples by DDIM with %s timesteps, unlike the run.", spacing)
    return diffusers.DDIMScheduler(**settings, timestep_spacing=spacing)
