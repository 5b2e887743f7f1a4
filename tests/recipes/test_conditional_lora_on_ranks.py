"""Adapters on two ranks, with accumulation, recomputation and a resume, against one plain process."""

import shutil
import sys

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from moediff.cli.main import main
from moediff.engine.zero import internals
from tests.support.commands import succeed
from tests.support.conditional import (
    EDGES,
    SETTINGS,
    recipe_of,
    save_tiny_clip,
    save_tiny_dit,
    save_untrained,
    style,
    write_config,
)
from tests.support.plain import assert_same_updates, train_plainly
from tests.support.ranks import ROOT, run_on_ranks
from tests.support.runs import logged_metrics, make_trainer, run_recipe, stored_tensors
from tests.support.text import save_captioned_folder, save_tiny_pixart, save_tiny_sd, save_tiny_sdxl

TRAINED = {"optimize": True}
DROPOUT = {"condition_dropout": 0.3, "prompt_dropout": 0.3}
LAYOUT = ["train.micro_batch_size=1", "train.routing_group_size=1", "train.activation_checkpointing=true"]
WATCHED = ["validation.samples=2", "validation.every=2", "log.preview_every=2", "preview.count=2"]
# Softmax ignores what is added to all keys alike.
IDLE = ("k_lora_look.beta.weight", "to_k.lora_style.beta.weight", "k_proj.bias")


def configure(folder, case):
    look, data = style(folder / "clip"), folder / "data"
    file = folder / f"{case}.yaml"
    if case == "dit":  # Three adapters on one fused layer: frozen, trained, and trained with its encoder.
        base = save_tiny_dit(folder / "base-dit")
        earlier = write_config(
            folder / "earlier.yaml", base, {"old": look | TRAINED | {"mode": "only_value"}}
        )
        save_untrained(recipe_of(earlier), folder / "earlier")
        adapters = {
            "kept": look | {"mode": "only_value", "init_from": str(folder / "earlier"), "init_name": "old"},
            "edges": EDGES | TRAINED | {"mode": "only_self"},
            "look": style(folder / "clip", tuned=True) | TRAINED | {"mode": "only_self"},
        }
        return write_config(file, base, adapters, parallel={"expert_parallel": 2}, **DROPOUT)
    save, style_mode, edges_mode = {
        "sd": (save_tiny_sd, "only_cross", "only_res_conv"),
        "sdxl": (save_tiny_sdxl, "full_attention", "no_cross"),
        "pixart": (save_tiny_pixart, "full", "no_cross"),
    }[case]
    base = save(folder / f"base-{case}")
    adapters = {
        "style": look | TRAINED | {"mode": style_mode},
        "edges": EDGES | TRAINED | {"mode": edges_mode},
    }
    more = {}
    if case == "sdxl":
        unet = diffusers.UNet2DConditionModel.from_pretrained(base / "unet")
        module = diffusers.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(4, 4))
        for parameter in module.controlnet_down_blocks.parameters():
            torch.nn.init.normal_(parameter, std=0.2)
        module.save_pretrained(folder / "controlnet")
        more["controlnet"] = {"path": str(folder / "controlnet"), "encoder": {"kind": "canny"}}
        # Some of its gradients are so small that their updates would be lost in the weights' rounding.
        more["optimizer"] = SETTINGS["optimizer"] | {"lr": 5 * SETTINGS["optimizer"]["lr"]}
    return write_config(file, base, adapters, data, **more, **DROPOUT)


def train_all(cluster, folder):
    for file in sorted(set(folder.glob("*.yaml")) - {folder / "earlier.yaml"}):
        run_recipe(recipe_of(file, *LAYOUT, *WATCHED, "train.steps=2"), cluster)
        run_recipe(recipe_of(file, *LAYOUT, *WATCHED, "log.preview_every=0"), cluster)


