"""The published ProMoE recipe, each faster method alone, and their best combination, on Fashion-MNIST.

It takes about two hours on two cores. Repeat the command to resume.
"""

import sys

from demos.compare_methods.results import Results
from demos.compare_methods.training import Study
from demos.comparing import run_command
from demos.digits import RUNS
from moediff.distributed.device import processor_name
from moediff.files import write_json

FEW = (
    "train={steps: 2, global_batch_size: 4}",
    "eval={every: 1, samples: 8, steps: 1, batch_size: 8, reference_samples: 16}",
)
QUICK = Study(RUNS / "compare_methods_quick", images=64, rates=(1e-3, 2e-3), seeds=2, overrides=FEW)


def compare(study: Study) -> None:
    rates, runs = study.train_all()
    curves = {run: study.scores(run) for run in runs}
    scores = {str(run): [score._asdict() for score in curve] for run, curve in curves.items()}
    method = {"format_version": 1, "hardware": processor_name(), "learning_rates": rates}
    write_json(study.folder / "results.json", method | {"scores": scores})
    results = Results(curves, rates)
    results.chart().savefig(study.folder / "chart.png", dpi=110)
    print("", *results.table(), "", results.verdict(), sep="\n")
    print(f"Wrote results.json and chart.png to {study.folder}.")


if __name__ == "__main__":
    sys.exit(run_command("compare_methods", __doc__, lambda quick: compare(QUICK if quick else Study())))
