"""Opening a trained adapter on a base: a LoRA run, or files of peft, diffusers or kohya's trainer."""

import logging
from dataclasses import replace
from pathlib import Path

from moediff.adapters.lora.stored import StoredAdapter
from moediff.adapters.lora.targets import find_targets
from moediff.adapters.lora.weights import initial_weights, merged_weights
from moediff.checkpoint.folders import find_checkpoint
from moediff.checkpoint.reader import Checkpoint
from moediff.config.section import validate
from moediff.convert.downloading import model_folder
from moediff.convert.lora.files import AdapterFile, AdapterNotes, find_adapter_file
from moediff.convert.lora.reading import read_adapter_file
from moediff.data.config import TextEncoderConfig
from moediff.diffusion.config import SampleConfig
from moediff.errors import DamagedCheckpointError, UserError
from moediff.families.base.family import Family
from moediff.families.base.stored import StoredModel, WeightsName
from moediff.inference.merged_lora import checked_settings

logger = logging.getLogger(__name__)


def open_adapter(
    source: str, network: Family, weights: WeightsName | None
) -> tuple[StoredAdapter, AdapterNotes]:
    """`weights` chooses between a run's two sets. A file has only one."""
    if file := find_adapter_file(source):
        return read_adapter_file(file, network), file.notes
    return _of_run(model_folder(source), network, weights)


def merged_file(file: AdapterFile, base: StoredModel, origin: str) -> StoredModel:
    """The base with the adapter merged into it, and with the sampling settings of the adapter's run."""
    adapter, model = read_adapter_file(file, base.network), base.network.build()
    warn_of_other_base(adapter, file.notes, base)
    settings = adapter.settings_for(model, {})
    targets = find_targets(model, settings.targets)
    factors = adapter.weights(initial_weights(base.read, targets, settings, seed=0), targets, settings)
    sample = validate(SampleConfig, file.notes.sample) if file.notes.sample else base.usage.sample
    encoder = base.usage.text_encoder
    if encoder and file.notes.text_encoder:
        encoder = validate(TextEncoderConfig, encoder.model_dump() | dict(file.notes.text_encoder))
    return replace(
        base,
        origin=origin,
        step=0,
        read=merged_weights(base.read, factors, targets, settings),
        usage=base.usage.model_copy(update={"sample": sample, "text_encoder": encoder}),
    )


def _of_run(run: Path, network: Family, weights: WeightsName | None) -> tuple[StoredAdapter, AdapterNotes]:
    checkpoint = Checkpoint(find_checkpoint(run).resolve())
    config = checkpoint.run.config
    if not config.get("lora"):
        raise UserError(f"{run} is no LoRA run. To adapt this model, give it as base.path alone.")
    if checkpoint.run.has_new_classes:
        raise UserError(
            f"{run} has its own classes, which the base lacks.\n"
            "Give it as base.path alone, to adapt its merged model. To extend it, raise its train.steps."
        )
    try:
        settings, targets = checked_settings(checkpoint, network)
    except DamagedCheckpointError:
        raise
    except UserError as error:
        raise UserError(
            f"The adapters of {checkpoint.folder} do not fit this {network.class_name}.\n"
            f"Give the base that they were trained on, {config['base']['path']}."
        ) from error
    has_average = any(key.startswith("ema/") for key in checkpoint.tensors)
    prefix = "ema" if has_average and (weights or config["sample"]["weights"]) == "ema" else "weights"
    adapter = StoredAdapter.of_run(
        str(checkpoint.folder),
        lambda name, *part: checkpoint.read(f"{prefix}/{name}", *part),
        targets,
        settings,
    )
    return adapter, AdapterNotes.of_run(config)


def warn_of_other_base(adapter: StoredAdapter, notes: AdapterNotes, base: StoredModel) -> None:
    """This is no error, because adapters are often moved to a fine-tuned version of their base."""
    if notes.base_checksum and notes.base_checksum != base.checksum:
        logger.warning(
            "%s was trained on other weights than those of %s, so its effect may differ.",
            adapter.origin,
            base.origin,
        )
