"""The parts that run `moediff` as a user does, with the bundled configs for digits."""

import json
import math
import os
from pathlib import Path

import numpy as np

from moediff.config.loading import as_literal
from moediff.tools.bench.check import stand_ins
from moediff.tools.bench.check.context import Context

EXPERTS = 12  # As in digits.yaml.
SAMPLES_PER_RANK = 4
RESUME_TOLERANCE = 1e-4
MAX_MEAN_PIXEL_ERROR = 2  # Out of 255, between samples drawn in fp32 and in a lower precision.


def check_resume(context: Context) -> None:
    """This runs in fp32, because a GPU sums in no fixed order and bf16 would magnify the differences."""
    settings = [*_split(context), "model.kernel=grouped_mm", "train.precision=fp32", "optimizer.eps=1e-4"]
    settings += ["log.preview_every=0"]
    wanted = _train(context, "digits", "through", 8, *settings)
    for stage in 3, 1:
        with context.attempting(title := f"Saved at ZeRO-3 and resumed at ZeRO-{stage}"):
            _train(context, "digits", f"zero{stage}", 4, *settings)
            losses = _train(context, "digits", f"zero{stage}", 8, *settings, f"parallel.zero_stage={stage}")
            error = max(abs(got / want - 1) for got, want in zip(losses, wanted, strict=True))
            finding = f"the losses differ by at most {error:.2g} (limit {RESUME_TOLERANCE:g})"
            context.judge(title, error <= RESUME_TOLERANCE, finding)


def check_recipes(context: Context) -> None:
    """Train every recipe at ZeRO-3, with a checkpoint and a preview."""
    scratch, split = context.scratch, _split(context)
    with context.cluster.together():
        if context.cluster.is_main:
            stand_ins.save_t5(scratch / "t5")
    on_dit = [_path("base.path", scratch / "pretrain"), "base.kernel=grouped_mm", *split]
    on_pixart = [_path("base.path", scratch / "pixart")]
    text = [_path("text_encoder.path", scratch / "t5"), f"model.caption_channels={stand_ins.CAPTION_WIDTH}"]
    digits = ["data.kind=captioned_digits", "data.path=null"]
    recipes = {
        "pretrain": ["digits", "model.kernel=grouped_mm", "train.activation_checkpointing=true", *split],
        "pixart": ["pixart_digits", *text],
        "pixel": ["pixel_fashion_mnist", "data.kind=digits", "data.path=null"],
        "lcm": ["digits_lcm", *on_dit],
        "lora": ["pixart_lora_digits", *on_pixart, *digits],
        "lcm_lora": ["pixart_lcm_lora_digits", *on_pixart],
        "conditional_lora": ["edges_digits", *on_dit, "validation.samples=8", "validation.every=2"],
    }
    for recipe, (config, *settings) in recipes.items():
        with context.attempting(recipe):
            losses = _train(context, config, recipe, 4, *settings)
            has_preview = all(context.cluster.gather(any((scratch / recipe).glob("previews/*.png"))))
            listed = ", ".join(f"{loss:.3g}" for loss in losses)
            finding = f"losses {listed}; {'a' if has_preview else 'no'} preview"
            context.judge(recipe, has_preview and all(map(math.isfinite, losses)), finding)


def check_workflow(context: Context) -> None:
    scratch = context.scratch
    if context.on_gpu:  # Start without the record of an earlier kernel check, as on a new cluster.
        os.environ["XDG_CACHE_HOME"] = str(scratch / "home")
    with context.cluster.together():
        if context.cluster.is_main:
            stand_ins.save_vae(scratch / "vae")
            stand_ins.save_images(scratch / "images")
    latents = ["model.in_channels=4", _path("vae.path", scratch / "vae")]
    images = ["data.kind=folder", _path("data.path", scratch / "images")]
    context.run("cache", "--config", "digits", *latents, *images, "--out", scratch / "cache")
    cached = ["data.kind=cache", _path("data.path", scratch / "cache"), "data.workers=1"]
    losses = _train(context, "digits", "run", 8, *latents, *cached, *_split(context))
    setup = next(line for line in (scratch / "run/train.log").read_text().splitlines() if "Ranks: " in line)
    context.judge("Training on a cache", all(map(math.isfinite, losses)), setup.partition("Ranks: ")[2])

    samples = {}
    for precision in ["fp32", "bf16", *["tf32"] * context.on_gpu]:
        with context.attempting(title := f"Sampling in {precision}"):
            out = scratch / precision
            context.run("sample", scratch / "run", "--out", out, "--num", 8, "--precision", precision)
            with np.load(out / "samples.npz") as file:
                samples[precision] = file["arr_0"].astype(float)
            error = np.abs(samples[precision] - samples["fp32"]).mean()
            is_right = samples[precision].std() > 0 and error <= MAX_MEAN_PIXEL_ERROR
            context.judge(title, is_right, f"pixels differ from fp32's by {error:.2g} of 255 on average")


def _train(context: Context, config: str, name: str, steps: int, *settings: str) -> list[float]:
    """Return the loss of every step."""
    run = context.scratch / name
    common = [
        *(_path("output_dir", run), f"train.steps={steps}", "parallel.zero_stage=3"),
        f"train.global_batch_size={SAMPLES_PER_RANK * context.cluster.ranks}",
        *("optimizer.schedule=constant", "optimizer.warmup_steps=0", "log.every=1", "sample.steps=2"),
    ]
    context.run("train", "--config", config, *common, *settings)
    return [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]


def _split(context: Context) -> list[str]:
    return [f"parallel.expert_parallel={context.expert_parallel(EXPERTS)}"]


def _path(key: str, path: Path) -> str:
    """A `${` in the path would otherwise be read as a reference to another key."""
    return f"{key}={as_literal({key: str(path)})[key]}"
