"""Teachers, EMA targets and frozen parameters, at every stage and with split experts."""

from collections import Counter
from dataclasses import replace

import pytest

from moediff.engine.job import FrozenSource
from moediff.engine.models import Models
from moediff.engine.zero import internals
from tests.support.plain import assert_same_updates, train_plainly
from tests.support.ranks import run_on_ranks
from tests.support.runs import RandomWeightsRecipe, make_trainer, run_recipe, stored_tensors, tiny_config

pytestmark = pytest.mark.thorough

FROZEN = ("patch_embedding.", "blocks.0.", "blocks.1.mlp.experts.down")
LAYOUTS = [(0, 2), (1, 1), (2, 2), (3, 1), (3, 2)]  # The stage, and the EP size.


class Imitation(RandomWeightsRecipe):
    """A partly frozen student learns the sum of a teacher and of its own average."""

    def build_model(self):
        model = super().build_model()
        for name, parameter in model.named_parameters():
            parameter.requires_grad &= not name.startswith(FROZEN)
        return model

    def make_job(self):
        read = self.initial_weights()
        teacher = FrozenSource(self.build_model(), lambda *part: -read(*part))
        return replace(super().make_job(), frozen_models={"teacher": teacher}, calls_average=True)

    def losses(self, student, batch):
        models = Models.behind(student)
        x, t = self.objective.model_inputs(batch["data"], batch["noise"], batch["time"])
        others = [model(x, t, batch["label"]).sample for model in (models.frozen["teacher"], models.average)]
        output = student(x, t, batch["label"]).sample
        return {"mse": (output - sum(others)).square().mean()}


def recipe_for(run, stage=3, experts=1, *overrides):
    layout = [
        f"parallel.zero_stage={stage}",
        f"parallel.expert_parallel={experts}",
        "train.routing_group_size=4",
    ]
    return Imitation.from_config(tiny_config(run, "token_choice", "model.depth=2", *layout, *overrides))


def train_all(cluster, folder):
    for stage, experts in LAYOUTS:
        run = folder / f"{stage}-{experts}"
        run_recipe(recipe_for(run, stage, experts, "train.steps=2"), cluster)
        run_recipe(recipe_for(run, stage, experts), cluster)  # The last step follows a resume.

    for overrides in ([], ["train.precision=bf16", "parallel.deepspeed_config=zero3_offload"]):
        trainer = make_trainer(recipe_for("unused", 3, 1, *overrides), cluster)
        batches = trainer.batches()
        assert all(trainer.step(batches).applied for _ in range(3))
        for model in (trainer.model, *trainer.companions):
            held, whole = Counter(), Counter()  # By parameter, since a flat one has many tensors.
            for placement in model.placements:
                assert placement.parameter.numel() == 0, f"{placement.name} stays gathered"
                held[placement.parameter] += len(internals.local_range(placement)[1])
                whole[placement.parameter] += placement.whole_shape.numel()
            assert all(held[parameter] <= (size + 1) // 2 for parameter, size in whole.items())


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    run_on_ranks(train_all, 2, folder, timeout=240)
    return folder


@pytest.fixture(scope="module")
def baseline():
    return train_plainly(recipe_for("unused"), group=4)


@pytest.mark.parametrize(("stage", "experts"), LAYOUTS)
def test_two_ranks_match_one_process(runs, baseline, stage, experts):
    assert_same_updates(runs / f"{stage}-{experts}", baseline)


def test_checkpoints_leave_out_what_is_frozen(runs):
    names = {key.partition("/")[2] for key in stored_tensors(runs / "3-2")}
    assert "blocks.1.mlp.experts.up_weight" in names
    assert not any(name.startswith(FROZEN) for name in names)
