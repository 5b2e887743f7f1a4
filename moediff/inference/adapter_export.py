"""A LoRA run's adapter, ready to be written. It needs none of the base's weights."""

from dataclasses import replace
from pathlib import Path

from moediff.checkpoint.folders import find_checkpoint
from moediff.checkpoint.reader import Checkpoint
from moediff.convert.lora.files import AdapterNotes, is_adapter
from moediff.convert.lora.writing import EXPORT_MERGED, TrainedAdapter
from moediff.errors import UserError
from moediff.families.base.stored import WeightsName
from moediff.inference.loading import OpenOptions, checkpoint_model, is_export, open_base
from moediff.inference.merged_lora import checked_settings


def trained_adapter(run: Path, weights: WeightsName | None, options: OpenOptions) -> TrainedAdapter:
    checkpoint = None if is_export(run) or is_adapter(run) else Checkpoint(find_checkpoint(run).resolve())
    if checkpoint is None or not checkpoint.run.config.get("lora"):
        raise UserError(f"{run} is no LoRA run, so it has no adapter to export alone. Leave out --format.")
    if checkpoint.run.has_new_classes:
        raise UserError(
            f"{run} has its own classes, and an adapter's file has no place for their label table.\n"
            f"{EXPORT_MERGED}"
        )
    stored = checkpoint_model(checkpoint, weights, options.trust_code)
    settings, targets = checked_settings(checkpoint, stored.network)
    notes = AdapterNotes.of_run(checkpoint.run.config)
    if options.base:
        notes = replace(notes, base=open_base(checkpoint, options).origin)
    return TrainedAdapter(stored, targets, settings, notes)
