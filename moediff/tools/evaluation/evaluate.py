"""Scoring several sets of samples against one reference."""

from collections.abc import Callable, Sequence
from pathlib import Path

from moediff.config.schema import FeaturesName
from moediff.distributed.device import default_device
from moediff.files import prepare_out_file
from moediff.tools.evaluation.choice import open_network
from moediff.tools.evaluation.inputs import open_inputs
from moediff.tools.evaluation.report import Report
from moediff.tools.evaluation.scoring import compare, summarise, summarise_reference


def evaluate(
    sample_paths: Sequence[Path],
    reference_path: Path,
    features: FeaturesName,
    model: str | None,
    out: Path | None,
    show: Callable[[str], None],
    input_size: int | None = None,
) -> None:
    """Score each set, and pass the table to `show`. If a set fails, the earlier scores are still output."""
    if out is not None:
        prepare_out_file(out, ".json")
    sets, reference_images = open_inputs(sample_paths, reference_path)
    network = open_network(features, model, input_size, default_device())
    reference = summarise_reference(reference_images, network)
    report = Report(network, reference)
    try:
        for images in sets:
            samples = summarise(images, network)
            report.add(samples, compare(samples, reference, network))
            if out is not None:
                report.write(out)
    finally:
        if report.results:
            show(report.table())
