"""The dense DiT and the five MoE families on Fashion-MNIST, at equal active parameters, data and steps.

It is sized for about two hours on two cores. Repeat the command to resume.
"""

import json
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw

from demos.comparing import CORES, run_command, train_on_one_core
from demos.digits import RUNS, draw, fitted_gaussian, is_finished
from demos.upcycle_digits import loss_at_start
from moediff.checkpoint.folders import checkpoint_folder
from moediff.config.loading import load_config
from moediff.data.formats.idx import IdxSource
from moediff.data.grids import make_grid
from moediff.data.source import ModelInput
from moediff.distributed.device import processor_name
from moediff.errors import UserError
from moediff.files import read_json, replacing, write_json
from moediff.inference.generation import image_maker_of
from moediff.inference.loading import open_model
from moediff.kernels.timing import time_interleaved
from moediff.models.dit import DiT, meta_model
from moediff.moe.counting import active_parameters
from moediff.recipes.denoise.presets import PretrainConfig
from moediff.recipes.denoise.recipe import DenoisingRecipe
from moediff.tools.evaluation.statistics import Gaussian, frechet_distance

CONFIG, CPU = "compare_families", torch.device("cpu")
MODELS = {
    "dense": "null",
    "token_choice": "{router: token_choice}",
    "expert_choice": "{router: expert_choice}",
    "diffmoe": "{router: diffmoe, expert_width: 336}",  # Less than 384, to pay for its capacity predictor.
    "promoe_tc": "{router: promoe_tc}",
    "promoe_ec": "{router: promoe_ec}",
}
UPCYCLABLE = MODELS | {"diffmoe": "{router: diffmoe}"}  # Narrowed experts cannot hold the parent's MLP.
PARAMETER_TOLERANCE = 0.01
UPCYCLED = "promoe_tc_upcycled"
RUN_LIST = {  # Each run's model and seed.
    **{name: (name, 0) for name in MODELS},
    "dense_seed_1": ("dense", 1),
    "promoe_tc_seed_1": ("promoe_tc", 1),
    UPCYCLED: ("promoe_tc", 2),  # With its parent's seed it would see the same batches again.
}
IMAGE_SAMPLES = 20


@dataclass(frozen=True)
class Size:
    folder: Path
    samples: int
    timed_rounds: int
    overrides: tuple[str, ...] = ()

    def settings(self, model: str) -> list[str]:
        return [f"model.moe={MODELS[model]}", *self.overrides]

    def config(self, model: str, *overrides: str) -> PretrainConfig:
        return load_config(PretrainConfig, CONFIG, [*self.settings(model), *overrides])


FULL = Size(RUNS / "compare_families", samples=2048, timed_rounds=11)
FEW = ("train={steps: 2, global_batch_size: 4}", "validation.samples=4", "sample={steps: 2, batch_size: 4}")
QUICK = Size(RUNS / "compare_families_quick", IMAGE_SAMPLES, timed_rounds=1, overrides=FEW)


def check_active_parameters(size: Size) -> None:
    counts = {name: active_parameters(meta_model(size.config(name).model)) for name in MODELS}
    if max(counts.values()) > (1 + PARAMETER_TOLERANCE) * min(counts.values()):
        raise UserError(f"The active parameters differ by more than {PARAMETER_TOLERANCE:.0%}: {counts}.")


def bare_step(model: DiT, batch: int) -> Callable[[], None]:
    """Forward, backward and AdamW on random inputs, without the trainer and its data."""
    x, t = torch.randn(batch, *model.settings.sample_shape), 1000 * torch.rand(batch)
    labels = torch.arange(batch) % (model.settings.num_classes + 1)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=0, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        output = model(x, t, labels)
        ((output.sample - x).square().mean() + sum(output.losses.values())).backward()
        optimizer.step()

    return step


def train(size: Size, name: str, steps: int) -> None:
    run, (model, seed), half = size.folder / name, RUN_LIST[name], steps // 2
    if is_finished(run):
        return
    settings = [f"seed={seed}", f"validation.every={half}", *size.settings(model)]
    if name == UPCYCLED:
        settings += [f"train.steps={half}", f"init_from={checkpoint_folder(size.folder / 'dense', half)}"]
    else:
        settings += [f"train.steps={steps}", f"checkpoint.keep_every={half}"]
    train_on_one_core(run, CONFIG, *settings)


def train_all(size: Size, steps: int) -> None:
    queues = [["dense", UPCYCLED], *([name] for name in RUN_LIST if name not in ("dense", UPCYCLED))]

    def train_in_turn(names: list[str]) -> None:
        for name in names:
            train(size, name, steps)

    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(train_in_turn, queues))


