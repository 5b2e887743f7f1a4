"""An unconditional UNet as a folder: one of diffusers' own pipelines, if that computes the same."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers

from moediff.checkpoint.pretrained import INDEX_FILE
from moediff.diffusion.config import DdpmConfig
from moediff.errors import UserError
from moediff.families.base.family import Family
from moediff.families.base.stored import StoredModel
from moediff.files import write_json

logger = logging.getLogger(__name__)


def write_unet_pipeline(stored: StoredModel, folder: Path) -> None:
    if stored.usage.vae:
        raise UserError(f"{stored.origin} is a UNet for latents, which has no pipeline. Use --format model.")
    if misfits := _misfits(stored):
        unet, unet_name = stored.stand_in(), stored.network.class_name
        # No pipeline of diffusers takes a folder that names an unknown class and no scheduler.
        index = {
            "_class_name": "MoEDiffUNetExport",
            "unet": ["diffusers" if unet_name == "UNet2DModel" else type(unet).__module__, unet_name],
        }
        write_json(folder / INDEX_FILE, index)
        unet.save_pretrained(folder / "unet")
        logger.info("This export opens in moediff, and not in diffusers alone: %s.", "; ".join(misfits))
    else:
        _diffusers_pipeline(stored).save_pretrained(folder)


def _misfits(stored: StoredModel) -> list[str]:
    objective, settings, given = stored.usage.objective, stored.usage.sample, stored.network.architecture
    problems = {
        f"its objective is {objective.kind}": not isinstance(objective, DdpmConfig),
        "its timesteps are fractions": isinstance(objective, DdpmConfig) and objective.time_input != "index",
        "it is a consistency model": settings.solver == "lcm",
        "DDIMPipeline cannot pass over its variance": (
            settings.solver == "ddim" and given["out_channels"] != given["in_channels"]
        ),
    }
    of_network = _differences(given) if stored.network.class_name == "PixelUNet" else []
    return [*of_network, *(problem for problem, applies in problems.items() if applies)]


def _differences(given: dict[str, Any]) -> list[str]:
    """Why diffusers' `UNet2DModel` cannot compute what the `PixelUNet` with these arguments does."""
    problems = {
        "its stem is not as wide as its first level": given["stem_width"] != given["widths"][0],
        "its last norm has other groups than the rest": given["output_norm_groups"]
        != given["norm_num_groups"],
        "it takes an augmentation label": given["label_size"] > 0,
    }
    return [problem for problem, applies in problems.items() if applies]


def _as_diffusers_unet(network: Family) -> Family:
    """For a `PixelUNet` that has no `_differences`."""
    from moediff.models.unet import OWN_KEYS  # diffusers' UNet blocks are slow to import.

    shared = {key: value for key, value in network.architecture.items() if key not in OWN_KEYS}
    return type(network)("UNet2DModel", shared | {"block_out_channels": network.architecture["widths"]})


def _diffusers_pipeline(stored: StoredModel) -> Any:
    objective, settings = stored.usage.objective, stored.usage.sample
    assert isinstance(objective, DdpmConfig)
    is_ours = stored.network.class_name == "PixelUNet"
    unet = (replace(stored, network=_as_diffusers_unet(stored.network)) if is_ours else stored).stand_in()
    schedule = {
        **objective.scheduler_settings(),
        "clip_sample": settings.clip,
        "timestep_spacing": "linspace" if settings.spacing == "even" else settings.spacing,
    }
    arguments = ", ".join(
        f"{name}={value}" for name, value in stored.network.pipeline_call(stored.usage).items()
    )
    if settings.solver == "ddim":
        pipeline = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler(**schedule))
    else:
        variance = "fixed_large" if unet.config.out_channels == unet.config.in_channels else "learned_range"
        pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler(**schedule, variance_type=variance))
    logger.info("For the run's sampling settings, call the %s with %s.", type(pipeline).__name__, arguments)
    if settings.solver == "ddim" and settings.spacing != "leading":
        logger.warning(
            "Its steps will still differ: with %s spacing, diffusers rounds their length.", settings.spacing
        )
    return pipeline
