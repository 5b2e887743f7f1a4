"""A flow model as diffusers' own pipeline, written file by file so that none of its parts is in memory."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import cast

import diffusers

from moediff.checkpoint.pretrained import INDEX_FILE
from moediff.data.encoders.text_files import copy_encoders
from moediff.data.encoders.vae import Vae, load_vae
from moediff.diffusion.config import FlowConfig
from moediff.diffusion.flow import unshifted_levels
from moediff.errors import UserError
from moediff.families.base.stored import StoredModel, Usage
from moediff.families.base.text_conditioning import TextConditioning
from moediff.files import write_json

logger = logging.getLogger(__name__)


def write_flow_pipeline(
    stored: StoredModel, folder: Path, class_name: str, misfits: Callable[[Vae], dict[str, bool]]
) -> None:
    """`misfits` gives the family's reasons why the pipeline could compute something else, and which apply."""
    usage, objective, network = stored.usage, stored.usage.objective, stored.network
    vae = load_vae(usage.vae)[0] if usage.vae else None
    problems = {
        "its objective is not flow": not isinstance(objective, FlowConfig),
        "it has no text encoder": not (usage.text_encoder and usage.text_encoder.path),
        "it guides only some channels": usage.sample.guided_channels is not None,
        "it samples with the lcm solver": usage.sample.solver == "lcm",
        **(misfits(vae) if vae else {"it has no VAE": True}),
    }
    if found := [problem for problem, applies in problems.items() if applies]:
        raise UserError(
            f"{class_name} cannot hold this model: {'; '.join(found)}.\n"
            "Export the network alone, with --format model."
        )
    assert vae is not None
    assert usage.text_encoder is not None
    assert isinstance(objective, FlowConfig)
    if usage.sample.solver in ("heun", "sde"):
        logger.info("The pipeline samples by Euler's method, unlike the run.")

    shift = usage.sample.shift or objective.shift
    parts = {
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(objective.num_train_timesteps, shift),
        "vae": vae.module_for_export(),
    }
    encoding = cast(TextConditioning, network.conditioning()).encoding
    index = {"_class_name": class_name, "_diffusers_version": diffusers.__version__}
    index |= copy_encoders(encoding, usage.text_encoder, folder)
    for name, part in parts.items():
        part.save_pretrained(folder / name)
        index[name] = ["diffusers", type(part).__name__]
    stored.save(folder / network.component)
    write_json(folder / INDEX_FILE, index | {network.component: ["diffusers", network.class_name]})
    arguments = ", ".join(f"{name}={value}" for name, value in network.pipeline_call(usage).items())
    logger.info("Call this %s with %s.", class_name, arguments)


def flow_call(usage: Usage, own_spacing: str) -> dict[str, object]:
    """The arguments that these pipelines need beyond steps and guidance. `own_spacing` is their default."""
    sample, call = usage.sample, dict[str, object]()
    if sample.image_size:
        call |= {"height": sample.image_size, "width": sample.image_size}
    if usage.text_encoder and usage.text_encoder.max_length:
        call["max_sequence_length"] = usage.text_encoder.max_length
    if isinstance(usage.objective, FlowConfig) and (sample.spacing == "linspace") != (
        own_spacing == "linspace"
    ):
        # The scheduler applies the shift, so it gets the levels without it.
        shift = sample.shift or usage.objective.shift
        call["sigmas"] = unshifted_levels(sample, shift, usage.objective.num_train_timesteps)[:-1]
    return call
