"""Which tokens TREAD keeps, and when. The route itself is in tests/models/test_modern_block.py."""

import pytest
import torch

from moediff.data.stream import ExampleStream
from moediff.engine.job import job_of
from moediff.engine.models import Models
from moediff.errors import UserError
from moediff.moe.context import RoutingContext
from tests.support.images import random_image, save_images
from tests.support.modern import TREAD
from tests.support.plain import filled
from tests.support.runs import RandomWeightsRecipe, tiny_config


def recipe_with(*overrides):
    return RandomWeightsRecipe.from_config(tiny_config("unused", "promoe_tc", *overrides))


def batch_of(recipe, positions):
    return ExampleStream(recipe.examples, 0).batch(positions)


def test_each_example_keeps_its_own_uniform_choice_and_the_same_noise():
    recipe = recipe_with(TREAD, "tread.drop_fraction=0.3")
    batch, plain = batch_of(recipe, range(1000)), batch_of(recipe_with(), range(1000))
    kept = batch.pop("kept_tokens")
    assert kept.shape == (1000, 16 - 4)
    assert (kept.diff() > 0).all()
    assert (kept.flatten().bincount() - 750).abs().max() < 4 * (1000 * 0.75 * 0.25) ** 0.5
    assert torch.equal(batch_of(recipe, range(7, 9))["kept_tokens"], kept[7:9])
    torch.testing.assert_close(batch, plain, rtol=0, atol=0)


def test_all_tokens_pass_after_the_stop_step_and_in_evaluation():
    def losses(recipe, step, is_training=True):
        job, recipe.step = job_of(recipe), step
        model = filled(job.build_model(), job.initial_weights()).train(is_training)
        compute = job.losses if is_training else job.held_out_losses
        result = compute(Models(model, model), batch_of(recipe, range(4)), RoutingContext())
        return (result.losses["mse"] if is_training else result["loss"].mean()).item()

    routed, plain = recipe_with(TREAD, "tread.stop_step=3"), recipe_with()
    assert losses(routed, 2) != losses(plain, 2)
    assert losses(routed, 3) == losses(plain, 3)
    assert losses(routed, 0, is_training=False) == losses(plain, 0, is_training=False)


class Direct(RandomWeightsRecipe):
    def losses(self, model, batch):
        return model(batch["noise"], batch["time"], batch["label"]).sample.square().mean()


@pytest.mark.parametrize("section", [TREAD, "extra_losses.mean.name=tests.support.own_parts.Reconstruction"])
def test_a_recipe_that_would_bypass_a_method_is_refused(section):
    def one_pass(*overrides):
        recipe = Direct.from_config(tiny_config("unused", "dense", *overrides))
        model = filled(job_of(recipe).build_model(), job_of(recipe).initial_weights())
        job_of(recipe).losses(Models(model, model), batch_of(recipe, range(2)), RoutingContext())

    one_pass()
    with pytest.raises(UserError, match=rf"does not call self\.predict\(\), so {section[:5]}"):
        one_pass(section)


def test_the_default_route_is_the_papers():
    assert recipe_with("tread={}", "model.depth=28").methods.tread.blocks == range(2, 25)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["tread={}"], r"last_block is 0 \(its default is the depth less 4\)"),
        (["tread.last_block=4"], "blocks run from 0 to 3"),
        ([TREAD, "tread.drop_fraction=0.01"], "drops none of a sample's 16 tokens"),
        ([TREAD, "tread.drop_fraction=1"], "less than 1"),
        (
            [TREAD, "tread.drop_fraction=0.2", "parallel.sequence_parallel=2", "model.num_heads=4"],
            "keeps 13 of 16 tokens",
        ),
        ([TREAD, "model.attention=tests.support.own_layers.RopeAttention"], "do not fill its grid"),
    ],
)
def test_mistakes_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        recipe_with(*overrides)


def test_the_ranks_must_share_every_buckets_tokens_and_its_kept_ones(tmp_path):
    for number, path in enumerate(sorted(save_images(tmp_path, 12).glob("*/*"))):
        random_image(number, [(16, 16), (20, 40)][number % 2]).save(path)
    data = "data.kind=folder", f"data.path={tmp_path}", "data.buckets=true", "model.num_heads=4"
    assert sorted(recipe_with(*data).data.tokens_by_bucket().values()) == [4 * 4, 3 * 6]
    with pytest.raises(UserError, match="must divide the 18 tokens of the bucket"):
        recipe_with(*data, "parallel.sequence_parallel=4")
    with pytest.raises(UserError, match="keeps 9 of 18 tokens"):
        recipe_with(*data, "parallel.sequence_parallel=2", TREAD)
