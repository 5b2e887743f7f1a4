"""Reading a diffusers pipeline, from a folder or the hub, one tensor at a time."""

import logging
import math
import re
from functools import cache
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from moediff.checkpoint.pretrained import INDEX_FILE, WEIGHTS_FILE
from moediff.checkpoint.reader import RangeReader
from moediff.config.section import validate
from moediff.convert.downloading import SETTINGS_FILES
from moediff.convert.export_notes import noted_code_folders, noted_model
from moediff.errors import UserError
from moediff.families.base.built_in import BuiltInFamily
from moediff.families.base.family import Family
from moediff.families.base.stored import StoredModel, Usage
from moediff.families.registry import stored_network
from moediff.files import read_json
from moediff.hub import open_repository

logger = logging.getLogger(__name__)

# Older files, such as google/ddpm-cifar10-32, have these names in their attention layers.
OLD_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
UNUSED = ("caption_projection.y_embedding",)  # A leftover in older PixArt-α files.


def network_on_hub(name: str, trust_code: bool) -> Family | None:
    """The denoiser of a diffusers folder, from its settings alone. A run has none."""
    repository = open_repository(name)
    repository.fetch(*SETTINGS_FILES)
    folder = repository.folder
    if not is_diffusers_folder(folder):
        return None
    return _network_in(
        _component(folder, "unet" if (folder / "unet").is_dir() else "transformer"), trust_code
    )


def is_diffusers_folder(folder: Path) -> bool:
    """Whether `folder` holds a pipeline or a lone network, which may be in a `transformer` subfolder."""
    return any((folder / name).exists() for name in (INDEX_FILE, "config.json", "transformer/config.json"))


def open_pipeline(folder: Path, origin: str, trust_code: bool = False) -> StoredModel:
    index = read_json(folder / INDEX_FILE) if (folder / INDEX_FILE).exists() else None
    part = next((part for part in ("transformer", "unet") if index is None or part in index), None)
    if part is None:
        raise UserError(f"{folder / INDEX_FILE} names no transformer and no unet.")
    network, read = open_component(_component(folder, part), trust_code, folder, *noted_code_folders(folder))
    if stored := noted_model(folder, origin, network, read):
        return stored
    if index is None:
        return StoredModel(origin, network, read, _usage_of_lone_network(network, origin))
    if network.condition == "none":
        _check_unconditional(network, index, origin)
    scheduler = read_json(_component(folder, "scheduler") / "scheduler_config.json")
    usage = {
        "objective": _objective(scheduler, origin),
        "sample": _sample_settings(scheduler, network),
        "vae": {"path": origin, "subfolder": "vae"} if _has(index, "vae") else None,
        "text_encoder": None,
    }
    if network.condition == "text":
        usage["text_encoder"] = {
            "path": origin if _has(index, "text_encoder") else None,
            "max_length": {"PixArtAlphaPipeline": 120, "PixArtSigmaPipeline": 300}.get(index["_class_name"]),
        }
    return StoredModel(origin, network, read, validate(Usage, usage))


def _network_in(folder: Path, trust_code: bool = False, *code_folders: Path | str) -> Family:
    config = read_json(folder / "config.json")
    class_name = str(config.get("_class_name"))
    if class_name == "Transformer2DModel" and config.get("norm_type") == "ada_norm_single":
        class_name = "PixArtTransformer2DModel"  # As the published PixArt files still call it.
    # Keys that start with an underscore are diffusers' metadata.
    architecture = {key: value for key, value in config.items() if not key.startswith("_")}
    network = stored_network(class_name, architecture, folder, trust_code, *code_folders)
    return network.with_defaults() if isinstance(network, BuiltInFamily) else network


