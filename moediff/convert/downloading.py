"""Which files of a model on the Hub are downloaded. Its VAE and text encoders come when they are loaded."""

import re
from pathlib import Path

from moediff.checkpoint.manifest import MANIFEST_FILE
from moediff.checkpoint.pretrained import INDEX_FILE
from moediff.checkpoint.weight_files import fetch_weights
from moediff.convert.export_notes import CONSTANTS_FILE, NOTES_FILE
from moediff.convert.lora.files import adapter_file_in
from moediff.errors import UserError
from moediff.files import read_json
from moediff.hub import Repository, is_hub_name, open_repository

DENOISER_FOLDERS = ("transformer", "unet", "")
SETTINGS_FILES = (
    INDEX_FILE,
    NOTES_FILE,
    "config.json",
    "scheduler_config.json",
    "scheduler/scheduler_config.json",
    *(f"{part}/config.json" for part in ("transformer", "unet", "vae", "text_encoder")),
)


def model_folder(source: str | Path, *patterns: str) -> Path:
    """The local path of a run, a checkpoint, an export, a pipeline or an adapter, which may be a Hub name.

    `patterns` are globs of further files to download.
    """
    repository = open_repository(source)
    fetch_model(repository, *patterns)
    return repository.folder


def fetch_model(repository: Repository, *patterns: str) -> None:
    if not is_hub_name(repository.origin):
        return
    further = repository.fetch(*(file for pattern in patterns for file in repository.matching(pattern)))
    if not (
        _fetch_checkpoint(repository) or _fetch_denoiser(repository) or adapter_file_in(repository) or further
    ):
        raise UserError(
            f"{repository.origin} has no {INDEX_FILE}, no config.json, no checkpoint and no adapter. "
            "Give the name of a diffusers model, or of an export or a run."
        )


def _fetch_checkpoint(repository: Repository) -> bool:
    """Of a run, only the newest checkpoint is fetched."""
    manifests = repository.matching(f"checkpoints/step-*/{MANIFEST_FILE}")
    saved = [file for file in manifests if re.match(r"checkpoints/step-\d+/", file)]
    folder = max(saved, default="").removesuffix(MANIFEST_FILE)
    ranks = repository.matching(f"{folder}rank-*.safetensors")
    return bool(ranks and repository.fetch(folder + MANIFEST_FILE, *ranks))


def _fetch_denoiser(repository: Repository) -> bool:
    found = repository.fetch(*SETTINGS_FILES)
    for part in DENOISER_FOLDERS:
        if f"{part}/config.json".lstrip("/") in found:
            # An encoder has a config.json too, and is refused for what it is before gigabytes arrive.
            if "_class_name" in read_json(repository.folder / part / "config.json") or INDEX_FILE in found:
                fetch_weights(repository, part)
            repository.fetch(CONSTANTS_FILE)
            return True
    return INDEX_FILE in found
