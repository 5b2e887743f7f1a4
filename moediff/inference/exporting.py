"""`moediff export`: a trained model as a diffusers folder."""

from pathlib import Path

from moediff.convert.downloading import model_folder
from moediff.convert.export_notes import write_network, write_notes
from moediff.errors import UserError
from moediff.families.base.stored import StoredModel, WeightsName
from moediff.inference.loading import OpenOptions, open_model
from moediff.inference.pipeline import pipeline_of
from moediff.output_folders import new_folder


def export(run: str | Path, out: Path, weights: WeightsName | None, kind: str, options: OpenOptions) -> None:
    """`kind` is the `--format`. `out` appears whole or not at all."""
    with new_folder(out) as draft:
        if kind == "peft":
            from moediff.inference.peft_export import write_peft_folder  # peft is slow to import.

            write_peft_folder(model_folder(run), weights, options, draft)
        else:
            write_export(open_model(run, weights, options), draft, kind)


def write_export(stored: StoredModel, folder: Path, kind: str) -> None:
    network = stored.network
    if exporter := network.exporters().get(kind):
        exporter(stored, folder)
        if kind == "pipeline":
            write_notes(stored, folder)
    elif kind == "pipeline" and network.uses_moediff_pipeline:
        pipeline_of(stored).save_pretrained(folder)
    elif kind in ("pipeline", "model"):  # A user's own network has no pipeline.
        write_network(stored, folder)
    else:
        raise UserError(
            f"{stored.origin} holds a {network.class_name}, which has no format {kind}. Leave out --format."
        )
