"""A trained model as a diffusers pipeline folder."""

from pathlib import Path

from moediff.convert.export_notes import write_network
from moediff.errors import UserError
from moediff.families.base.stored import WeightsName
from moediff.families.dit.diffusers_pipeline import to_stock_pipeline
from moediff.inference.loading import Moved, open_model
from moediff.inference.pipeline import pipeline_of
from moediff.output_folders import new_folder


def export(run: Path, out: Path, weights: WeightsName | None, kind: str, moved: Moved) -> None:
    """`out` appears whole or not at all."""
    with new_folder(out) as draft:
        _write(run, draft, weights, kind, moved)


def _write(run: Path, folder: Path, weights: WeightsName | None, kind: str, moved: Moved) -> None:
    if kind == "peft":
        from moediff.inference.lora_runs import write_peft_folder  # Each of these is slow to import.

        return write_peft_folder(run, weights, moved, folder)
    stored = open_model(run, weights, moved)
    if kind == "model":
        return write_network(stored, folder)
    if stored.network.dit:
        pipeline = pipeline_of(stored)
        return (to_stock_pipeline(pipeline) if kind == "dit" else pipeline).save_pretrained(folder)
    if kind == "dit":
        raise UserError(f"{run} holds a {stored.network.class_name}, not a DiT. Leave out --format.")
    if stored.network.family.condition == "text":
        from moediff.families.base.text_pipeline import write_text_pipeline

        return write_text_pipeline(stored, folder)
    from moediff.families.unet.diffusers_pipeline import write_unet_pipeline

    return write_unet_pipeline(stored, folder)
