"""What the two comparisons share: their command line, and runs that train side by side."""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from demos.digits import is_finished
from moediff.errors import UserError

CORES = 2


def train_on_one_core(run: Path, config: str, *overrides: str) -> None:
    """Quietly, so that threads can train several runs side by side."""
    # A single write keeps the threads' lines apart.
    print(f"Training {run.name}; see {run / 'train.log'}\n", end="", flush=True)
    result = subprocess.run(
        [sys.executable, "-m", "moediff", "train", "--config", config, f"output_dir={run}", *overrides],
        env=os.environ | {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"},
        capture_output=True,
        text=True,
    )
    if result.returncode or not is_finished(run):
        raise UserError(f"{(result.stdout + result.stderr)[-2000:]}\n{run.name} did not finish.")


def run_command(name: str, description: str | None, compare: Callable[[bool], None]) -> int:
    """The exit status of `python -m demos.<name>`. `compare` is told whether `--quick` was given."""
    parser = argparse.ArgumentParser(prog=f"python -m demos.{name}", description=description)
    parser.add_argument("--quick", action="store_true", help="two steps and a few samples, to check it")
    try:
        compare(parser.parse_args().quick)
    except UserError as error:
        print(error, file=sys.stderr)
        return 2
    return 0
