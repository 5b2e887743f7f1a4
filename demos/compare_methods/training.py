"""The runs of the comparison, and their order. Each is one `moediff train` on one core."""

import json
import struct
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from demos.comparing import CORES, train_on_one_core
from demos.digits import RUNS
from moediff.config.loading import load_config
from moediff.data.formats.idx import UNSIGNED_BYTE, read_idx
from moediff.files import replacing
from moediff.recipes.denoise.presets import PretrainConfig

PUBLISHED, FAST = "published", "fast"
CONFIGS = {PUBLISHED: "compare_methods", FAST: "fashion_mnist_fast"}
TEACHER = "teacher: facebook/dinov2-small"
SHORT = "train.steps=1000"  # A method alone trains for a third of the published recipe's steps.
# What each method adds to the published recipe.
METHODS = {
    "rms_norm": "model.norm=rms_norm",
    "rope": "model.rope=true",
    "qk_norm": "model.qk_norm=rms",
    "swiglu": "model.mlp=swiglu",
    "direction": "objective={kind: flow, direction_loss: 1, direction_over: sample}",
    "shift": "objective={kind: flow, shift: 0.5}",
    "beta2": "optimizer.betas=[0.9, 0.95]",
    "muon": "optimizer.name=muon",
    "tread": "tread={first_block: 1, last_block: 6, stop_step: 800}",
    "repa": f"repa={{{TEACHER}, block: 2, projector_width: 128}}",
    "irepa": f"repa={{{TEACHER}, block: 2, variant: irepa}}",
}


class Score(NamedTuple):
    step: int
    distance: float
    flops: float
    flops_with_teacher: float


class Run(NamedTuple):
    recipe: str  # A key of CONFIGS or of METHODS.
    lr: float
    seed: int = 0

    def __str__(self) -> str:
        return f"{self.recipe}-lr{self.lr:g}-seed{self.seed}"


@dataclass(frozen=True)
class Study:
    folder: Path = RUNS / "compare_methods"
    images: int = 20_000  # The teacher costs as much for an image as 16 training passes, so these are reused.
    rates: tuple[float, ...] = (6e-3, 1.2e-2, 2.4e-2)
    seeds: int = 3
    overrides: tuple[str, ...] = ()

    def settings(self, run: Run) -> tuple[str, list[str]]:
        """The config's name and its overrides."""
        name = CONFIGS.get(run.recipe, CONFIGS[PUBLISHED])
        method = (METHODS[run.recipe], SHORT) if run.recipe in METHODS else ()
        settings = [*method, *self.overrides]
        if load_config(PretrainConfig, name, settings).repa:
            settings.append(f"repa.feature_cache={self.folder / 'teacher_features.sqlite'}")
        return name, [
            *settings,
            f"data.path={self.folder / 'data'}",
            f"eval.statistics={self.folder / 'reference.safetensors'}",
            f"optimizer.lr={run.lr}",
            f"seed={run.seed}",
        ]

    def write_data(self) -> None:
        """The first `images` of the training set."""
        source = Path(str(load_config(PretrainConfig, CONFIGS[PUBLISHED], []).data.path))
        (self.folder / "data").mkdir(parents=True, exist_ok=True)
        for name, dimensions in ("train-images-idx3-ubyte", 3), ("train-labels-idx1-ubyte", 1):
            values = read_idx(source / f"{name}.gz", dimensions)[: self.images]
            header = struct.pack(f">4B{dimensions}I", 0, 0, UNSIGNED_BYTE, dimensions, *values.shape)
            with replacing(self.folder / "data" / name) as draft:
                draft.write_bytes(header + values.tobytes())

    def train(self, run: Run) -> None:
        """A finished run is started too, so that one with other settings is refused."""
        name, settings = self.settings(run)
        train_on_one_core(self.folder / str(run), name, *settings)

    def train_together(self, runs: Iterable[Run]) -> None:
        with ThreadPoolExecutor(CORES) as pool:
            list(pool.map(self.train, runs))

    def scores(self, run: Run) -> list[Score]:
        rows = map(json.loads, (self.folder / str(run) / "metrics.jsonl").read_text().splitlines())
        return [
            Score(row["step"], row["eval/frechet_distance"], flops, flops + row["compute/teacher_flops"])
            for row in rows
            if "eval/frechet_distance" in row
            for flops in [row["compute/model_flops"]]
        ]

    def train_all(self) -> tuple[dict[str, float], list[Run]]:
        """The best rate of each of the two recipes, and all runs. Single methods get the published one's."""
        self.write_data()
        sweep = [Run(recipe, lr) for recipe in CONFIGS for lr in self.rates]
        self.train_together(sweep)
        best = {
            recipe: min(self.rates, key=lambda lr: self.scores(Run(recipe, lr))[-1].distance)
            for recipe in CONFIGS
        }
        rest = [Run(recipe, best[recipe], seed) for seed in range(1, self.seeds) for recipe in CONFIGS]
        rest += [Run(method, best[PUBLISHED]) for method in METHODS]
        self.train_together(rest)
        return best, sweep + rest