def train_in_other_ways(cluster, folder):
    train_all(cluster, folder)
    for stage in (0, 1, 2):
        settings = [f"parallel.zero_stage={stage}", f"output_dir={folder / f'pixart-{stage}'}"]
        run_recipe(recipe_of(folder / "pixart.yaml", *LAYOUT, *WATCHED, *settings), cluster)
    for case, more in (("sdxl", []), ("pixart", []), ("dit", []), ("dit", ["train.compile=true"])):
        trainer = make_trainer(
            recipe_of(folder / f"{case}.yaml", *LAYOUT, "train.precision=bf16", *more), cluster
        )
        batches = trainer.batches()
        assert all(trainer.step(batches).applied for _ in range(2))
        for model in (trainer.model, *trainer.companions):
            for placement in model.placements:
                assert len(internals.local_range(placement)[1]) <= (placement.whole_shape.numel() + 1) // 2


def launch(folder, cases, function):
    save_tiny_clip(folder / "clip")
    save_captioned_folder(folder / "data", count=20)
    for case in cases:
        configure(folder, case)
    run_on_ranks(function, 2, folder, timeout=900)
    return folder


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("conditional"), ["dit"], train_all)


def baseline(folder, case):
    """For SDXL, one sample at a time like the ranks: other batches round a few tiny updates otherwise."""
    return train_plainly(
        recipe_of(folder / f"{case}.yaml", "validation.samples=2"), group=1 if case in ("dit", "sdxl") else 4
    )


def check(folder, case, adapters):
    run = folder / case
    assert "Resuming from" in (run / "train.log").read_text()
    assert_same_updates(run, baseline(folder, case), idle=IDLE)
    assert logged_metrics(run)[1]["held_out/loss"] > 0
    (file,) = (run / "previews").glob("*.png")
    width, height = Image.open(file).size
    assert (height - 2) / (width - 2) == (adapters + 1) / 2  # A row for each, and one of predictions.


def test_zero_3_matches_one_process(runs):
    check(runs, "dit", adapters=3)


def test_a_checkpoint_has_every_adapter_and_nothing_of_the_base(runs, tmp_path):
    stored, earlier = stored_tensors(runs / "dit"), stored_tensors(runs / "earlier")
    assert all("lora_" in key or "mapper_" in key or "encoder_look" in key for key in stored)
    for key, values in earlier.items():
        assert torch.equal(stored[key.replace("weights/", "constants/").replace("_old", "_kept")], values)

    def sample(out, *more):
        conditions = [f"--condition={name}={runs / 'data/0.png'}" for name in ("kept", "edges", "look")]
        assert (
            main(["sample", str(runs / "dit"), "--out", str(tmp_path / out), "--num=1", *conditions, *more])
            == 0
        )
        return np.load(tmp_path / out / "samples.npz")["arr_0"]

    shutil.move(runs / "earlier", tmp_path / "away")
    try:
        assert not np.array_equal(sample("all"), sample("without", "--scale", "kept=0"))
    finally:
        shutil.move(tmp_path / "away", runs / "earlier")


@pytest.mark.slow
def test_style_and_structure_on_stable_diffusion(tmp_path):
    check(launch(tmp_path, ["sd"], train_all), "sd", adapters=2)


@pytest.mark.slow
def test_other_bases_stages_and_precisions(tmp_path):
    launch(tmp_path, ["sdxl", "pixart", "dit"], train_in_other_ways)
    assert_same_updates(tmp_path / "sdxl", baseline(tmp_path, "sdxl"), idle=IDLE)
    pixart = baseline(tmp_path, "pixart")
    for run in ("pixart", "pixart-0", "pixart-1", "pixart-2"):
        assert_same_updates(tmp_path / run, pixart, idle=IDLE)
        assert any((tmp_path / run / "previews").iterdir())


@pytest.mark.slow
def test_the_demo_meets_its_target(tmp_path):
    succeed(sys.executable, "-m", "demos.follow_edges", cwd=tmp_path, timeout=1800, PYTHONPATH=ROOT)
