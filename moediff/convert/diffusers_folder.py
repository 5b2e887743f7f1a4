"""Opening a diffusers folder: a pipeline, or a network by itself."""

import logging
from functools import cache
from pathlib import Path
from typing import Any

from moediff.checkpoint.manifest import NO_LATENT_STATISTICS
from moediff.checkpoint.pretrained import INDEX_FILE
from moediff.checkpoint.reader import RangeReader
from moediff.config.section import validate
from moediff.convert.diffusers_dit import dit_network, open_dit
from moediff.convert.diffusers_schedulers import PUBLISHED_SCHEDULERS, objective_section, sample_section
from moediff.convert.diffusers_tensors import StoredTensors
from moediff.convert.downloading import DENOISER_FOLDERS, SETTINGS_FILES
from moediff.convert.export_notes import NOTES_FILE, noted_code_folders, noted_model
from moediff.errors import UserError
from moediff.families.base.built_in import BuiltInFamily
from moediff.families.base.family import Family
from moediff.families.base.stored import StoredModel, Usage
from moediff.families.dit.diffusers_names import CLASS_NAME as DIT
from moediff.families.registry import stored_network
from moediff.files import read_json
from moediff.hub import open_repository

logger = logging.getLogger(__name__)

SCHEDULER_FILE = "scheduler_config.json"
# The published DiT and PixArt files name the class `Transformer2DModel`, and differ in its `norm_type`.
LEGACY_CLASSES = {"ada_norm_zero": DIT, "ada_norm_single": "PixArtTransformer2DModel"}


def network_on_hub(name: str, trust_code: bool) -> Family | None:
    """The denoiser of a diffusers folder, from its settings alone. A run has none."""
    repository = open_repository(name)
    repository.fetch(*SETTINGS_FILES, *repository.matching("*.py") * trust_code)
    if not is_diffusers_folder(repository.folder):
        return None
    folder = _denoiser_folder(repository.folder)
    class_name, config = _class_and_config(folder)
    if class_name == DIT:
        return dit_network(config, folder)
    return _network(class_name, config, folder, trust_code, repository.folder)


def is_diffusers_folder(folder: Path) -> bool:
    """Whether `folder` holds a pipeline or a lone network, which may be in a subfolder as in a pipeline."""
    return (folder / INDEX_FILE).exists() or any(
        (folder / part / "config.json").exists() for part in DENOISER_FOLDERS
    )


def open_denoiser(folder: Path, trust_code: bool = False) -> tuple[Family, RangeReader]:
    """The network alone, whatever its scheduler and its other parts are."""
    return open_component(_denoiser_folder(folder), trust_code, folder, *noted_code_folders(folder))


def open_component(
    folder: Path, trust_code: bool = False, *code_folders: Path | str
) -> tuple[Family, RangeReader]:
    """Open the network whose config.json is in `folder`, and check all its tensors."""
    class_name, config = _class_and_config(folder)
    if class_name == DIT:
        return open_dit(config, folder)
    network, tensors = _network(class_name, config, folder, trust_code, *code_folders), StoredTensors(folder)
    tensors.require(network.file_shapes)
    return network, network.from_file(tensors.read)


def open_pipeline(folder: Path, origin: str, trust_code: bool = False) -> StoredModel:
    network, read = open_denoiser(folder, trust_code)
    # A snapshot has its notes in the network's own folder.
    noted = folder if (folder / NOTES_FILE).exists() or index_in(folder) else _denoiser_folder(folder)
    if stored := noted_model(noted, origin, network, read):
        return stored
    index = index_in(folder)
    scheduler = (
        read_json(_component(folder, "scheduler") / SCHEDULER_FILE)
        if index
        else _scheduler_of_lone_network(folder, origin)
    )
    if network.condition == "none":
        _check_unconditional(network, index, origin)
    usage = {
        "objective": objective_section(scheduler, origin, network),
        "sample": sample_section(scheduler, network),
        "vae": {"path": origin, "subfolder": "vae"} if _has(index, "vae") else None,
        "text_encoder": None,
    }
    if network.condition == "text":
        lengths = {"PixArtAlphaPipeline": 120, "PixArtSigmaPipeline": 300}
        usage["text_encoder"] = {
            "path": origin if _has(index, "text_encoder") else None,
            "max_length": lengths.get(str(index.get("_class_name"))),
        }
    if network.condition == "label" and usage["vae"]:
        usage["vae"] |= NO_LATENT_STATISTICS  # `DiTPipeline` applies none.
    return StoredModel(
        origin, network, read, validate(Usage, usage), class_names=_class_names(index, network)
    )


def index_in(folder: Path) -> dict[str, Any]:
    return read_json(folder / INDEX_FILE) if (folder / INDEX_FILE).exists() else {}


def _denoiser_folder(folder: Path) -> Path:
    index = index_in(folder)
    for part in "transformer", "unet":
        if _has(index, part) if index else (folder / part / "config.json").exists():
            return _component(folder, part)
    if index:
        raise UserError(f"{folder / INDEX_FILE} names no transformer and no unet.")
    return folder


def _class_and_config(folder: Path) -> tuple[str, dict[str, Any]]:
    config = read_json(folder / "config.json")
    # diffusers builds the class that the pipeline's index names, so a config.json need not name one.
    class_name = config.get("_class_name")
    if class_name is None and _has(index := index_in(folder.parent), folder.name):
        class_name = index[folder.name][-1]
    if class_name is None:
        raise UserError(f"{folder / 'config.json'} has no _class_name. Give the folder of a diffusers model.")
    if class_name == "Transformer2DModel":
        class_name = LEGACY_CLASSES.get(str(config.get("norm_type")), class_name)
    return str(class_name), config


def _network(
    class_name: str, config: dict[str, Any], folder: Path, trust_code: bool, *code_folders: Path | str
) -> Family:
    # Keys that start with an underscore are diffusers' metadata.
    architecture = {key: value for key, value in config.items() if not key.startswith("_")}
    network = stored_network(class_name, architecture, folder, trust_code, *code_folders)
    return network.with_defaults() if isinstance(network, BuiltInFamily) else network


def _scheduler_of_lone_network(folder: Path, origin: str) -> dict[str, Any]:
    """The scheduler that lies beside the network, or else that of the published models of its class."""
    class_name, _ = _class_and_config(_denoiser_folder(folder))
    is_in_pipeline = _has(index_in(folder.parent), folder.name)
    file = _component(folder.parent if is_in_pipeline else folder, "scheduler") / SCHEDULER_FILE
    if class_name in PUBLISHED_SCHEDULERS and file.exists():
        return read_json(file)
    if class_name not in PUBLISHED_SCHEDULERS or is_in_pipeline:
        raise UserError(
            f"{origin} holds a {class_name} alone, and does not say what it was trained to predict. "
            "Give the folder of its pipeline."
        )
    _warn_once(
        f"{origin} holds a {class_name} alone. It is taken to have the published objective and schedule, "
        "and needs any VAE and text encoder named."
    )
    return PUBLISHED_SCHEDULERS[class_name]


@cache
def _warn_once(warning: str) -> None:
    logger.warning("%s", warning)


def _class_names(index: dict[str, Any], network: Family) -> list[str] | None:
    """A class that `id2label` leaves out is named by its number."""
    names = index.get("id2label")
    if not (names and isinstance(names, dict) and network.num_classes):
        return None
    return [str(names.get(str(label), label)) for label in range(network.num_classes)]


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
    entry = index.get(name)
    return isinstance(entry, list) and any(entry)