def samples_of(run: Path, count: int) -> np.ndarray:
    file = run / "samples.npy"
    if not file.exists():
        print(f"Sampling {run.name}", flush=True)
        with replacing(file) as draft, draft.open("wb") as opened:
            np.save(opened, draw(run, count)[0])
    return np.load(file)


def upcycled_starts(size: Size, step: int) -> dict[str, float]:
    """Each model's held-out loss before its first step. The dense one's is its parent's."""
    file = size.folder / "upcycled_starts.json"
    if not file.exists():
        print("Upcycling the dense model to each family", flush=True)
        start = f"init_from={checkpoint_folder(size.folder / 'dense', step)}", f"seed={RUN_LIST[UPCYCLED][1]}"
        configs = {name: size.config("dense", f"model.moe={moe}", *start) for name, moe in UPCYCLABLE.items()}
        write_json(
            file,
            {name: loss_at_start(DenoisingRecipe.from_config(config)) for name, config in configs.items()},
        )
    return read_json(file)


def gaussian(images: np.ndarray) -> Gaussian:
    return fitted_gaussian(images.reshape(len(images), -1) / 255)


def images_per_second(size: Size) -> dict[str, dict[str, float]]:
    """Each run's training and sampling speed. The runs take turns, since a machine's speed drifts."""
    batch = size.config("dense").train.global_batch_size
    training, sampling = {}, {}
    for name in RUN_LIST:
        stored = open_model(size.folder / name)
        training[name] = bare_step(stored.load(), batch)
        maker = image_maker_of(stored, stored.load(), CPU)
        sampling[name] = partial(maker.numbered_images, 0, range(batch))
    times = {
        "training_images_per_second": time_interleaved(training, 4 * size.timed_rounds, CPU),
        "sampling_images_per_second": time_interleaved(sampling, size.timed_rounds, CPU),
    }
    return {
        name: {key: 1000 * batch / statistics.median(each[name]) for key, each in times.items()}
        for name in RUN_LIST
    }


def measure(size: Size, name: str, images: np.ndarray, real: Gaussian) -> dict[str, Any]:
    run = size.folder / name
    model = meta_model(size.config(RUN_LIST[name][0]).model)
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    return {
        "run": name,
        "parameters": model.num_parameters(),
        "active_parameters": active_parameters(model),
        "held_out_loss": last["held_out/loss"],
        "frechet_distance": frechet_distance(gaussian(images), real),
    }


def table(results: list[dict[str, Any]]) -> str:
    heading = (
        "| Run | Parameters | Active | Held-out loss | Fréchet distance "
        "| Training, images/s | Sampling, images/s |"
    )
    row = "| {} | {:,} | {:,} | {:.4f} | {:.2f} | {:.0f} | {:.1f} |"
    return "\n".join([heading, "| --- " * 7 + "|", *(row.format(*each.values()) for each in results)])


def image(samples: dict[str, np.ndarray]) -> Image.Image:
    """A row for each run, all from the same noise."""
    rows = {name: make_grid(images[:IMAGE_SAMPLES], 10) for name, images in samples.items()}
    margin, (width, height) = 130, rows["dense"].size
    sheet = Image.new("L", (margin + width, height * len(rows)), "white")
    for index, (name, row) in enumerate(rows.items()):
        sheet.paste(row, (margin, index * height))
        ImageDraw.Draw(sheet).text((6, index * height + height // 2 - 6), name, fill="black")
    return sheet


def compare(size: Size) -> None:
    torch.set_num_threads(1)
    check_active_parameters(size)
    dense = size.config("dense")
    real = gaussian(IdxSource.test_split(dense.data, ModelInput(dense.model.sample_shape)).images)
    steps = dense.train.steps
    assert steps is not None
    print(f"{steps:,} steps for each run.", flush=True)
    train_all(size, steps)

    torch.set_num_threads(CORES)
    samples = {name: samples_of(size.folder / name, size.samples) for name in RUN_LIST}
    starts = upcycled_starts(size, steps // 2)
    torch.set_num_threads(1)
    print("Timing the runs in turns. Leave the machine idle.", flush=True)
    speeds = images_per_second(size)
    results = [measure(size, name, images, real) | speeds[name] for name, images in samples.items()]

    method = {"format_version": 1, "hardware": processor_name(), "steps": steps, "samples": size.samples}
    write_json(size.folder / "results.json", method | {"results": results, "upcycled_starts": starts})
    image(samples).save(size.folder / "samples.png")
    print(f"\n{table(results)}\n\nHeld-out loss when upcycled from step {steps // 2:,} of dense:")
    for name, loss in starts.items():
        print(f"  {name:14} {loss:.4f}  {loss / starts['dense'] - 1:+z.1%}")
    print(f"\nWrote results.json and samples.png to {size.folder}.")


if __name__ == "__main__":
    sys.exit(run_command("compare_families", __doc__, lambda quick: compare(QUICK if quick else FULL)))
