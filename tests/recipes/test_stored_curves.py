"""Every recipe, run from the command line, still gives the losses and samples that are stored beside this.

After a change that is meant to alter them, `python -m tests.recipes.test_stored_curves` stores the new ones.
"""

import json
import os
import shlex
import tempfile
from pathlib import Path

import numpy as np
import pytest

from moediff.cli.main import main
from tests.support.conditional import EDGES, save_tiny_clip, style, write_config
from tests.support.images import random_image, save_images
from tests.support.lcm import TINY_LCM
from tests.support.lora import TINY_LORA, save_dit
from tests.support.modern import save_teacher
from tests.support.pixel import TINY_PIXEL
from tests.support.ranks import ROOT, Ranks
from tests.support.runs import FAMILIES, TINY, logged_metrics
from tests.support.text import TINY_PIXART, save_captioned_folder, save_tiny_pixart, save_tiny_sd
from tests.support.vae import save_small_vae

CURVES, SAMPLES = (Path(__file__).with_name(f"stored_{name}") for name in ("curves.json", "samples.npz"))

DIT = f"--config {TINY} model.depth=2 model.kernel=reference validation.samples=16 validation.every=3"
LATENTS = "model.in_channels=4 vae.path=vae data.kind=folder data.path=classes data.flip=true"
CAPTIONED = "data.kind=captioned_folder data.path=captioned text_encoder.max_length=12"
PIXART = f"--config {TINY_PIXART} data.path=captioned init_from=pixart"
NEW_PIXART = (
    "init_from=null vae.path=pixart/vae text_encoder.path=pixart "
    "'model={input_size: 8, hidden_size: 24, depth: 1, num_heads: 2, caption_channels: 16}'"
)
PIXEL = f"--config {TINY_PIXEL}"
ON_DIT = "base.path=dit base.kernel=reference"
PROMPT = "--prompt snow"
CONDITION = "--condition adapter=condition.png"

# By name: the arguments of `train`, those of `sample`, and the command that must come first.
CASES = {
    **{name: (f"{DIT} 'model.moe={moe}'", "", None) for name, moe in FAMILIES.items()},
    "ddpm": (
        f"{DIT} objective.kind=ddpm sample.solver=ddim sample.clip=true objective.beta_end=0.002",
        "",
        None,
    ),
    "flow_heun": (f"{DIT} sample.solver=heun sample.steps=3", "", None),
    "latents": (f"{DIT} {LATENTS}", "", None),
    "cache": (
        f"{DIT} {LATENTS} data.kind=cache data.path=latents",
        "",
        f"cache {DIT} {LATENTS} output_dir=unused --out latents",
    ),
    "upcycled": (
        f"{DIT} 'model.moe={FAMILIES['promoe_tc']}' model.moe.expert_width=30 init_from=dense "
        "optimizer.lr=0.01",
        "",
        None,
    ),
    "all_methods": (
        "--config digits_fast model.kernel=reference model.moe.num_experts=2 repa.teacher=dinov2 "
        "repa.stop_step=2 tread.stop_step=3 train.steps=4 train.global_batch_size=8 optimizer.name=sgd "
        "optimizer.lr=0.1",
        "--solver sde --steps 3 --guidance-interval 0 0.7",
        None,
    ),
    "pixart_from_scratch": (f"{PIXART} {NEW_PIXART}", PROMPT, None),
    "pixart": (PIXART, PROMPT, None),
    "pixart_cache": (
        f"{PIXART} 'data={{kind: captioned_cache, path: features, buckets: true, flip: true}}'",
        PROMPT,
        f"cache {PIXART} --out features",
    ),
    "pixel_edm": (f"{PIXEL} augment_probability=0.5 sample.steps=8", "", None),
    "pixel_ddpm": (f"{PIXEL} objective.kind=ddpm objective.beta_end=0.002", "", None),
    "lcm": (f"--config {TINY_LCM} {ON_DIT}", "", None),
    "lcm_pixart": (f"--config {TINY_LCM} base.path=pixart {CAPTIONED}", PROMPT, None),
    "lcm_lora": (f"--config {TINY_LCM} recipe=lcm_lora lora.rank=2 {ON_DIT}", "", None),
    "lora": (f"--config {TINY_LORA} {ON_DIT}", "", None),
    "lora_sd": (f"--config {TINY_LORA} base.path=sd {CAPTIONED}", PROMPT, None),
    "conditional_lora": ("--config edges.yaml base.kernel=reference", CONDITION, None),
    "conditional_lora_sd": ("--config style.yaml", f"{PROMPT} {CONDITION}", None),
    "own_recipe": (f"--config {ROOT / 'examples/own_recipe/flow.yaml'} train.steps=3", None, None),
}


def write_inputs(home):
    save_small_vae(home / "vae")
    save_images(home / "classes", 24)
    save_captioned_folder(home / "captioned", sizes=((16, 16), (12, 24)))
    random_image(0).save(home / "condition.png")
    save_dit(home / "dit", "diffmoe")
    save_dit(home / "dense", "dense")
    save_tiny_pixart(home / "pixart")
    save_tiny_sd(home / "sd")
    save_teacher(home / "dinov2")
    write_config(
        home / "edges.yaml", home / "dit", {"adapter": EDGES | {"mode": "only_self", "optimize": True}}
    )
    adapters = {"adapter": style(save_tiny_clip(home / "clip")) | {"mode": "only_cross", "optimize": True}}
    write_config(home / "style.yaml", home / "sd", adapters, home / "captioned")
    return home


def in_folder(folder, commands):
    os.chdir(folder)
    return max(main(shlex.split(command)) for command in commands)


def outcome(home, name, makes_cache=True):
    training, sampling, first = CASES[name]
    commands = [first] if first and makes_cache else []
    commands.append(f"train {training} output_dir=runs/{name} log.every=1 log.preview_every=0")
    if sampling is not None:
        commands.append(f"sample runs/{name} --num 2 --out samples/{name} {sampling}")
    with Ranks(1, home, in_folder, home, commands) as ranks:
        ranks.expect(0)
    images = None if sampling is None else np.load(home / "samples" / name / "samples.npz")["arr_0"]
    return logged_metrics(home / "runs" / name), images


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("home"))


@pytest.mark.parametrize("name", CASES)
def test_a_recipe_gives_its_stored_curve_and_samples(home, name):
    curve, images = outcome(home, name)
    assert curve == [pytest.approx(row, rel=1e-4) for row in json.loads(CURVES.read_text())[name]]
    if images is not None:  # A value on the edge between two grey levels may round either way.
        np.testing.assert_allclose(images.astype(int), np.load(SAMPLES)[name], rtol=0, atol=1)


def store():
    with tempfile.TemporaryDirectory() as folder:
        home = write_inputs(Path(folder))
        outcomes = {name: outcome(home, name) for name in CASES}
    curves = (f"{json.dumps(name)}: {json.dumps(curve)}" for name, (curve, _) in outcomes.items())
    CURVES.write_text("{\n" + ",\n".join(curves) + "\n}\n")
    np.savez_compressed(SAMPLES, **{name: one for name, (_, one) in outcomes.items() if one is not None})


if __name__ == "__main__":
    store()
