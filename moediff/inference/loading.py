"""Opening a run, a checkpoint, an export or a diffusers pipeline, without DeepSpeed or a process group."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from moediff.checkpoint.folders import find_checkpoint, list_checkpoints
from moediff.checkpoint.manifest import NO_LATENT_STATISTICS
from moediff.checkpoint.reader import Checkpoint
from moediff.config.dotted import UntrustedCodeError
from moediff.config.section import validate
from moediff.convert.diffusers_folder import (
    index_in,
    is_diffusers_folder,
    open_component,
    open_denoiser,
    open_pipeline,
)
from moediff.convert.downloading import fetch_model
from moediff.convert.export_notes import NOTES_FILE, noted_code_folders
from moediff.convert.lora.files import NO_BASE, AdapterFile, adapter_file_in
from moediff.data.config import VaeConfig
from moediff.errors import UserError
from moediff.families.base.family import Family
from moediff.families.base.recipe_model import RecipeModel
from moediff.families.base.stored import StoredModel, Usage, WeightsName
from moediff.families.registry import stored_network
from moediff.files import located
from moediff.hub import is_hub_name, is_pinned_as, open_repository, with_revision
from moediff.models.extra_losses import PREFIX as EXTRA_LOSSES

EXPORT_FORMAT_VERSION = 1
OWN_PIPELINE = "MoEDiffPipeline"


@dataclass(frozen=True)
class OpenOptions:
    """Where the parts that a run refers to are now, if they have moved, and whether its code is trusted."""

    vae: str | None = None
    text_encoder: str | None = None
    base: str | None = None
    trust_code: bool = False


DEFAULT_OPTIONS = OpenOptions()


def load_model(
    path: str | os.PathLike[str],
    weights: WeightsName = "ema",
    *,
    base: str | os.PathLike[str] | None = None,
    trust_code: bool = False,
    revision: str | None = None,
) -> Any:
    """The model of a run, a checkpoint or an export: whole, on the CPU, in fp32 and in eval mode.

    A string that is no path here may name a model on the Hugging Face Hub, as `org/name` or
    `org/name@revision`. `revision` is another way to give its branch, tag or commit.
    `weights` picks the moving average (`"ema"`) or the weights that the optimizer trains (`"live"`).
    A LoRA comes merged into its base. `base` says where that is now, if it has moved.
    A model that needs classes from outside moediff imports them only with `trust_code=True`.
    """
    if weights not in ("ema", "live"):
        raise UserError(f"weights should be 'ema' or 'live', not {weights!r}.")
    options = OpenOptions(base=None if base is None else str(base), trust_code=trust_code)
    source = with_revision(path, revision)
    repository = open_repository(source)
    fetch_model(repository)
    if is_export(repository.folder) and not _is_ours(repository.folder):  # Its scheduler does not matter.
        network, read = open_denoiser(repository.folder, trust_code)
        return StoredModel(repository.origin, network, read, Usage()).load()
    return open_model(repository.origin if is_hub_name(source) else source, weights, options).load()


def open_model(
    source: str | Path, weights: WeightsName | None = None, options: OpenOptions = DEFAULT_OPTIONS
) -> StoredModel:
    """A string may also name a model on the Hub. Without `weights`, the run's `sample.weights` decide."""
    repository = open_repository(source)
    fetch_model(repository, *["*.py"] * options.trust_code)
    path = repository.folder
    if adapter := adapter_file_in(repository):
        stored = _open_adapter(adapter, repository.origin, options)
    elif is_export(path):
        stored = _open_export(path.resolve(), repository.origin, weights, options.trust_code)
    else:
        stored = _open_checkpoint(Checkpoint(find_checkpoint(path).resolve()), weights, options)
        if is_hub_name(repository.origin):
            stored = replace(stored, origin=repository.origin)
    return with_moved_parts(stored, options)


def open_base(checkpoint: Checkpoint, options: OpenOptions = DEFAULT_OPTIONS) -> StoredModel:
    """The model that the adapters in `checkpoint` were trained on."""
    recorded = checkpoint.run.config["base"]
    cure = "Say where it is now with --base."
    try:
        base = open_model(
            options.base or recorded["path"], recorded["weights"], OpenOptions(trust_code=options.trust_code)
        )
    except UntrustedCodeError:
        raise
    except UserError as error:
        raise UserError(f"Cannot open the base of {checkpoint.folder}. {error}\n{cure}") from error
    if base.checksum != recorded["checksum"]:
        raise UserError(
            f"{base.origin} is not the base of {checkpoint.folder}: its checksum is {base.checksum}, "
            f"not {recorded['checksum']}.\n{cure}"
        )
    architecture = dict(checkpoint.run.architecture)
    if checkpoint.run.has_new_classes:
        del architecture["num_classes"]
    if changes := base.network.changes_since(architecture):
        raise UserError(
            f"{base.origin} is not the base of {checkpoint.folder}: {'; '.join(changes)}.\n{cure}"
        )
    return base


def checkpoint_model(
    checkpoint: Checkpoint, weights: WeightsName | None, trust_code: bool = False
) -> StoredModel:
    """What a checkpoint holds by itself. For an adapter's, `read` gives only the adapter."""
    return replace(described_model(checkpoint, weights, trust_code), constants=checkpoint.constants())


