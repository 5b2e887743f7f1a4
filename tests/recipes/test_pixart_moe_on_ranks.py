"""A PixArt with experts on four ranks at ZeRO-3 and EP 2, against one plain process."""

import shutil

import pytest

from moediff.data.stream import ExampleStream
from moediff.recipes.denoise.recipe import DenoisingRecipe
from tests.support.lcm import captioned, lcm_recipe
from tests.support.lora import lora_recipe
from tests.support.own_layers import EXAMPLE_ROUTER
from tests.support.pixart_moe import PROMOE, save_home, upcycling, with_distinct_experts
from tests.support.plain import assert_same_updates, train_plainly
from tests.support.ranks import run_on_ranks
from tests.support.report import save_recipe
from tests.support.runs import FAMILIES, logged_metrics, run_recipe

pytestmark = pytest.mark.thorough

GROUP, RECOMPUTE = 4, "train.activation_checkpointing=true"
COMMON = ["train.steps=3", "train.global_batch_size=8", f"train.routing_group_size={GROUP}", "log.every=1"]
COMMON += ["parallel.zero_stage=3", "parallel.expert_parallel=2", "train.micro_batch_size=auto"]
COMMON += ["data.buckets=true", "prompt_dropout=0.3"]
# Each routing group spans two ranks.
CASES = {
    "token_choice": ["router: token_choice, num_experts: 4, interleave: false", "train.fp32_attention=true"],
    "expert_choice": [FAMILIES["expert_choice"][1:-1], RECOMPUTE],
    "diffmoe": [FAMILIES["diffmoe"][1:-1], RECOMPUTE, "validation.samples=2"],
    "promoe_tc": [FAMILIES["promoe_tc"][1:-1], RECOMPUTE],
    "promoe_ec": [FAMILIES["promoe_ec"][1:-1]],
    "own": [f"router: {EXAMPLE_ROUTER}, num_experts: 4, unconditional_expert: true"],
    "lcm": [RECOMPUTE, "optimizer.lr=1"],  # Smaller updates would drown in the rounding of the weights.
    "lcm_lora": ["recipe=lcm_lora", RECOMPUTE],
    "lora": [],
}


class DistinctExperts(DenoisingRecipe):
    def initial_weights(self):
        return with_distinct_experts(super().initial_weights())


def recipe_for(home, case, *overrides):
    run = home / "runs" / case
    if case.startswith(("lcm", "lora")):
        make = lora_recipe if case == "lora" else lcm_recipe
        return make(run, home / "teacher", *captioned(home / "images"), *COMMON, *CASES[case], *overrides)
    moe, *own = CASES[case]
    start = upcycling(home, moe, f"output_dir={run}", *COMMON, *own, *overrides).start
    return DistinctExperts.from_start(start)


def on_four_ranks(cluster, home):
    for case in CASES:
        run_recipe(recipe_for(home, case, *["train.steps=2"] * (case == "promoe_tc")), cluster)


def on_one_rank(cluster, home):
    """The dense parent is gone, so the run's own checkpoint must describe the model."""
    layout = "parallel.zero_stage=1", "parallel.expert_parallel=1"
    shutil.move(home / "base/transformer", home / "gone")
    run_recipe(recipe_for(home, "promoe_tc", *layout), cluster)
    shutil.move(home / "gone", home / "base/transformer")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = save_home(tmp_path_factory.mktemp("pixart_moe_ranks"))
    teacher = upcycling(home, PROMOE)
    save_recipe(home / "teacher", teacher, with_distinct_experts(teacher.initial_weights()))
    run_on_ranks(on_four_ranks, 4, home, timeout=600)
    run_on_ranks(on_one_rank, 1, home, timeout=300)
    return home


@pytest.mark.parametrize("case", CASES)
def test_four_ranks_match_one_process(home, case):
    recipe = recipe_for(home, case)
    stream = ExampleStream(recipe.examples, recipe.config.seed)
    batches = [stream.batch(range(first, first + 8)) for first in (0, 8, 16)]
    assert len({batch["data"].shape for batch in batches}) == 2
    assert any(batch["dropped"].any() for batch in batches)
    # No bias of the keys changes a softmax.
    assert_same_updates(home / "runs" / case, train_plainly(recipe, GROUP), idle=["to_k.bias"])


def test_the_routers_losses_and_loads_are_logged_by_block(home):
    for case in "promoe_tc", "lcm", "lora":
        last = logged_metrics(home / "runs" / case)[-1]
        assert last["contrastive"] > 0
        assert {key.rpartition("/")[0] for key in last if key.startswith("expert_load")} == {"expert_load/1"}
