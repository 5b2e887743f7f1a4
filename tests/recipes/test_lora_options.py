"""What the LoRA recipe makes of its config: its loss, its examples, and its refusals."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, PixArtAlphaPipeline

from moediff.data.stream import ExampleStream
from moediff.engine.job import job_of
from moediff.engine.models import Models
from moediff.errors import UserError
from moediff.moe.context import RoutingContext
from moediff.recipes.lora.recipe import LoraRecipe
from tests.support.lora import captioned, lora_recipe, save_dit
from tests.support.plain import filled
from tests.support.text import save_captioned_folder, save_tiny_pixart


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora-options")
    save_tiny_pixart(folder / "pixart")
    save_captioned_folder(folder / "images", captions=["a fox"])
    return folder


def pixart_recipe(folder, *overrides):
    return lora_recipe(
        "unused", folder / "pixart", *captioned(folder / "images"), *overrides, kind=LoraRecipe
    )


def first_batch(recipe, size):
    return ExampleStream(recipe.examples, 0).batch(range(size))


def test_the_first_loss_is_that_of_diffusers_model_with_empty_prompts_and_no_variance_term(folder):
    recipe = pixart_recipe(folder, "prompt_dropout=0.5")
    batch, model = first_batch(recipe, 8), filled(recipe.build_model(), recipe.initial_weights())
    losses = job_of(recipe).losses(Models(model, model), batch, RoutingContext()).losses

    reference, time = PixArtAlphaPipeline.from_pretrained(folder / "pixart"), batch["time"].long()
    prompts = ["" if dropped else "a fox" for dropped in batch["dropped"]]
    assert set(prompts) == {"", "a fox"}
    captions, mask, *_ = reference.encode_prompt(prompts, False, max_sequence_length=12)
    noised = DDPMScheduler().add_noise(recipe.data.clean_samples(batch), batch["noise"], time)
    output = reference.transformer(noised, captions, time, encoder_attention_mask=mask).sample
    torch.testing.assert_close(losses, {"mse": F.mse_loss(output[:, :4], batch["noise"])})

    recipe = pixart_recipe(folder, "objective.variance_loss=true")
    assert job_of(recipe).losses(Models(model, model), batch, RoutingContext()).losses.keys() == {"mse", "vb"}


def test_noise_is_offset_for_each_sample_and_channel_and_prompts_drop_at_their_rate(folder):
    plain = first_batch(pixart_recipe(folder, "prompt_dropout=0"), 200)
    changed = first_batch(pixart_recipe(folder, "prompt_dropout=0.3", "objective.noise_offset=0.1"), 200)
    shift = (changed["noise"] - plain["noise"]).flatten(2)
    assert shift.std(2).max() < 1e-6
    np.testing.assert_allclose((shift[..., 0] / 0.1).T.cov(), np.eye(4), atol=0.3)
    assert not plain["dropped"].any()
    assert changed["dropped"].float().mean() == pytest.approx(0.3, abs=0.1)


def test_a_label_drops_to_the_null_label_if_the_base_has_one(tmp_path):
    base = save_dit(tmp_path / "base", "dense")
    assert (first_batch(lora_recipe("unused", base, "prompt_dropout=1"), 8)["label"] == 10).all()
    assert (first_batch(lora_recipe("unused", base, "prompt_dropout=0"), 40)["label"] < 10).all()
    with pytest.raises(UserError, match="no null condition, so prompt_dropout must be 0"):
        lora_recipe(
            "unused",
            save_dit(tmp_path / "no-null", "dense", "model.class_dropout_prob=0", "sample.guidance=1"),
        )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lora.targets=[to_q,proj_in]", "'proj_in', which matches no layer of this PixArtTransformer2DModel"),
        ("lora.targets=to_q", r"lora.targets: give a list of layers, such as \[to_q, to_v\]"),
        ("lora.targets=[]", "lora.targets: give a list"),
        ("lora.rank=0", "lora.rank should be greater than 0"),
        ("lora.rank=100000000", "lora.rank should be less than or equal to 1024"),
        ("base.checksum=abc", "but base.checksum is abc"),
    ],
)
def test_refusals(folder, override, message):
    with pytest.raises(UserError, match=message):
        pixart_recipe(folder, override)
