"""With every training method on, four DeepSpeed ranks match one plain process, also across a resume."""

from functools import partial

import pytest
import torch

from moediff import load_model
from moediff.cli.main import main
from moediff.config.loading import load_config
from moediff.errors import UserError
from moediff.recipes.denoise.presets import PretrainConfig
from tests.support.modern import UnitGainsRecipe, save_teacher
from tests.support.plain import assert_same_updates, train_plainly
from tests.support.plain_muon import PlainMuon
from tests.support.ranks import run_on_ranks
from tests.support.runs import FAMILIES, logged_metrics, run_recipe, stored_tensors

# SGD shows a wrong scale of the gradient. Alignment stops after step 2, and TREAD after step 3.
SMALL = (
    "model={preset: null, hidden_size: 32, class_dropout_prob: 0.25}",
    "train={steps: 4, global_batch_size: 16, routing_group_size: 4, precision: fp32}",
    "optimizer={name: sgd, lr: 0.15, max_grad_norm: 0}",
    # Without these, some updates would be so small that the rounding of the weights exceeds the tolerance.
    "optimizer.lr_scales={'*.[qk]_norm.weight': 50, '*_norm.weight': 10, '*.mlp.experts.*': 20}",
    "ema={decay: 0.5, warmup: false}",
    "log={every: 1, preview_every: 0}",
    "repa={stop_step: 2, projector_width: 9}",
    "tread.stop_step=3",
)
SPLIT = "parallel={zero_stage: 3, expert_parallel: 2}"
SEQUENCE = "parallel={zero_stage: 3, sequence_parallel: 2}"
IREPA = "repa={variant: irepa, block: 0, projector_width: null}"
MUON = "optimizer={name: muon, lr: 0.002, eps: 1e-3}"
LIVE = "repa.feature_cache=null"
# The router, the settings, and the layout that takes over after the first step.
CASES = {
    "promoe_tc": ("promoe_tc", [SPLIT], ["parallel={zero_stage: 1, expert_parallel: 4}"]),
    "muon": ("promoe_tc", [SPLIT, MUON], ["parallel={zero_stage: 1, expert_parallel: 4}"]),
    "irepa-sequence": (
        "diffmoe",
        [SEQUENCE, IREPA, LIVE],
        ["parallel={sequence_parallel: 1, zero_stage: 2}"],
    ),
    "diffmoe": ("diffmoe", [SPLIT, "train.routing_group_size=8", LIVE], []),
    "token_choice": ("token_choice", [SPLIT, "train.activation_checkpointing=true", LIVE], []),
    "expert_choice": ("expert_choice", [SPLIT, IREPA, LIVE], [SEQUENCE]),
    "promoe_ec-sequence": ("promoe_ec", [SEQUENCE, LIVE], []),
    "promoe_tc-sequence": ("promoe_tc", [SEQUENCE, "parallel.expert_parallel=2", LIVE], []),
}
QUICK = ["promoe_tc", "irepa-sequence"]


def recipe_for(folder, name, *overrides):
    family, settings, _ = CASES[name]
    own = f"output_dir={folder / name}", f"repa.teacher={folder / 'teacher'}", f"model.moe={FAMILIES[family]}"
    config = load_config(PretrainConfig, "digits_fast", [*SMALL, *own, *settings, *overrides])
    return UnitGainsRecipe.from_config(config)


def train_cases(names, cluster, folder):
    for name in names:
        if later := CASES[name][2]:
            run_recipe(recipe_for(folder, name, "train.steps=1"), cluster)
        run_recipe(recipe_for(folder, name, *later), cluster)
    if "promoe_tc" in names:
        for change in "repa.weight=2", "tread.drop_fraction=0.25", "repa=null":
            with pytest.raises(UserError, match=f"Cannot resume.*{change.partition('=')[0]}"):
                run_recipe(recipe_for(folder, "promoe_tc", change), cluster)


def launch(tmp_path_factory, names):
    folder = tmp_path_factory.mktemp("all-methods")
    save_teacher(folder / "teacher")
    run_on_ranks(partial(train_cases, names), 4, folder, timeout=600)
    return folder


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return launch(tmp_path_factory, QUICK)


@pytest.fixture(scope="module")
def other_runs(tmp_path_factory):
    return launch(tmp_path_factory, [name for name in CASES if name not in QUICK])


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.thorough) for name in CASES]
)
def test_four_ranks_match_one_process(request, name):
    folder = request.getfixturevalue("runs" if name in QUICK else "other_runs")
    recipe = recipe_for(folder, name, "model.kernel=reference")
    make_optimizer = partial(PlainMuon, settings=recipe.config.optimizer) if name == "muon" else None
    baseline = train_plainly(recipe, recipe.config.train.routing_group, make_optimizer)
    assert any(key.startswith("extra_losses.repa.") for key in baseline[0])
    assert_same_updates(folder / name, baseline)
    rows = logged_metrics(folder / name)
    assert [row["repa"] != 0 for row in rows] == [True, True, False, False]
    assert all(row["direction"] > 0 for row in rows)


def test_an_export_has_neither_projector_nor_teacher(runs, tmp_path):
    run, out = runs / "promoe_tc", tmp_path / "exported"
    assert main(["export", str(run), "--out", str(out)]) == 0
    stored, model = stored_tensors(run), load_model(out)
    averaged = {key.removeprefix("ema/") for key in stored if key.startswith("ema/")}
    assert {name.split(".")[1] for name in averaged - model.state_dict().keys()} == {"repa"}
    for name in averaged & model.state_dict().keys():
        assert torch.equal(model.state_dict()[name], stored[f"ema/{name}"])
    assert not any("teacher" in file.read_text() for file in out.rglob("*.json"))
