"""A user's router, attention and norm on two real ranks, against one plain process."""

import pytest
import torch

from tests.support.own_layers import EXAMPLE_ROUTER
from tests.support.plain import assert_same_updates, train_plainly
from tests.support.ranks import run_on_ranks
from tests.support.runs import RandomWeightsRecipe, logged_metrics, run_recipe, stored_tensors, tiny_config

pytestmark = pytest.mark.thorough

PARTS = "tests.support.own_layers"
RECOMPUTE = "train.activation_checkpointing=true"
ROPE = [f"model.attention={PARTS}.RopeAttention", f"model.norm={PARTS}.RmsNorm", "model.head_dim=8"]
MLP_ROUTER = f"{PARTS}.MlpRouter"

# The router, the ZeRO stage, and further keys.
CASES = {
    **{f"zero{stage}": (MLP_ROUTER, stage, *[RECOMPUTE] * (stage % 2)) for stage in range(4)},
    "example": (EXAMPLE_ROUTER, 3, RECOMPUTE, "model.moe.unconditional_expert=true"),
    "expert-choice": (f"{PARTS}.ThresholdRouter", 3),
    "rope": (MLP_ROUTER, 3, *ROPE, RECOMPUTE),
    "rope-sequence-parallel": (EXAMPLE_ROUTER, 3, *ROPE, "parallel.sequence_parallel=2"),
}
# Every expert takes every token, so that rounding cannot change the routing.
LOW_PRECISION = (MLP_ROUTER, 3, *ROPE, "model.moe.experts_per_token=4", "train.steps=1")
PRECISIONS = {
    "autocast": ["train.precision=bf16"],
    "weights": ["train.precision=bf16", "parallel.deepspeed_config={folder}/bf16.json"],
}


def recipe(run, router, stage, *overrides):
    settings = [f"model.moe={{router: {router}, num_experts: 4, experts_per_token: 2}}", "model.depth=2"]
    settings += [f"parallel.zero_stage={stage}", "parallel.expert_parallel=2", "train.routing_group_size=4"]
    return RandomWeightsRecipe.from_config(tiny_config(run, "dense", *settings, *overrides))


def train_cases(cluster, folder):
    for name, case in CASES.items():
        run_recipe(recipe(folder / name, *case), cluster)
    for name, keys in PRECISIONS.items():
        keys = [key.format(folder=folder) for key in keys]
        run_recipe(recipe(folder / name, *LOW_PRECISION, *keys), cluster)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own-parts")
    (folder / "bf16.json").write_text('{"bf16": {"enabled": true}}')
    run_on_ranks(train_cases, 2, folder, timeout=300)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_give_one_processs_updates(runs, name):
    assert_same_updates(runs / name, train_plainly(recipe("unused", *CASES[name]), group=4))


@pytest.mark.parametrize("name", PRECISIONS)
def test_bf16_gives_nearly_the_same_updates(runs, name):
    baseline = train_plainly(recipe("unused", *LOW_PRECISION), group=4)
    assert_same_updates(runs / name, baseline, tolerance=8 * torch.finfo(torch.bfloat16).eps)


def test_the_routers_state_is_saved_and_its_loss_and_metric_are_logged(runs):
    key = "weights/blocks.1.mlp.router.average"
    first, *others = (stored_tensors(runs / f"zero{stage}")[key] for stage in range(4))
    assert (first - recipe("unused", *CASES["zero0"]).initial_state()[key.partition("/")[2]]).abs().min() > 0
    torch.testing.assert_close(others, [first] * 3)
    line = logged_metrics(runs / "zero3")[-1]
    assert line["loss"] == pytest.approx(line["mse"] + line["z"])
    assert 0.25 < line["top_gate/1"] < 1
