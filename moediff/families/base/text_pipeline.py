"""A text-to-image model as diffusers' own pipeline, which loads without moediff."""

import logging
from pathlib import Path
from typing import Any

import diffusers
import torch

from moediff.convert.export_notes import write_notes
from moediff.data.text.config import TextEncoderConfig
from moediff.data.text.encoder import TextEncoder
from moediff.data.vae import Vae, load_vae
from moediff.diffusion.config import DdpmConfig, SampleConfig
from moediff.diffusion.consistency import TIMESTEP_SCALING
from moediff.errors import UserError
from moediff.families.base.stored import StoredModel
from moediff.families.base.text_conditioning import text_conditioning
from moediff.families.pixart.config import has_micro_conditions

logger = logging.getLogger(__name__)

ALPHA_CAPTION_LENGTH = 120
MICRO_CONDITION_SIZE = 128  # PixArtAlphaPipeline supplies them at no other, and Sigma's never does.


def write_text_pipeline(stored: StoredModel, folder: Path) -> None:
    usage = stored.usage
    vae = load_vae(usage.vae)[0] if usage.vae else None
    if misfits := _misfits(stored, vae):
        raise UserError(
            f"diffusers' pipelines cannot hold this model: {'; '.join(misfits)}.\n"
            "Export the network alone, with --format model."
        )
    assert vae is not None
    assert isinstance(usage.objective, DdpmConfig)
    conditioning = text_conditioning(
        stored.network, usage.text_encoder or TextEncoderConfig(), stored.constants
    )
    encoder = conditioning.encoder(torch.device("cpu"))
    scheduler = _scheduler(usage.objective, usage.sample, is_stable_diffusion=encoder.kind != "t5")
    pipeline = _pipeline(stored, encoder, vae=vae.module_for_export(), scheduler=scheduler)
    pipeline.save_pretrained(folder)
    write_notes(stored, folder)

    # No file can hold these, and the pipelines' own defaults would guide a student a second time.
    call = {"num_inference_steps": usage.sample.steps, "guidance_scale": usage.sample.guidance}
    if encoder.kind == "t5":
        call |= {"max_sequence_length": encoder.length, "use_resolution_binning": False}
    if usage.sample.eta:
        call["eta"] = usage.sample.eta
    arguments = ", ".join(f"{name}={value}" for name, value in call.items())
    logger.info("Call this %s with %s.", type(pipeline).__name__, arguments)


def _misfits(stored: StoredModel, vae: Vae | None) -> list[str]:
    objective, architecture = stored.usage.objective, stored.network.architecture
    is_pixart = stored.network.class_name == "PixArtTransformer2DModel"
    problems = {
        "it has no VAE": vae is None,
        "its VAE shifts the latents": vae is not None and vae.shift != 0,
        "only SDXL's pipeline applies a VAE's latents_mean and latents_std": vae is not None
        and vae.has_statistics
        and not architecture.get("addition_embed_type"),
        "its objective is not ddpm": not isinstance(objective, DdpmConfig),
        "its timesteps are fractions": isinstance(objective, DdpmConfig) and objective.time_input != "index",
        f"it has micro-conditions at another input size than {MICRO_CONDITION_SIZE}": is_pixart
        and has_micro_conditions(architecture)
        and architecture["sample_size"] != MICRO_CONDITION_SIZE,
    }
    return [problem for problem, applies in problems.items() if applies]


def _scheduler(objective: DdpmConfig, sample: SampleConfig, is_stable_diffusion: bool) -> Any:
    """Every beta is spelled out: LCMScheduler's own are Stable Diffusion's, and give no error."""
    settings = {
        **objective.scheduler_settings(),
        "clip_sample": False,
        "steps_offset": int(is_stable_diffusion),  # Its pipeline insists.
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


def _pipeline(stored: StoredModel, encoder: TextEncoder, **parts: Any) -> Any:
    for suffix, tokenizer, module in zip(("", "_2"), encoder.tokenizers, encoder.modules, strict=False):
        parts |= {f"tokenizer{suffix}": tokenizer, f"text_encoder{suffix}": module}
    if encoder.kind == "t5":
        is_alpha = has_micro_conditions(stored.network.architecture) or encoder.length <= ALPHA_CAPTION_LENGTH
        pipeline_class = diffusers.PixArtAlphaPipeline if is_alpha else diffusers.PixArtSigmaPipeline
        return pipeline_class(transformer=stored.load(), **parts)
    if encoder.kind == "clip":
        no_checker = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
        return diffusers.StableDiffusionPipeline(unet=stored.load(), **parts, **no_checker)
    zeros = encoder.pipeline_settings.get("force_zeros_for_empty_prompt", True)
    return diffusers.StableDiffusionXLPipeline(
        unet=stored.load(), force_zeros_for_empty_prompt=zeros, **parts
    )
