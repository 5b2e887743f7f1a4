"""`base.dtype=bf16`: half the memory for the frozen weights, and the same run."""

import json

import pytest
import torch

from moediff.engine.job import job_of
from moediff.engine.monitor.setup_report import state_bytes
from moediff.engine.zero import internals
from moediff.errors import UserError
from moediff.recipes.registry import load_recipe_config
from moediff.tools.plan.advice import workload_of
from moediff.tools.plan.estimate import Setup, estimate
from moediff.tools.plan.from_config import workload_from_config
from tests.support.lcm import lcm_recipe
from tests.support.lora import TINY_LORA, captioned, lora_recipe, save_dit
from tests.support.ranks import run_on_ranks
from tests.support.runs import make_trainer, plan_for, run_recipe, saved_steps
from tests.support.text import save_captioned_folder, save_tiny_pixart

EP, BF16 = "parallel.expert_parallel=2", ["base.dtype=bf16", "train.precision=auto"]
# Stage 3 comes last, because DeepSpeed then replaces `F.linear` for the rest of the process.
CASES = {
    "teacher-stage-1": (lcm_recipe, "diffmoe", EP, "parallel.zero_stage=1", "train.routing_group_size=4"),
    **{f"stage-{n}": (lora_recipe, "diffmoe", EP, f"parallel.zero_stage={n}") for n in range(4)},
    "offload": (lora_recipe, "promoe", EP, "parallel.deepspeed_config=zero3_offload"),
    "dora": (lora_recipe, "promoe", EP, "lora.dora=true"),
    "pixart": (lora_recipe, "pixart"),
    "teacher-stage-3": (lcm_recipe, "diffmoe", EP, "parallel.zero_stage=3", "train.routing_group_size=4"),
}


def recipe_for(folder, name, *overrides):
    make, base, *settings = CASES[name]
    data = captioned(folder / "images") if base == "pixart" else []
    return make(folder / "run", folder / base, *data, *settings, *overrides)


def two_steps(recipe, cluster):
    plan = plan_for(recipe, cluster)
    planned = estimate(workload_of(job_of(recipe)), Setup(recipe.config, plan.layout, plan.deepspeed_file))
    trainer = make_trainer(recipe, cluster)
    batches = trainer.batches()
    steps = [trainer.step(batches).scalars() for _ in range(2)]
    models = {"model": trainer.model, "average": trainer.average, **trainer.frozen}
    return {
        "steps": [{key: value.item() for key, value in step.items()} for step in steps],
        "in_bf16": [
            f"{owner}/{placed.name}"
            for owner, model in models.items()
            for placed in (model.placements if model else [])
            if internals.local_weights(placed.parameter).dtype == torch.bfloat16
        ],
        "bytes": state_bytes(trainer),
        "planned": planned.state,
    }


def on_two_ranks(cluster, folder):
    results = {
        name: [
            two_steps(recipe_for(folder, name, *dtype), cluster) for dtype in (["train.precision=bf16"], BF16)
        ]
        for name in CASES
    }
    (folder / f"results-{cluster.rank}.json").write_text(json.dumps(results))
    run_recipe(recipe_for(folder, "stage-3", "train.steps=1"), cluster)
    run_recipe(recipe_for(folder, "stage-3", "train.steps=2", "log.preview_every=2", *BF16), cluster)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bf16")
    save_dit(folder / "diffmoe", "diffmoe")
    return folder


@pytest.fixture(scope="module")
def results(folder):
    save_dit(folder / "promoe", "promoe_tc")
    save_tiny_pixart(folder / "pixart")
    save_captioned_folder(folder / "images")
    run_on_ranks(on_two_ranks, 2, folder, timeout=500)
    return json.loads((folder / "results-0.json").read_text())


@pytest.mark.thorough
@pytest.mark.parametrize("name", CASES)
def test_it_is_the_same_run_as_under_autocast_over_an_fp32_base(results, name):
    """Only DoRA reads the weights outside a matmul, for their norms."""
    wide, narrow = results[name]
    assert narrow["steps"] == [
        pytest.approx(row, rel=2**-8 * (name == "dora"), abs=0) for row in wide["steps"]
    ]


@pytest.mark.thorough
@pytest.mark.parametrize("name", CASES)
def test_only_the_frozen_matrices_are_in_bf16(results, name):
    wide, narrow = (each["in_bf16"] for each in results[name])
    assert not wide
    assert {each.partition("/")[0] for each in narrow} == {"teacher" if "teacher" in name else "model"}
    assert any(each.endswith(("experts.up_weight", "to_q.base_layer.weight")) for each in narrow)
    assert not [
        each for each in narrow if any(part in each for part in ("lora_", "router", "label", "table"))
    ]


@pytest.mark.thorough
@pytest.mark.parametrize("name", [name for name in CASES if name != "offload"])
def test_the_plan_knows_the_memory_that_it_saves(results, name):
    wide, narrow = results[name]
    assert wide["bytes"] > narrow["bytes"]
    assert wide["planned"] - narrow["planned"] == pytest.approx(wide["bytes"] - narrow["bytes"], rel=0.01)


@pytest.mark.thorough
def test_a_run_resumes_with_another_dtype(folder, results):
    assert saved_steps(folder / "run")[-1] == 2
    assert "base.dtype was fp32 and is now bf16" in (folder / "run/train.log").read_text()


def test_a_plan_from_the_config_alone_counts_the_same_weights(folder):
    for name in ("stage-3", "teacher-stage-3"):
        recipe = recipe_for(folder, name, *BF16)
        found = workload_from_config(recipe.config).in_base_dtype(2)
        assert found == workload_of(job_of(recipe)).in_base_dtype(2)
        assert found.split


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_another_precision_is_refused(precision):
    settings = ["output_dir=unused", "base.path=unused", "base.dtype=bf16", f"train.precision={precision}"]
    with pytest.raises(UserError, match=f"cannot compute in {precision}. Set train.precision=bf16"):
        load_recipe_config(str(TINY_LORA), settings, print)
