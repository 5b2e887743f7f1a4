"""Sequence groups of real ranks against one plain process, by SGD update, tensor by tensor."""

import numpy as np
import pytest
import torch
from PIL import Image

from moediff import load_model
from moediff.config.layout import plan_layout
from moediff.config.schema import RunConfig
from moediff.config.section import validate
from moediff.errors import UserError
from moediff.models.dit import DiT
from moediff.recipes.registry import recipe_class, schema_class
from tests.support.plain import assert_same_updates, train_plainly
from tests.support.ranks import run_on_ranks
from tests.support.runs import RandomWeightsRecipe, logged_metrics, run_recipe, stored_tensors, tiny_config

pytestmark = pytest.mark.thorough

# Four ranks in two sequence groups, with micro-batches of 4. A routing group of 8 spans both.
SHARED = ("model.depth=2", "train.steps=2", "train.micro_batch_size=4", "parallel.sequence_parallel=2")
RECOMPUTE = "train.activation_checkpointing=true"
WATCHED = ("log.preview_every=2", "validation.samples=12", "validation.every=2", "snapshot.every=1")


def case(family, stage, ep, group, *overrides):
    layout = f"parallel.zero_stage={stage}", f"parallel.expert_parallel={ep}"
    return family, *layout, f"train.routing_group_size={group}", *overrides


CASES = {
    "dense": case("dense", 3, 1, 4, "model.qk_norm=true", "model.num_heads=4", "optimizer.max_grad_norm=0.1"),
    "token_choice": case("token_choice", 2, 2, 8),
    "expert_choice": case("expert_choice", 0, 1, 4),
    "promoe_tc": case("promoe_tc", 3, 4, 8, RECOMPUTE),
    "promoe_ec": case("promoe_ec", 1, 2, 2, "model.moe.score=softmax"),
    "diffmoe": case("diffmoe", 3, 2, 8, *WATCHED),
}
MORE_CASES = {
    f"{family}-zero{stage}": case(
        family,
        stage,
        1 if family == "dense" else 2 ** ((turn + stage) % 3),
        (2, 4, 8)[(turn + 2 * stage) % 3],
    )
    for turn, family in enumerate(CASES)
    for stage in range(4)
} | {
    "balance-per-sample": case("promoe_tc", 3, 1, 8, "model.moe.balance_per_sample=true"),
    "size-4": case("diffmoe", 3, 2, 2, "parallel.sequence_parallel=4", "model.num_heads=6", RECOMPUTE),
    "compiled": case("promoe_tc", 3, 2, 8, "train.compile=true"),
}
FROM_BASE = {"lcm": {}, "lora": {"lora": {"dora": True}}, "lcm_lora": {"lora": {"rank": 4}}}


def recipe(output_dir, family, *overrides):
    return RandomWeightsRecipe.from_config(tiny_config(output_dir, family, *SHARED, *overrides))


def train_cases(cluster, folder):
    for name, settings in CASES.items():
        run_recipe(recipe(folder / name, *settings), cluster)
    whole = *CASES["diffmoe"], "parallel.sequence_parallel=1"
    run_recipe(recipe(folder / "size-1", *whole), cluster)
    run_recipe(recipe(folder / "resumed", *CASES["diffmoe"], "train.steps=1", "log.preview_every=0"), cluster)
    run_recipe(recipe(folder / "resumed", *whole, "log.preview_every=0"), cluster)
    with pytest.raises(UserError, match="each rank needs an attention head, and the model has 3"):
        run_recipe(recipe(folder / "refused", "dense", "parallel.sequence_parallel=4"), cluster)
    with pytest.raises(UserError, match="must divide a sample's 1 tokens"):
        run_recipe(recipe(folder / "refused", "dense", "model.patch_size=8"), cluster)


def on_base(folder, name):
    """A teacher, an EMA target and adapters, each with split experts."""
    values = tiny_config(folder / name, "promoe_tc", *SHARED, *CASES["promoe_tc"][1:]).model_dump()
    shared = {key: values[key] for key in RunConfig.model_fields} | {
        "data": {"kind": "digits"},
        "snapshot": {"every": 2},
    }
    own = {"recipe": name, "base": {"path": str(folder / "promoe_tc-zero3")}, **FROM_BASE[name]}
    own["prompt_dropout"] = 0.25  # Or the unconditional expert would never train.
    return recipe_class(name).from_config(validate(schema_class(name), shared | own))


def train_more_cases(cluster, folder):
    for name, settings in MORE_CASES.items():
        run_recipe(recipe(folder / name, *settings), cluster)
    for name in FROM_BASE:
        run_recipe(on_base(folder, name), cluster)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sequence")
    run_on_ranks(train_cases, 4, folder, timeout=300)
    return folder


def assert_matches_one_process(run, settings):
    plain = recipe("unused", *settings, "model.kernel=reference")
    baseline = train_plainly(plain, group=plain.config.train.routing_group)
    # Softmax ignores what is added to all keys.
    assert_same_updates(run, baseline, idle=["k_norm.bias"])


@pytest.mark.parametrize("name", CASES)
def test_updates_are_those_of_one_process(runs, name):
    assert_matches_one_process(runs / name, CASES[name])


def test_metrics_validation_thresholds_and_previews_are_those_of_size_1(runs):
    split, whole = runs / "diffmoe", runs / "size-1"
    assert "2 sequence group(s) of 2 ranks × 4 samples × 2 accumulated" in (split / "train.log").read_text()
    assert "held_out/loss" in logged_metrics(whole)[-1]
    assert logged_metrics(split) == [pytest.approx(row, rel=1e-4) for row in logged_metrics(whole)]
    key = "weights/blocks.1.mlp.router.threshold"
    assert stored_tensors(split)[key] == pytest.approx(stored_tensors(whole)[key], rel=1e-4)
    first, second = (np.array(Image.open(run / "previews/step-00000002.png"), int) for run in (split, whole))
    assert np.abs(first - second).max() <= 1


def test_a_snapshot_holds_the_experts_of_all_ranks(runs):
    for weights, name in ("live", "transformer"), ("ema", "transformer_ema"):
        model = DiT.from_pretrained(runs / "diffmoe/snapshots/step-00000002" / name)
        torch.testing.assert_close(model.state_dict(), load_model(runs / "diffmoe", weights).state_dict())


def test_a_run_resumes_at_another_size(runs):
    assert "parallel.sequence_parallel was 2 and is now 1" in (runs / "resumed/train.log").read_text()
    assert_matches_one_process(runs / "resumed", CASES["diffmoe"])


@pytest.mark.parametrize(
    ("ranks", "message"),
    [
        (3, r"must divide the number of ranks \(3\)"),
        (6, r"the number of sequence groups \(3\) does not divide"),
    ],
)
def test_layouts_that_cannot_work_are_refused(ranks, message):
    with pytest.raises(UserError, match=message):
        plan_layout(
            tiny_config("unused", "dense", *SHARED), ranks, routed_experts=0, uses_routing_groups=False
        )


@pytest.mark.slow
def test_further_layouts(tmp_path):
    run_on_ranks(train_more_cases, 4, tmp_path, timeout=1200)
    for name, settings in MORE_CASES.items():
        assert_matches_one_process(tmp_path / name, settings)
    for name in FROM_BASE:
        assert_same_updates(tmp_path / name, train_plainly(on_base(tmp_path, name), group=8))
    assert (tmp_path / "lcm_lora/snapshots/step-00000002/transformer/adapter_model.safetensors").exists()
