"""What the demos on scikit-learn's digits share: their runs, their samples and two scores."""

import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.svm import SVC

from moediff.inference.generation import image_maker_of, with_overrides
from moediff.inference.loading import open_model
from moediff.tools.evaluation.statistics import Gaussian, frechet_distance

RUNS = Path("runs")
FULL_INK = 16  # The real digits' pixels run from 0 to this.


def moediff(*arguments: object) -> None:
    """Run a command in a process of its own. If it fails, so does the demo."""
    print("$ moediff", *arguments, flush=True)
    if status := subprocess.run([sys.executable, "-m", "moediff", *map(str, arguments)]).returncode:
        sys.exit(status)


def is_finished(run: Path) -> bool:
    return (run / "status").exists() and (run / "status").read_text().strip() == "finished"


def trained(config: str, *overrides: str) -> Path:
    """The folder runs/<config> of a bundled config, which is trained or resumed unless it has finished."""
    run = RUNS / config
    if not is_finished(run):
        moediff("train", "--config", config, f"output_dir={run}", *overrides)
    return run


def draw(run: Path, count: int, seed: int = 0, **settings: Any) -> tuple[np.ndarray, np.ndarray]:
    """The images, uint8 [N, H, W, C], and labels of `moediff sample`. `settings` are `sample` keys."""
    stored = open_model(run)
    maker = image_maker_of(stored, stored.load(), torch.device("cpu"))
    maker = replace(maker, settings=with_overrides(maker.settings, settings))
    size = maker.settings.batch_size
    batches = [range(start, min(start + size, count)) for start in range(0, count, size)]
    images = np.concatenate([maker.numbered_images(seed, numbers) for numbers in batches])
    return images, np.array(maker.labels(seed, range(count)))


def read_digits(images: np.ndarray) -> np.ndarray:
    """The digit that an SVM, fitted on the real ones, sees in each image."""
    return _classifier().predict(_pixels(images))


def share_followed(images: np.ndarray, labels: np.ndarray) -> float:
    return float((read_digits(images) == labels).mean())


def distance_to_real(images: np.ndarray) -> float:
    """The Fréchet distance to the 1,797 real digits, on the 64 pixels from 0 to 16."""
    return frechet_distance(fitted_gaussian(_pixels(images)), fitted_gaussian(load_digits().data))


@cache
def _classifier() -> SVC:
    digits = load_digits()
    return SVC(gamma=0.001).fit(digits.data, digits.target)


def _pixels(images: np.ndarray) -> np.ndarray:
    return images.reshape(len(images), 64) / 255 * FULL_INK


def fitted_gaussian(pixels: np.ndarray) -> Gaussian:
    rows = torch.from_numpy(pixels)
    return Gaussian(rows.mean(0), rows.T.cov())
