"""An unconditional UNet as a folder: one of diffusers' own pipelines, if that computes the same."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from diffusers import DDIMPipeline, DDIMScheduler, DDPMPipeline, DDPMScheduler

from moediff.convert.diffusers_folder import INDEX_FILE
from moediff.convert.export_notes import write_notes
from moediff.diffusion.config import DdpmConfig
from moediff.errors import UserError
from moediff.families.base.stored import StoredModel
from moediff.files import write_json
from moediff.models.unet import stock_misfits, to_stock

logger = logging.getLogger(__name__)


def write_unet_pipeline(stored: StoredModel, folder: Path) -> None:
    if stored.usage.vae:
        raise UserError(f"{stored.origin} is a UNet for latents, which has no pipeline. Use --format model.")
    if misfits := _misfits(stored):
        # No pipeline of diffusers takes a folder that names an unknown class and no scheduler.
        index = {
            "_class_name": "MoEDiffUNetExport",
            "unet": [stored.network.family.module, stored.network.class_name],
        }
        write_json(folder / INDEX_FILE, index)
        stored.load().save_pretrained(folder / "unet")
        logger.info("This export opens in moediff, and not in diffusers alone: %s.", "; ".join(misfits))
    else:
        _stock_pipeline(stored).save_pretrained(folder)
    write_notes(stored, folder)


def _misfits(stored: StoredModel) -> list[str]:
    objective, settings, given = stored.usage.objective, stored.usage.sample, stored.network.architecture
    problems = {
        f"its objective is {objective.kind}": not isinstance(objective, DdpmConfig),
        "it is told t/T": isinstance(objective, DdpmConfig) and objective.time_input != "index",
        "it is a consistency model": settings.solver == "lcm",
        "DDIMPipeline cannot pass over its variance": (
            settings.solver == "ddim" and given["out_channels"] != given["in_channels"]
        ),
    }
    of_network = stock_misfits(stored.network) if stored.network.class_name == "PixelUNet" else []
    return [*of_network, *(problem for problem, applies in problems.items() if applies)]


def _stock_pipeline(stored: StoredModel) -> Any:
    objective, settings = stored.usage.objective, stored.usage.sample
    assert isinstance(objective, DdpmConfig)
    is_ours = stored.network.class_name == "PixelUNet"
    unet = (replace(stored, network=to_stock(stored.network)) if is_ours else stored).load()
    schedule = {
        **objective.scheduler_settings(),
        "clip_sample": settings.clip,
        "timestep_spacing": "linspace" if settings.spacing == "even" else settings.spacing,
    }
    arguments = f"num_inference_steps={settings.steps}"
    if settings.solver == "ddim":
        pipeline = DDIMPipeline(unet, DDIMScheduler(**schedule))
        arguments += f", eta={settings.eta}, use_clipped_model_output=True"
    else:
        variance = "fixed_large" if unet.config.out_channels == unet.config.in_channels else "learned_range"
        pipeline = DDPMPipeline(unet, DDPMScheduler(**schedule, variance_type=variance))
    logger.info("For the run's sampling settings, call the %s with %s.", type(pipeline).__name__, arguments)
    if settings.solver == "ddim" and settings.spacing != "leading":
        logger.warning(
            "Its steps will still differ: with %s spacing, diffusers rounds their length.", settings.spacing
        )
    return pipeline
