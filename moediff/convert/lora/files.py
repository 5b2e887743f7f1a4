"""Finding an adapter's file, and what is recorded with it. Configs need this, so it imports no torch."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from safetensors import SafetensorError, safe_open

from moediff.errors import UserError, either, explain_os_errors
from moediff.files import is_stray, read_json

PEFT_CONFIG, PEFT_FILE = "adapter_config.json", "adapter_model.safetensors"
DIFFUSERS_FILE, DIFFUSERS_CONFIG_KEY = "pytorch_lora_weights.safetensors", "lora_adapter_metadata"
KOHYA_FILE = "kohya_lora.safetensors"
CARD_FILE = "README.md"
# In the order of preference. peft's comes first, because it keeps the factors as they were trained.
USUAL_FILES = (PEFT_FILE, "adapter_model.bin", DIFFUSERS_FILE, "pytorch_lora_weights.bin", KOHYA_FILE)
SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
# A folder with one of these is a model or a run, even if an adapter lies beside it.
MODEL_MARKS = ("model_index.json", "config.json", "transformer/config.json", "manifest.json", "checkpoints")


@dataclass(frozen=True)
class AdapterNotes:
    """What an adapter says about its training. Other tools record at most the base's name."""

    base: str | None = None
    base_weights: str | None = None
    base_checksum: str | None = None
    sample: Mapping[str, Any] | None = None  # The run's `sample` section.

    @classmethod
    def of_run(cls, config: Mapping[str, Any]) -> "AdapterNotes":
        base = config["base"]
        return cls(base["path"], base["weights"], base["checksum"], config["sample"])

    def as_metadata(self) -> dict[str, str]:
        notes = {
            "format": "pt",
            "base_model": self.base,
            "base_weights": self.base_weights,
            "base_checksum": self.base_checksum,
            "moediff_sample": self.sample and json.dumps(self.sample),
        }
        return {key: str(value) for key, value in notes.items() if value}


@dataclass(frozen=True)
class AdapterFile:
    path: Path
    config: Mapping[str, Any]  # The arguments of peft's `LoraConfig`, or empty if the file has none.
    notes: AdapterNotes


def is_adapter(path: Path) -> bool:
    """Whether `path` is a file of weights, or a folder that holds such a file and no model."""
    if not path.is_dir():
        return path.suffix in SUFFIXES and path.exists()
    if any((path / name).exists() for name in MODEL_MARKS) or any(path.glob("rank-*.safetensors")):
        return False
    return (path / PEFT_CONFIG).exists() or bool(adapter_names(_file_names(path)))


def adapter_names(names: Collection[str]) -> list[str]:
    """Which of the files in a folder could be its adapter."""
    usual = [name for name in USUAL_FILES if name in names]
    return usual[:1] or sorted(name for name in names if name.endswith(".safetensors") and not is_stray(name))


def open_adapter_file(path: Path) -> AdapterFile:
    """`path` is the file or its folder. No tensor is read."""
    file = path / only_adapter(path, _file_names(path)) if path.is_dir() else path
    metadata = _metadata(file)
    if file.stem == Path(PEFT_FILE).stem:
        if not file.with_name(PEFT_CONFIG).exists():
            raise UserError(f"{file} has no {PEFT_CONFIG} beside it, so its alpha is unknown. Put it there.")
        config = read_json(file.with_name(PEFT_CONFIG))
    else:
        config = _denoiser_keys(_json_in(metadata, DIFFUSERS_CONFIG_KEY, file))
    base = config.get("base_model_name_or_path") or metadata.get("base_model")
    if base and config.get("revision") and not Path(str(base)).exists():
        base = f"{base}@{config['revision']}"
    # A card describes its folder, and so says nothing about one file among many.
    base = base or (_base_in_card(path / CARD_FILE) if path.is_dir() else None)
    sample = _json_in(metadata, "moediff_sample", file)
    weights, checksum = metadata.get("base_weights"), metadata.get("base_checksum")
    return AdapterFile(file, config, AdapterNotes(base and str(base), weights, checksum, sample or None))


def only_adapter(folder: object, names: Collection[str]) -> str:
    found = adapter_names(names)
    if not found:
        raise UserError(f"{folder} has no {PEFT_FILE} and no other adapter. Give the adapter's file.")
    if len(found) > 1:
        raise UserError(f"{folder} holds several files that could be the adapter. Name {either(found[:10])}.")
    return found[0]


def _file_names(folder: Path) -> list[str]:
    with explain_os_errors(f"read {folder}"):
        return [file.name for file in folder.iterdir()]


def _metadata(file: Path) -> dict[str, str]:
    if file.suffix != ".safetensors":
        return {}
    try:
        with safe_open(file, "np") as opened:
            return opened.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {file}: {error}. Download or export the adapter again.") from error


def _json_in(metadata: Mapping[str, str], key: str, file: Path) -> dict[str, Any]:
    try:
        content = json.loads(metadata.get(key) or "{}")
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise UserError(f"{file} is damaged: its {key} is no JSON object. Save the adapter again.")
    return content


def _denoiser_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """A pipeline's `save_lora_weights` puts the name of the component before each key, and a model's does not."""
    parts = ((*key.rpartition(".")[::2], value) for key, value in config.items())
    return {key: value for component, key, value in parts if component in ("", "unet", "transformer")}


def _base_in_card(card: Path) -> str | None:
    from huggingface_hub.repocard import metadata_load  # Slow to import.

    try:
        base = (metadata_load(card) or {}).get("base_model")
    except (OSError, ValueError, yaml.YAMLError):
        return None
    base = base[0] if isinstance(base, list) and len(base) == 1 else base
    return base if isinstance(base, str) else None
