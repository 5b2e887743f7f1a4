"""`moediff export`: a trained model as a diffusers folder, or its adapter alone, with a model card."""

import logging
from dataclasses import replace
from pathlib import Path

import torch

from moediff.checkpoint.folders import find_checkpoint, list_checkpoints
from moediff.checkpoint.manifest import MANIFEST_FILE, RunState, read_manifest
from moediff.convert.downloading import model_folder
from moediff.convert.export_notes import write_network, write_notes
from moediff.convert.model_card.card import write_adapter_card, write_model_card
from moediff.errors import UserError
from moediff.families.base.stored import StoredModel, WeightsName
from moediff.hub import open_repository
from moediff.inference.loading import OpenOptions, is_export, open_model
from moediff.inference.pipeline import pipeline_of
from moediff.inference.prompt_pipeline import write_prompt_pipeline
from moediff.output_folders import new_folder

logger = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def export(
    run: str | Path,
    out: Path,
    weights: WeightsName | None,
    kind: str,
    options: OpenOptions,
    dtype: str = "fp32",
) -> None:
    """`kind` is the `--format`. `out` appears whole or not at all."""
    is_adapter = kind in ("peft", "kohya")
    if is_adapter and dtype != "fp32":
        raise UserError(f"--format {kind} writes an adapter, which stays in fp32. Leave out --dtype.")
    with new_folder(out) as draft:
        if is_adapter:
            _export_adapter(model_folder(run), draft, weights, kind, options)
        else:
            stored = replace(open_model(run, weights, options), save_dtype=DTYPES[dtype])
            write_export(stored, draft, kind)
            write_model_card(stored, _run_behind(stored), draft)


def _export_adapter(
    run: Path, folder: Path, weights: WeightsName | None, kind: str, options: OpenOptions
) -> None:
    # peft is slow to import.
    from moediff.convert.lora.writing import write_kohya, write_peft
    from moediff.inference.adapter_export import trained_adapter

    adapter = trained_adapter(run, weights, options)
    (write_peft if kind == "peft" else write_kohya)(adapter, folder)
    write_adapter_card(adapter, _run_behind(adapter.stored), folder)


def _run_behind(stored: StoredModel) -> RunState | None:
    """What the model's checkpoint records. An export or a pipeline has none."""
    folder = open_repository(stored.origin, local_files_only=True).folder
    has_checkpoint = (folder / MANIFEST_FILE).exists() or list_checkpoints(folder)
    return read_manifest(find_checkpoint(folder)).run if has_checkpoint and not is_export(folder) else None


def write_export(stored: StoredModel, folder: Path, kind: str) -> None:
    network = stored.network
    if exporter := network.exporters().get(kind):
        exporter(stored, folder)
        if stored.usage.sample.guidance_interval and stored.usage.sample.guidance != 1:
            logger.warning("diffusers' pipeline has no guidance interval, and guides at every noise level.")
        if kind == "pipeline":
            write_notes(stored, folder)
    elif kind == "pipeline" and network.uses_moediff_pipeline and network.condition == "text":
        write_prompt_pipeline(stored, folder)
    elif kind == "pipeline" and network.uses_moediff_pipeline:
        pipeline_of(stored, is_for_saving=True).save_pretrained(folder)
    elif kind in ("pipeline", "model"):  # A user's own network has no pipeline.
        write_network(stored, folder)
    else:
        raise UserError(
            f"{stored.origin} holds a {network.class_name}, which has no format {kind}. Leave out --format."
        )
