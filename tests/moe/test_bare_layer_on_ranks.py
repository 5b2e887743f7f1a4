"""A user's model with bare MoE layers on two real ranks, against one process without ZeRO."""

import pytest
import torch

from moediff.cli.main import main
from tests.support.own import EXAMPLE, SMALL
from tests.support.own_layers import EXAMPLE_ROUTER
from tests.support.ranks import run_on_ranks
from tests.support.runs import logged_metrics, stored_tensors

pytestmark = pytest.mark.thorough

RECOMPUTE = "train.activation_checkpointing=true"
SEQUENCE = "parallel.sequence_parallel=2"
SCHEDULE = "capacity_schedule: {start_step: 0, end_step: 3}"

# The keys of the layers, the ZeRO stage, and further config keys. A routing group spans the two ranks.
CASES = {
    "promoe": ("router: promoe_tc, balance_weight: 0.5, contrastive_weight: 0.1", 3),
    "promoe-recomputed": ("router: promoe_tc, balance_weight: 0.5, contrastive_weight: 0.1", 3, RECOMPUTE),
    "diffmoe-recomputed": (f"router: diffmoe, shared_expert: true, {SCHEDULE}", 3, RECOMPUTE),
    "own-router": (f"router: {EXAMPLE_ROUTER}, experts_per_token: 2", 3, RECOMPUTE),
    "zero0": ("router: token_choice, balance_weight: 0.5", 0),
    "zero2": ("router: diffmoe", 2, RECOMPUTE),
    "beside-a-dit": ("router: token_choice", 3, "settings.network=BesideDiT"),
    "sequence-parallel": ("router: promoe_ec", 3, "settings.network=SplitTokens"),
}
RESUMED = "diffmoe-recomputed"


def train(run, ranks, moe, stage, *overrides):
    settings = [f"output_dir={run}", "recipe=tests.support.own_experts.BareLayers", *SMALL]
    settings += [f"settings.moe={{num_experts: 4, {moe}}}", "train.routing_group_size=4"]
    settings += [f"parallel.zero_stage={stage}", f"parallel.expert_parallel={ranks}"]
    settings += [f"train.micro_batch_size={4 // ranks}", *overrides]
    return main(["train", "--config", str(EXAMPLE), *settings])


def on_two_ranks(cluster, folder):
    for name, case in CASES.items():
        split = [SEQUENCE, "train.micro_batch_size=4"] if name == "sequence-parallel" else []
        assert not train(folder / name, 2, *case, *split)
    assert not train(folder / "resumed", 2, *CASES[RESUMED], "train.steps=2")
    forgetful = "settings.network=Forgetful", SEQUENCE, "train.micro_batch_size=4"
    assert train(folder / "refused", 2, "router: expert_choice", 3, *forgetful) == 2


def on_one_rank(cluster, folder):
    for name, (moe, _, *overrides) in CASES.items():
        assert not train(folder / f"{name}-alone", 1, moe, 0, *set(overrides) - {RECOMPUTE})
    assert not train(folder / "resumed", 1, CASES[RESUMED][0], 1)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    run_on_ranks(on_two_ranks, 2, folder, timeout=300)
    (folder / "rank-0.log").rename(folder / "two-ranks.log")
    run_on_ranks(on_one_rank, 1, folder, timeout=200)
    return folder


@pytest.mark.parametrize("name", [*CASES, "resumed"])
def test_two_ranks_give_one_processs_result(runs, name):
    run, alone = runs / name, runs / f"{RESUMED if name == 'resumed' else name}-alone"
    torch.testing.assert_close(stored_tensors(run), stored_tensors(alone), rtol=1e-5, atol=1e-6)
    for line, wanted in zip(logged_metrics(run), logged_metrics(alone), strict=True):
        assert line == pytest.approx(wanted, rel=1e-4)


def test_the_routers_losses_are_trained_and_their_state_and_loads_are_kept(runs):
    line = logged_metrics(runs / "promoe")[-1]
    assert line["loss"] == pytest.approx(line["mse"] + line["contrastive"] + line["load_balance"])
    assert {"expert_load/0/3", "expert_load/1/3"} < line.keys()
    assert stored_tensors(runs / RESUMED)["weights/block.ff.router.threshold"].min() > 0
    assert "Resuming from" in (runs / "resumed/train.log").read_text()


def test_a_layer_that_was_not_told_of_sequence_parallelism_is_refused(runs):
    assert "layer.configure_sequence_parallel(group)" in (runs / "two-ranks.log").read_text()
