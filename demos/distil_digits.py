"""Distil a model of the digits, and compare the student with its teacher at 2 and 4 steps.

python -m demos.distil_digits pixart|promoe
"""

import argparse
import sys
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from demos.digits import distance_to_real, draw, share_followed, trained
from moediff.config.loading import read_yaml
from moediff.diffusion.config import DdpmConfig
from moediff.inference.loading import open_model

CONFIGS = {"pixart": ("pixart_digits", "pixart_lcm_digits"), "promoe": ("digits", "digits_lcm")}
STEPS = (2, 4)
SAMPLES = 2000
LEAST_FOLLOWED = 0.9
SHOWN = 20


class Score(NamedTuple):
    name: str
    distance: float
    followed: float
    images: np.ndarray


def score(role: str, run: Path, seed: int, **settings: Any) -> Score:
    images, labels = draw(run, SAMPLES, seed, **settings)
    name = ", ".join([role, *(f"{key} {value}" for key, value in settings.items())])
    result = Score(name, distance_to_real(images), share_followed(images, labels), images[:SHOWN])
    print(f"{name:<66} distance {result.distance:6.1f}  followed {result.followed:6.1%}", flush=True)
    return result


def best_of_teacher(run: Path, seed: int, steps: int, distilled_guidance: float) -> Score:
    solvers = [{"solver": "euler"}]
    if isinstance(open_model(run).usage.objective, DdpmConfig):
        solvers = [{"solver": "ddim", "spacing": spacing} for spacing in ("even", "leading", "trailing")]
    scores = [
        score("teacher", run, seed, steps=steps, guidance=guidance, **solver)
        for guidance, solver in product((1, distilled_guidance), solvers)
    ]
    return min(scores, key=lambda each: each.distance)


def save_image(scores: list[Score], path: Path) -> None:
    figure = Figure(figsize=(8, 0.7 * len(scores)), layout="constrained")
    for axes, each in zip(figure.subplots(len(scores)), scores, strict=True):
        spaced = np.pad(each.images[..., 0], ((0, 0), (0, 0), (0, 1)))
        axes.imshow(np.hstack(list(spaced)), cmap="gray", vmin=0, vmax=255, interpolation="nearest")
        axes.set_title(each.name, loc="left", fontsize=9)
        axes.set_axis_off()
    figure.savefig(path, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("teacher", choices=CONFIGS)
    parser.add_argument("--seed", type=int, default=0, help="the seed of the samples")
    arguments = parser.parse_args()
    teacher, student = map(trained, CONFIGS[arguments.teacher])
    guidance = read_yaml(str(student / "config.yaml"))[1]["lcm"]["guidance"]

    pairs = [
        (
            best_of_teacher(teacher, arguments.seed, steps, guidance),
            score("student", student, arguments.seed, steps=steps),
        )
        for steps in STEPS
    ]
    save_image([each for pair in pairs for each in pair], student / "comparison.png")
    print(f"Image: {student / 'comparison.png'}")

    misses = [new.name for old, new in pairs if new.distance >= old.distance or new.followed < LEAST_FOLLOWED]
    for name in misses:
        print(f"Missed: {name} must beat its teacher, and follow {LEAST_FOLLOWED:.0%} of its prompts.")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
