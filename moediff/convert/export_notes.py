"""`moediff.json`: the settings of a run that an export needs beyond diffusers' own files."""

from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from moediff.checkpoint.manifest import NO_LATENT_STATISTICS
from moediff.checkpoint.pretrained import INDEX_FILE
from moediff.checkpoint.reader import RangeReader
from moediff.checkpoint.weight_writer import EVERYTHING, Share
from moediff.config.dotted import code_folders
from moediff.config.section import Section, validate
from moediff.errors import UserError
from moediff.families.base.family import Family
from moediff.families.base.stored import StoredModel, Usage, WeightsName
from moediff.files import read_json

NOTES_FILE, NOTES_VERSION = "moediff.json", 1
PROMPT_PIPELINE = "MoEDiffPromptPipeline"  # The class in the index of a text model's own export.
CONSTANTS_FILE = "moediff_constants.safetensors"


class ExportNotes(Section):
    format_version: int = NOTES_VERSION
    usage: Usage
    weights: WeightsName
    step: int
    class_names: list[str] | None = None
    has_constants: bool = False
    code_folders: tuple[str, ...] = ()  # Where the user's classes were found, if the network has any.


def write_notes(stored: StoredModel, folder: Path) -> None:
    notes = ExportNotes(
        usage=stored.usage,
        weights=stored.weights,
        step=stored.step,
        class_names=stored.class_names,
        has_constants=bool(stored.constants),
        code_folders=code_folders() if stored.network.own_classes else (),
    )
    text = notes.model_dump_json(indent=2, exclude=None if notes.code_folders else {"code_folders"})
    (folder / NOTES_FILE).write_text(text + "\n", encoding="utf-8")
    if stored.constants:
        constants = {name: values.contiguous().clone() for name, values in stored.constants.items()}
        save_file(constants, folder / CONSTANTS_FILE)


def write_network(stored: StoredModel, folder: Path, share: Share = EVERYTHING) -> None:
    """Write only the network and the notes. A built-in network opens with its class's `from_pretrained`."""
    stored.save(folder, share)
    if share.is_first:
        write_notes(stored, folder)


def noted_code_folders(folder: Path) -> list[str]:
    """Those that an export records: in its notes, or for our own pipeline in its index."""
    path = folder / NOTES_FILE if (folder / NOTES_FILE).exists() else folder / INDEX_FILE
    noted = read_json(path).get("code_folders") if path.exists() else None
    return [each for each in noted if isinstance(each, str)] if isinstance(noted, list) else []


def noted_model(folder: Path, origin: str, network: Family, read: RangeReader) -> StoredModel | None:
    """The model that the folder's moediff.json describes, or `None` if moediff did not write the folder."""
    path = folder / NOTES_FILE
    if not path.exists():
        return None
    values = read_json(path)
    if (version := values.get("format_version")) != NOTES_VERSION:
        raise UserError(
            f"{path} has format {version!r}, and this moediff reads {NOTES_VERSION}. Upgrade moediff."
        )
    if isinstance(usage := values.get("usage"), dict) and isinstance(usage.get("vae"), dict):
        usage["vae"] = NO_LATENT_STATISTICS | usage["vae"]  # The first release applied no latent statistics.
    try:
        notes = validate(ExportNotes, values)
    except UserError as error:
        raise UserError(f"In {path}: {error}") from None
    own = _with_own_encoders(notes.usage, folder, origin)
    stored = StoredModel(origin, network, read, own, notes.weights, notes.step, notes.class_names)
    try:
        return (
            replace(stored, constants=load_file(folder / CONSTANTS_FILE)) if notes.has_constants else stored
        )
    except (OSError, SafetensorError) as error:
        raise UserError(f"The export in {folder} is damaged: cannot read {CONSTANTS_FILE}.") from error


def _with_own_encoders(usage: Usage, folder: Path, origin: str) -> Usage:
    """Point `usage` at the pipeline's own copies of the VAE and the text encoder."""
    changes = {"vae": {"path": origin, "subfolder": "vae"}, "text_encoder": {"path": origin}}
    return usage.model_copy(
        update={
            name: section.model_copy(update=change)
            for name, change in changes.items()
            if (section := getattr(usage, name)) and (folder / name).is_dir()
        }
    )
