"""A user's loss on the hidden states of a built-in recipe."""

import json

import pytest
import torch

from moediff import load_model
from moediff.data.stream import ExampleStream
from moediff.engine.job import job_of
from moediff.engine.models import Models
from moediff.errors import UserError
from moediff.moe.context import RoutingContext
from tests.support.lcm import lcm_recipe
from tests.support.lora import lora_recipe, save_dit
from tests.support.plain import assert_same_updates, filled, train_plainly
from tests.support.ranks import run_on_ranks
from tests.support.runs import RandomWeightsRecipe, logged_metrics, run_recipe, stored_tensors, tiny_config

LOSS = {"name": "tests.support.own_parts.Reconstruction", "weight": 0.5, "blocks": [0, 1]}
EXTRA = f"extra_losses.mean={json.dumps(LOSS)}"
SPLIT = "parallel.zero_stage=3", "parallel.expert_parallel=2"
HEADS = "model.num_heads=4", "train.routing_group_size=4"
CASES = {
    "denoise": (*SPLIT, "train.activation_checkpointing=true"),
    "sequence": ("parallel.zero_stage=1", "parallel.sequence_parallel=2"),
    "lcm": (*SPLIT, "train.routing_group_size=4"),
    "lora": SPLIT,
}


def recipe_for(folder, name, *overrides):
    run, overrides = folder / name, (EXTRA, *overrides)
    if name in ("lcm", "lora"):
        return (lcm_recipe if name == "lcm" else lora_recipe)(run, folder / "base", *overrides)
    return RandomWeightsRecipe.from_config(
        tiny_config(run, "token_choice", "model.depth=2", *HEADS, *overrides)
    )


def train_all(cluster, folder):
    for name, layout in CASES.items():
        run_recipe(recipe_for(folder, name, *layout, "train.steps=2"), cluster)
        later = ("parallel.zero_stage=2", "parallel.expert_parallel=1") if name == "denoise" else ()
        run_recipe(recipe_for(folder, name, *layout, *later), cluster)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    save_dit(folder / "base", "token_choice")
    run_on_ranks(train_all, 2, folder, timeout=240)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_with_a_resume_match_one_process(runs, name):
    recipe = recipe_for(runs, name, *CASES[name])
    baseline = train_plainly(recipe, group=recipe.config.train.routing_group)
    assert "extra_losses.mean.projector.0.weight" in baseline[0]
    assert_same_updates(runs / name, baseline)
    assert all(row["mean"] > 0 for row in logged_metrics(runs / name))


@pytest.mark.parametrize("name", ["denoise", "lora"])
def test_its_weights_are_saved_but_are_no_part_of_the_model(runs, name):
    assert "ema/extra_losses.mean.projector.0.weight" in stored_tensors(runs / name)
    assert not any("projector" in key for key in load_model(runs / name).state_dict())


def test_it_gets_the_outputs_of_its_blocks(tmp_path):
    job = job_of(recipe_for(tmp_path, "denoise"))
    model, outputs = filled(job.build_model(), job.initial_weights()), []
    for block in model.blocks:
        block.register_forward_hook(lambda _block, _inputs, output: outputs.append(output.tokens))
    batch = ExampleStream(job.examples, 0).batch(range(4))
    found = job.losses(Models(model, model), batch, RoutingContext()).losses["mean"]
    torch.testing.assert_close(found, 0.5 * model.extra_losses["mean"](outputs, {"clean": batch["data"]}))
    assert job.config.extra_losses["mean"].settings == {"width": 5}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("extra_losses.mean.blocks=[2]", "blocks has 2, but the model has 2 block"),
        ("extra_losses.mean.settings.widht=2", "Unknown key extra_losses.mean.settings.widht. Did you mean"),
        ("extra_losses.mean.name=torch.nn.MSELoss", "not a subclass of moediff's ExtraLoss"),
        (f"extra_losses.lr={json.dumps(LOSS)}", "has a name that is taken"),
    ],
)
def test_mistakes_are_refused(tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        recipe_for(tmp_path, "denoise", override).build_model()