def open_component(
    folder: Path, trust_code: bool = False, *code_folders: Path | str
) -> tuple[Family, RangeReader]:
    """Open a network and check all its tensors, since diffusers would leave a missing one at its initial
    value.
    """
    network = _network_in(folder, trust_code, *code_folders)
    files = [folder / WEIGHTS_FILE] if (folder / WEIGHTS_FILE).exists() else _shard_files(folder)
    try:
        opened = [safe_open(file, "pt") for file in files]
    except (OSError, SafetensorError) as error:
        raise UserError(f"The model in {folder} is damaged: {error}.") from error
    homes = {_present_name(key): (file, key) for file in opened for key in file.keys()}  # noqa: SIM118
    found = {
        name: file.get_slice(key).get_shape() for name, (file, key) in homes.items() if name not in UNUSED
    }
    wanted = {name: list(shape) for name, shape in network.shapes.items()}
    if misfits := [name for name in wanted | found if wanted.get(name) != found.get(name)]:
        raise UserError(
            f"The model in {folder} is damaged: {len(misfits)} tensor(s) are missing, unknown or of "
            f"another shape than its config.json says, such as {misfits[0]}."
        )

    def read(name: str, start: int, stop: int) -> Tensor:
        file, key = homes[name]
        row = math.prod(found[name][1:])
        first = start // row
        rows = file.get_slice(key)[first : -(-stop // row)] if found[name] else file.get_tensor(key)
        values = rows.flatten()[start - first * row : stop - first * row]
        return values.float() if values.is_floating_point() else values

    return network, read


def _usage_of_lone_network(network: Family, origin: str) -> Usage:
    """Some of PixArt-Σ's sizes are published without a pipeline, and all of them share one schedule."""
    if network.class_name != "PixArtTransformer2DModel":
        raise UserError(
            f"{origin} holds a {network.class_name} alone, and does not say what it was trained to predict. "
            "Give the folder of its pipeline."
        )
    _warn_once(
        f"{origin} holds a PixArt alone. It is taken to have the published noise schedule, and needs its VAE "
        "and its text encoder named."
    )
    usage = {"objective": {"kind": "ddpm"}, "sample": _sample_settings({}, network), "text_encoder": {}}
    return validate(Usage, usage)


@cache
def _warn_once(warning: str) -> None:
    logger.warning("%s", warning)


def _check_unconditional(network: Family, index: dict[str, Any], origin: str) -> None:
    given = network.architecture
    problems = {
        "it needs class labels": given["num_class_embeds"] or given["class_embed_type"],
        "its time embedding is not positional": given["time_embedding_type"] != "positional",
        "it has skip blocks": any("Skip" in name for name in given["down_block_types"]),
        "it has no sample_size": not given["sample_size"],
        "it generates the latents of a VQ model": "vqvae" in index,
    }
    if misfits := [problem for problem, applies in problems.items() if applies]:
        raise UserError(f"The UNet of {origin} is not supported: {'; '.join(misfits)}.")


def _component(folder: Path, name: str) -> Path:
    """The oldest pipelines keep all their files in one folder."""
    return folder / name if (folder / name).is_dir() else folder


def _has(index: dict[str, Any], name: str) -> bool:
    return bool(index.get(name, [None])[0])


def _shard_files(folder: Path) -> list[Path]:
    if files := sorted(folder.glob("diffusion_pytorch_model-*-of-?????.safetensors")):
        return files
    raise UserError(f"{folder} has no {WEIGHTS_FILE}. Save the model again with diffusers' save_pretrained.")


def _present_name(key: str) -> str:
    return re.sub(
        r"(?<=attentions\.\d\.)(query|key|value|proj_attn)(?=\.)", lambda old: OLD_NAMES[old[0]], key
    )


def _objective(scheduler: dict[str, Any], origin: str) -> dict[str, Any]:
    prediction = {"epsilon": "noise", "v_prediction": "velocity"}.get(
        scheduler.get("prediction_type", "epsilon")
    )
    is_plain = not (scheduler.get("trained_betas") or scheduler.get("rescale_betas_zero_snr"))
    if not (prediction and is_plain and scheduler.get("beta_schedule") in ("linear", "scaled_linear")):
        raise UserError(
            f"The scheduler of {origin} is not supported. It needs linear or scaled_linear betas that are "
            "not rescaled, and a model that predicts epsilon or v."
        )
    keys = ("num_train_timesteps", "beta_start", "beta_end", "beta_schedule")  # Our defaults are diffusers'.
    return {
        "kind": "ddpm",
        "prediction": prediction,
        **{key: scheduler[key] for key in keys if key in scheduler},
    }


def _sample_settings(scheduler: dict[str, Any], network: Family) -> dict[str, Any]:
    """The steps and the guidance that diffusers' own pipelines default to."""
    if scheduler.get("_class_name") == "LCMScheduler":
        return {"solver": "lcm", "steps": 4, "grid_steps": scheduler["original_inference_steps"]}
    if network.class_name == "PixArtTransformer2DModel":
        return {"solver": "ddim", "spacing": "trailing", "steps": 20, "guidance": 4.5}
    if network.condition == "text":
        return {"solver": "ddim", "spacing": "leading", "guidance": 7.5}
    return _unconditional_settings(scheduler)


def _unconditional_settings(scheduler: dict[str, Any]) -> dict[str, Any]:
    name, total = scheduler.get("_class_name"), scheduler.get("num_train_timesteps", 1000)
    is_ours_too = name in ("DDPMScheduler", "DDIMScheduler")
    spacing = scheduler.get("timestep_spacing", "leading")
    settings = {
        "solver": "ddim",
        "steps": min(1000 if name == "DDPMScheduler" else 50, total),
        "spacing": "even" if spacing == "linspace" else spacing,
        "clip": scheduler.get("clip_sample", is_ours_too),
    }
    if name == "DDPMScheduler":  # With the posterior's own variance, an ancestral step is DDIM's at η = 1.
        is_small = scheduler.get("variance_type", "fixed_small").startswith("fixed_small")
        settings |= {"eta": 1.0} if is_small else {"solver": "ddpm"}
    differences = {
        f"the solver of {name}": not is_ours_too,
        "thresholding": scheduler.get("thresholding"),
        "steps_offset": scheduler.get("steps_offset"),
        "clip_sample_range": scheduler.get("clip_sample_range", 1) != 1,
        "set_alpha_to_one=False": not scheduler.get("set_alpha_to_one", True),
        "variance_type=learned": scheduler.get("variance_type") == "learned",
    }
    if lacking := [feature for feature, applies in differences.items() if applies]:
        logger.warning("Samples will differ from diffusers', as moediff lacks %s.", " and ".join(lacking))
    return settings
