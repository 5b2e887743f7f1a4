"""Finding an adapter's file, and what is recorded with it. Configs need this, so it imports no torch."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import yaml
from safetensors import SafetensorError, safe_open

from moediff.errors import UserError, either, explain_os_errors
from moediff.files import is_stray, read_json
from moediff.hub import Repository, is_hub_name, open_repository

PEFT_CONFIG, PEFT_FILE = "adapter_config.json", "adapter_model.safetensors"
DIFFUSERS_FILE, DIFFUSERS_CONFIG_KEY = "pytorch_lora_weights.safetensors", "lora_adapter_metadata"
KOHYA_FILE = "kohya_lora.safetensors"
CARD_FILE = "README.md"
OWN_ENCODER_KEYS = ("max_length", "external")
# In the order of preference. peft's comes first, because it keeps the factors as they were trained.
USUAL_FILES = (PEFT_FILE, "adapter_model.bin", DIFFUSERS_FILE, "pytorch_lora_weights.bin", KOHYA_FILE)
SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
# A folder with one of these is a model or a run, even if an adapter lies beside it.
MODEL_FILES = ("model_index.json", "config.json", "transformer/config.json", "unet/config.json")
RUN_FILES = ("manifest.json", "rank-*.safetensors", "checkpoints/step-*/manifest.json")
NO_BASE = (
    "is read as an adapter, and does not name its base. Give that {how}.\n"
    "For a whole model, give the folder of its run or its pipeline, or use `moediff import`."
)


@dataclass(frozen=True)
class AdapterNotes:
    """What an adapter says about its training. Other tools record at most the base's name."""

    base: str | None = None
    base_weights: Literal["ema", "live"] | None = None
    base_checksum: str | None = None
    sample: Mapping[str, Any] | None = None  # The run's `sample` section.
    text_encoder: Mapping[str, Any] | None = None  # Its keys that may differ from the base's.

    @classmethod
    def of_run(cls, config: Mapping[str, Any]) -> "AdapterNotes":
        base = config["base"]
        encoder = {
            key: value for key in OWN_ENCODER_KEYS if (value := (config.get("text_encoder") or {}).get(key))
        }
        return cls(base["path"], base["weights"], base["checksum"], config["sample"], encoder or None)

    def as_metadata(self) -> dict[str, str]:
        notes = {
            "format": "pt",
            "base_model": self.base,
            "base_weights": self.base_weights,
            "base_checksum": self.base_checksum,
            "moediff_sample": self.sample and json.dumps(self.sample),
            "moediff_text_encoder": self.text_encoder and json.dumps(self.text_encoder),
        }
        return {key: str(value) for key, value in notes.items() if value}


@dataclass(frozen=True)
class AdapterFile:
    path: Path
    config: Mapping[str, Any]  # The arguments of peft's `LoraConfig`, or empty if the file has none.
    notes: AdapterNotes


def is_adapter(path: Path) -> bool:
    return bool(adapter_candidates(Repository(path, str(path))))


def find_adapter_file(source: str | Path) -> AdapterFile | None:
    """The adapter in a file, a folder or a repository on the Hub, or `None` if that is no adapter."""
    return adapter_file_in(open_repository(source))


def adapter_file_in(repository: Repository) -> AdapterFile | None:
    if not (files := adapter_candidates(repository)):
        return None
    if len(files) > 1:
        fetch = "Fetch one with `hf download`, and give" if is_hub_name(repository.origin) else "Give"
        raise UserError(
            f"{repository.origin} holds several files that could be the adapter. {fetch} the path of "
            f"{either(file.name for file in files[:10])}."
        )
    if files[0] == repository.folder:  # A card describes its folder, and says nothing of one file among many.
        return _open(files[0], None)
    if files[0].name not in repository.fetch(files[0].name, CARD_FILE):
        raise UserError(f"{repository.origin} has no {files[0].name}. Download or save the adapter again.")
    return _open(files[0], repository.folder / CARD_FILE)


def adapter_candidates(repository: Repository) -> list[Path]:
    """The files that could be the adapter. There are none in a model's folder, or in a run's."""
    folder = repository.folder
    with explain_os_errors(f"read {repository.origin}"):
        if folder.is_file():
            return [folder] * (folder.suffix in SUFFIXES)
        if any(map(repository.fetch, MODEL_FILES)) or any(map(repository.matching, RUN_FILES)):
            return []
        missing = [PEFT_FILE] if repository.fetch(PEFT_CONFIG) else []
        if usual := next(filter(repository.fetch, USUAL_FILES), None):
            return [folder / usual]
        others = [name for name in repository.matching("*.safetensors") if not is_stray(name)]
    return [folder / name for name in missing or others]


def split_revision(source: str) -> tuple[str, str | None]:
    """A Hub name and its revision. A path may have an @ of its own."""
    name, _, revision = source.partition("@") if is_hub_name(source) else (source, "", "")
    return name, revision or None


def _open(file: Path, card: Path | None) -> AdapterFile:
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
    base = base or (card and _base_in_card(card))
    sample, encoder = (_json_in(metadata, f"moediff_{name}", file) for name in ("sample", "text_encoder"))
    encoder = {key: encoder[key] for key in OWN_ENCODER_KEYS if key in encoder}
    weights: Any = metadata.get("base_weights") if metadata.get("base_weights") in ("ema", "live") else None
    checksum = metadata.get("base_checksum")
    return AdapterFile(
        file,
        config,
        AdapterNotes(str(base) if base else None, weights, checksum, sample or None, encoder or None),
    )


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
    """A pipeline saves each key under the name of its component, and a model saves them bare."""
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
