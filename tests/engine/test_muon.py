"""Muon against a statement of it by singular values, in one process and on four DeepSpeed ranks."""

import json
import re

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from moediff import build_model
from moediff.engine.job import job_of
from moediff.engine.optim import matrix_exchange
from moediff.engine.optim.muon import orthogonalised, orthogonalising_flops
from moediff.errors import UserError
from moediff.models.hidden_matrices import MatrixShape, hidden_matrices
from tests.support.lora import lora_recipe, save_dit
from tests.support.modern import MODERN, MODERN_KEYS, UnitGainsRecipe
from tests.support.own import train_own
from tests.support.plain import assert_same_updates, train_plainly
from tests.support.plain_muon import PlainMuon, by_singular_values
from tests.support.ranks import ROOT, run_on_ranks
from tests.support.runs import assert_same_run, run_recipe, stored_tensors, tiny_config

# With a large eps, AdamW does not magnify the rounding in gradients that should be zero.
MUON = (
    *MODERN_KEYS,
    "model={depth: 2, class_dropout_prob: 0.1}",
    "train={steps: 4, global_batch_size: 8, routing_group_size: 2}",
    "optimizer={name: muon, lr: 0.01, eps: 1e-3, momentum: 0.9, max_grad_norm: 0.5, weight_decay: 0.3}",
    "optimizer.lr_scales={'*.proj.*': 0.5}",
    "optimizer.no_muon=['*.shared.*']",
    "seed=6",  # The second step has no null label, so the unconditional expert is idle in it.
)
# The layout of the first two steps, and that of the last two.
LAYOUTS = {
    "zero3-ep2": ("{zero_stage: 3, expert_parallel: 2}", "{zero_stage: 1, expert_parallel: 4}"),
    "zero0-ep2": ("{zero_stage: 0, expert_parallel: 2}", "{zero_stage: 2, sequence_parallel: 2}"),
    "offload": tuple(
        f"{{deepspeed_config: {ROOT}/ds_configs/zero{stage}_offload.json, zero_stage: {stage}}}"
        for stage in (3, 2)
    ),
}


def recipe_for(run, *overrides):
    return UnitGainsRecipe.from_config(tiny_config(run, "promoe_tc", *MUON, *overrides))


def logged_flops(run):
    return [
        json.loads(line)["compute/model_flops"] for line in (run / "metrics.jsonl").read_text().splitlines()
    ]


def train_all(cluster, folder):
    for name, (first, second) in LAYOUTS.items():
        run_recipe(recipe_for(folder / name, f"parallel={first}", "train.steps=2"), cluster)
        run_recipe(recipe_for(folder / name, f"parallel={second}"), cluster)
        matrix_exchange.BATCH_ELEMENTS = 1  # From here on, a shape takes several rounds.
    split = f"parallel={LAYOUTS['zero3-ep2'][0]}", "train.precision=bf16"
    for name, steps in ("straight", 4), ("resumed", 1), ("resumed", 4):
        run_recipe(recipe_for(folder / name, *split, f"train.steps={steps}"), cluster)
    adamw = "optimizer={name: adamw, momentum: 0, no_muon: []}", "train.steps=1"
    run_recipe(recipe_for(folder / "adamw", *adamw), cluster)
    with pytest.raises(UserError, match=r"Cannot resume.*optimizer\.no_muon"):
        run_recipe(recipe_for(folder / "straight", *split, "optimizer.no_muon=[]"), cluster)
    with pytest.raises(UserError, match="this run trains none"):
        train_own(
            cluster, folder / "no-blocks", "Plain", "optimizer.name=muon", "train.micro_batch_size=auto"
        )


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("muon")
    run_on_ranks(train_all, 4, folder, timeout=300)
    return folder


@pytest.fixture(scope="module")
def baseline():
    made, recipe = [], recipe_for("unused", "model.kernel=reference")

    def make_optimizer(groups):
        made.append(PlainMuon(groups, recipe.config.optimizer))
        return made[0]

    trained = train_plainly(recipe, 2, make_optimizer)
    assert made[0].idle_with_momentum
    return trained


@pytest.mark.parametrize("shape", [(5, 9), (9, 5), (7, 7), (1, 4)])
@pytest.mark.parametrize("scale", [0, 1e-9, 1, 1e6])
def test_newton_schulz_is_a_polynomial_of_the_singular_values(shape, scale):
    matrices = scale * torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    with FlopCounterMode(display=False) as counter:
        found = orthogonalised(matrices)
    want = torch.stack([by_singular_values(each) for each in matrices])
    torch.testing.assert_close(found, want, rtol=0, atol=2e-5)
    assert counter.get_total_flops() == 3 * orthogonalising_flops(MatrixShape(*shape))


def test_fused_layers_and_experts_are_split_and_routers_and_embeddings_are_left_to_adamw():
    with torch.device("meta"):
        model = build_model("diffmoe_b_e8", depth=2, **MODERN)
    found = hidden_matrices(model, model.blocks)
    assert {name: shape for name, shape in found.items() if not name.startswith("blocks.0.")} == {
        "blocks.1.modulation.weight": (768, 768),
        "blocks.1.attention.qkv.weight": (768, 768),
        "blocks.1.attention.proj.weight": (768, 768),
        "blocks.1.mlp.experts.up_weight": (2048, 768),
        "blocks.1.mlp.experts.down_weight": (768, 2048),
    }


def test_each_factor_of_a_lora_is_a_matrix_for_each_expert_too(tmp_path):
    recipe = lora_recipe(
        tmp_path / "run", save_dit(tmp_path / "dit", "diffmoe"), "lora={rank: 2, dora: true}"
    )
    model = job_of(recipe).build_model()
    found = hidden_matrices(model, job_of(recipe).network.blocks(model))
    assert found.keys() == {
        name for name, _ in model.named_parameters() if re.match("blocks.*lora_[AB]", name)
    }
    assert any(".experts." in name for name in found)
    assert {min(shape) for shape in found.values()} == {2}


@pytest.mark.parametrize("name", LAYOUTS)
def test_four_ranks_match_one_process_across_a_change_of_layout(runs, baseline, name):
    assert_same_updates(runs / name, baseline)


def test_a_resumed_run_is_the_same_bit_for_bit(runs):
    assert_same_run(runs / "straight", runs / "resumed")
    slots = {
        key.split("/")[1]
        for key in stored_tensors(runs / "resumed")
        if key.endswith("0.modulation.weight") and key.startswith("optimizer/")
    }
    assert slots == {"momentum_buffer"}


def test_the_logged_compute_includes_the_orthogonalisation(runs):
    # A block has 6 square matrices in adaLN, and 4 in attention, whose heads have 24 features together.
    shapes = {(20, 20): 2 * 6, (24, 20): 2 * 4}
    weights = stored_tensors(runs / "adamw")
    dense, expert = (
        weights[f"weights/blocks.{name}"].shape[-1]
        for name in ("0.mlp.down.weight", "1.mlp.experts.down_weight")
    )
    counts = [*shapes.items(), ((dense, 20), 3), ((expert, 20), 3 * (4 + 1))]
    extra = sum(count * orthogonalising_flops(MatrixShape(*shape)) for shape, count in counts)
    (adamw,), muon = logged_flops(runs / "adamw"), logged_flops(runs / "zero3-ep2")
    assert muon == pytest.approx([step * (adamw + extra) for step in (1, 2, 3, 4)])
