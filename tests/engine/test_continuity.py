"""Resuming, previews and skipped steps must not change what a run computes."""

import json
import shutil

import pytest
import torch
import torch.distributed as dist
from PIL import Image, ImageChops

from moediff import load_model
from moediff.checkpoint.folders import list_checkpoints
from moediff.engine.zero.loss_scale import LossScale
from moediff.recipes.denoise.recipe import DenoisingRecipe
from tests.support.ranks import run_on_ranks
from tests.support.runs import (
    ADAM,
    RandomWeightsRecipe,
    assert_same_run,
    make_trainer,
    run_recipe,
    save_now,
    stored_tensors,
    tiny_config,
)

LAYOUTS = {
    "zero0": ["parallel.zero_stage=0", "parallel.expert_parallel=2"],
    "zero1": ["parallel.zero_stage=1"],
    "zero2": ["parallel.zero_stage=2", "parallel.expert_parallel=2"],
    "zero3": ["parallel.zero_stage=3", "parallel.expert_parallel=2"],
    "offload": ["parallel.deepspeed_config=zero3_offload"],
}
HALF_PRECISION = {
    "fp16": ["train.precision=fp16", "parallel.expert_parallel=2"],
    "bf16-weights": [
        "train.precision=bf16",
        "parallel.zero_stage=1",
        "parallel.deepspeed_config={folder}/bf16.json",
    ],
}
MOVES = [
    ("zero3", "zero0"),
    ("zero0", "zero1"),
    ("zero1", "offload"),
    ("offload", "zero2"),
    ("zero2", "zero3"),
]


class PoisonedRecipe(RandomWeightsRecipe):
    poisoned = False

    def losses(self, model, batch):
        if self.poisoned:
            batch["noise"][0] = torch.nan
        return super().losses(model, batch)


def recipe_for(run, layout, *overrides):
    settings = [setting.format(folder=run.parent) for setting in (LAYOUTS | HALF_PRECISION)[layout]]
    return PoisonedRecipe.from_config(
        tiny_config(run, "diffmoe", *ADAM, "train.steps=4", *settings, *overrides)
    )


def run_all(cluster, folder):
    for layout in LAYOUTS | HALF_PRECISION:
        run_recipe(recipe_for(folder / layout, layout), cluster)
        broken = folder / f"{layout}-broken"
        run_recipe(recipe_for(broken, layout, "train.steps=2", "log.preview_every=1"), cluster)
        if cluster.is_main:
            shutil.copytree(broken, folder / f"{layout}-moved")
        dist.barrier()
        run_recipe(recipe_for(broken, layout), cluster)

        recipe = recipe_for(folder / f"{layout}-skipped", layout)
        trainer = make_trainer(recipe, cluster)
        trainer.loss_scale = trainer.loss_scale and LossScale(16)
        batches, applied = trainer.batches(), []
        for name in ("before", "skipped", "after"):
            recipe.poisoned = name == "skipped" and cluster.rank == 1
            applied.append(trainer.step(batches).applied)
            save_now(trainer, folder / f"{layout}-{name}")
        (folder / f"{layout}-applied-{cluster.rank}.json").write_text(json.dumps(applied))

    for source, target in MOVES:
        run_recipe(recipe_for(folder / f"{source}-moved", target), cluster)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("continuity")
    (folder / "bf16.json").write_text('{"bf16": {"enabled": true}}')
    run_on_ranks(run_all, 2, folder, timeout=400)
    return folder


@pytest.mark.parametrize("layout", LAYOUTS | HALF_PRECISION)
def test_previews_and_a_resume_change_no_bit(runs, layout):
    assert_same_run(runs / f"{layout}-broken", runs / layout)


@pytest.mark.parametrize(("source", "target"), MOVES)
def test_a_run_moves_to_another_layout(runs, source, target):
    torch.testing.assert_close(
        stored_tensors(runs / f"{source}-moved"), stored_tensors(runs / target), rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_preview_shows_the_ema(runs, layout):
    run = runs / f"{layout}-broken"
    recipe = DenoisingRecipe.from_config(recipe_for(run, layout).config)
    with Image.open(run / "previews/step-00000002.png") as preview:
        ema, live = (
            ImageChops.difference(
                preview, recipe.preview(load_model(list_checkpoints(run)[0], weights)).grid
            ).getextrema()[1]
            for weights in ("ema", "live")
        )
    assert ema <= 1 < live


@pytest.mark.parametrize("layout", LAYOUTS | HALF_PRECISION)
def test_nan_on_one_rank_skips_the_step_on_all(runs, layout):
    before, skipped, after = (
        stored_tensors(runs / f"{layout}-{name}") for name in ("before", "skipped", "after")
    )

    for rank in range(2):
        assert json.loads((runs / f"{layout}-applied-{rank}.json").read_text()) == [True, False, True]
    torch.testing.assert_close(skipped, before, rtol=0, atol=0)
    assert all(tensor.isfinite().all() for tensor in after.values())
