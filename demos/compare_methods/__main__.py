"""The published ProMoE recipe, each faster method alone, and their best combination, on Fashion-MNIST.

It is sized for three to four hours on two cores. Repeat the command to resume.
"""

import argparse
import sys

from demos.compare_methods.results import Results
from demos.compare_methods.training import Study
from demos.digits import RUNS
from moediff.distributed.device import processor_name
from moediff.errors import UserError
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


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m demos.compare_methods", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="two steps and a few samples, to check it")
    try:
        compare(QUICK if parser.parse_args().quick else Study())
    except UserError as error:
        print(error, file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