def described_model(checkpoint: Checkpoint, weights: WeightsName | None, trust_code: bool) -> StoredModel:
    """The checkpoint's model without its constants, so that only the manifest is read."""
    run = checkpoint.run
    usage = validate(Usage, {key: run.config[key] for key in Usage.model_fields if run.config.get(key)})
    chosen = weights or usage.sample.weights
    return StoredModel(
        origin=str(checkpoint.folder),
        network=_network_of(checkpoint, trust_code),
        read=lambda name, start, stop: checkpoint.read(stored_key(checkpoint, name, chosen), start, stop),
        usage=usage,
        weights=chosen,
        step=run.progress.step,
        class_names=run.class_names,
    )


def _network_of(checkpoint: Checkpoint, trust_code: bool) -> Family:
    run = checkpoint.run
    # For a user's recipe, the first release stored no architecture beside the config.
    is_in_config = not run.architecture and run.model_class == f"{run.config.get('recipe')}.model"
    architecture = RecipeModel.of_config(run.config).architecture if is_in_config else run.architecture
    folders = checkpoint.folder.parent.parent, *run.config.get("code_folders", ())
    return stored_network(run.model_class, architecture, checkpoint.folder, trust_code, *folders)


def is_export(path: Path) -> bool:
    return is_diffusers_folder(path) and not list_checkpoints(path)


def _is_ours(export: Path) -> bool:
    is_own_pipeline = index_in(export).get("_class_name") == OWN_PIPELINE
    return is_own_pipeline or (export / NOTES_FILE).exists()


def check_export_version(version: object) -> None:
    if version != EXPORT_FORMAT_VERSION:
        raise UserError(
            f"This export has format {version}, and this moediff reads {EXPORT_FORMAT_VERSION}. "
            "Upgrade moediff."
        )


def with_moved_parts(stored: StoredModel, options: OpenOptions) -> StoredModel:
    usage = stored.usage
    for name, title, change in (("vae", "VAE", {"subfolder": None}), ("text_encoder", "text encoder", {})):
        if (path := getattr(options, name)) is None:
            continue
        section = VaeConfig() if name == "vae" and stored.lacks_vae else getattr(usage, name)
        if section is None:
            raise UserError(f"{stored.origin} needs no {title}. Leave out --{name.replace('_', '-')}.")
        usage = usage.model_copy(update={name: section.model_copy(update={"path": path, **change})})
    return replace(stored, usage=usage)


def _open_adapter(file: AdapterFile, origin: str, options: OpenOptions) -> StoredModel:
    """An adapter's files stand for their base with the adapter merged into it."""
    from moediff.inference.stored_adapter import merged_file  # peft is slow to import.

    notes, how = file.notes, "with --base, or as base.path with recipe=lora"
    source = options.base or notes.base
    if source is None or is_pinned_as(located(source), origin):
        raise UserError(f"{origin} {NO_BASE.format(how=how)}")
    try:
        base = open_model(source, notes.base_weights, OpenOptions(trust_code=options.trust_code))
    except UntrustedCodeError:
        raise
    except UserError as error:
        raise UserError(f"Cannot open the base of the adapter {origin}. {error}\nGive it {how}.") from error
    return merged_file(file, base, origin)


def _open_checkpoint(
    checkpoint: Checkpoint, weights: WeightsName | None, options: OpenOptions
) -> StoredModel:
    config = checkpoint.run.config
    stored = checkpoint_model(checkpoint, weights, options.trust_code)
    if config.get("adapters"):
        raise UserError(
            f"{checkpoint.folder} holds conditional adapters, which cannot be merged into a model. "
            "Use it with `moediff sample --condition`."
        )
    if config.get("lora"):
        from moediff.inference.merged_lora import merged_model  # peft is slow to import.

        return merged_model(open_base(checkpoint, options), stored, checkpoint)
    if options.base is not None:
        raise UserError(f"{checkpoint.folder} holds a whole model, and needs no base. Leave out --base.")
    checkpoint.require_tensors(stored.shapes, stored.network.trained_names(), apart=EXTRA_LOSSES)
    return replace(stored, read=stored.network.checkpoint_reader(stored.read))


def stored_key(checkpoint: Checkpoint, name: str, weights: WeightsName) -> str:
    """The key of a tensor in `checkpoint`. Only trained tensors have an EMA; the others have one copy."""
    return f"ema/{name}" if weights == "ema" and f"ema/{name}" in checkpoint.tensors else f"weights/{name}"


def _open_export(folder: Path, origin: str, weights: WeightsName | None, trust_code: bool) -> StoredModel:
    index = index_in(folder)
    is_ours = index.get("_class_name") == OWN_PIPELINE
    stored = (
        _open_own_pipeline(folder, origin, index, trust_code)
        if is_ours
        else open_pipeline(folder, origin, trust_code)
    )
    # A pipeline from elsewhere has one set of weights, which serves as both `ema` and `live`.
    if (is_ours or stored.step) and weights not in (None, stored.weights):
        raise UserError(f"{origin} holds only the {stored.weights} weights. Ask for those.")
    return stored


def _open_own_pipeline(folder: Path, origin: str, index: dict[str, Any], trust_code: bool) -> StoredModel:
    check_export_version(index.get("format_version"))
    place = {"path": origin, "subfolder": "vae"} if is_hub_name(origin) else {"path": str(folder / "vae")}
    vae = place if index["vae"][0] else None
    if vae and not index.get("uses_latent_statistics"):
        vae |= NO_LATENT_STATISTICS
    names = index["id2label"]
    return StoredModel(
        origin,
        *open_component(folder / "transformer", trust_code, folder, *noted_code_folders(folder)),
        validate(Usage, {"objective": index["objective"], "sample": index["sample"], "vae": vae}),
        weights=index["weights"],
        step=index["step"],
        class_names=[names[label] for label in sorted(names, key=int)] or None,
    )
