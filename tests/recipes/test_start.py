"""In every recipe, `init_from` without a `model` brings the architecture, the VAE and the objective along."""

import json
from unittest.mock import patch

import pytest
import torch

from moediff.errors import UserError
from moediff.recipes.inheriting import _merged
from moediff.recipes.registry import load_recipe_config
from moediff.recipes.setting_up import make_recipe
from tests.support.conditional import EDGES, recipe_of, save_untrained, write_config
from tests.support.images import save_images
from tests.support.modern import MODERN_KEYS
from tests.support.pixel import save_untrained as save_unet
from tests.support.report import save_run
from tests.support.text import save_captioned_folder, save_tiny_pixart, save_tiny_sd
from tests.support.vae import save_small_vae

ADAPTERS = {"edges": EDGES | {"mode": "only_self", "optimize": True}}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    latents = "model.in_channels=4", f"vae.path={save_small_vae(home / 'vae')}", "vae.scaling=0.3"
    data = "data.kind=folder", f"data.path={save_images(home / 'images', 6)}"
    objective = "objective.kind=ddpm", "objective.prediction=velocity", "sample.solver=ddim"
    save_run(home / "dit", "promoe_tc", *latents, *data, *objective)
    save_captioned_folder(home / "captioned")
    (home / "bare.yaml").write_text(json.dumps({"train": {"steps": 1, "global_batch_size": 2}}))
    return home


def started(home, source, *overrides, data=("folder", "images")):
    keys = f"output_dir={home / 'new'}", f"data.kind={data[0]}", f"data.path={home / data[1]}"
    return make_recipe(
        load_recipe_config(str(home / "bare.yaml"), [*keys, f"init_from={source}", *overrides], print)
    )


@pytest.mark.parametrize("recipe", ["pretrain", "denoise", "lcm", "lora", "lcm_lora", "conditional_lora"])
def test_a_dit_brings_everything_along(home, recipe):
    adapters = [f"adapters={json.dumps(ADAPTERS)}"] * (recipe == "conditional_lora")
    new = started(home, home / "dit", f"recipe={recipe}", *adapters)
    stored = new.start.stored
    assert new.network.moe.router == "promoe_tc"
    assert new.network.architecture == stored.network.architecture
    assert (new.config.vae.scaling, new.config.objective.prediction) == (0.3, "velocity")
    name = "blocks.0.modulation.bias"
    prefix = "base." * (recipe == "conditional_lora")
    assert torch.equal(new.initial_weights()(prefix + name, 0, 9), stored.read(name, 0, 9))


@pytest.mark.parametrize("save", [save_tiny_pixart, save_tiny_sd])
def test_a_config_that_names_no_recipe_takes_the_family_too(home, tmp_path, save):
    new = started(home, save(tmp_path / "stored"), data=("captioned_folder", "captioned"))
    assert new.network.class_name == new.start.stored.network.class_name
    assert (new.config.objective.kind, new.config.vae.scaling) == ("ddpm", 0.5)


def test_so_does_a_unet(home, tmp_path):
    new = started(home, save_unet(tmp_path / "stored"))
    assert (new.config.model["family"], new.config.objective.kind, new.config.vae) == ("unet", "edm", None)


def test_given_keys_replace_inherited_ones_one_by_one(home):
    keys = "recipe=denoise", "model.moe.balance_weight=0.25", "objective.noise_offset=0.1", "sample.steps=7"
    config = started(home, home / "dit", *keys).config
    assert (config.model["moe"]["balance_weight"], config.model["moe"]["num_experts"]) == (0.25, 4)
    assert (config.objective.noise_offset, config.objective.prediction) == (0.1, "velocity")
    assert (config.sample.steps, config.sample.solver) == (7, "ddim")


def test_another_attention_does_not_inherit_the_settings_of_the_stored_one():
    stored = {"attention": "mine.Rope", "attention_settings": {"base": 10}, "depth": 2}
    assert _merged(stored, {"attention": "standard"}) == {"attention": "standard", "depth": 2}
    assert _merged(stored, {"attention": "mine.Rope"}) == stored


def test_other_data_give_a_new_label_table(home, tmp_path):
    for name in "ab":
        save_captioned_folder(tmp_path / name, 2)
    new = started(home, home / "dit", data=("folder", tmp_path))
    assert new.config.model["num_classes"] == 2
    assert len(new.initial_weights()("label_embedding.weight", 0, 3 * 20)) == 60


def test_pretrain_with_a_model_section_still_takes_the_weights_alone(home):
    model = json.dumps(started(home, home / "dit").network.architecture)
    config = started(home, home / "dit", f"model={model}", f"vae.path={home / 'vae'}").config
    assert (config.recipe, config.objective.kind, config.vae.scaling) == ("pretrain", "flow", 0.5)


def test_a_run_of_conditional_adapters_brings_its_base_and_its_adapters(home, tmp_path):
    data = {"kind": "folder", "path": str(home / "images")}
    file = write_config(tmp_path / "first.yaml", home / "dit", ADAPTERS)
    first = recipe_of(file, f"data={json.dumps(data)}")
    new = started(home, save_untrained(first, tmp_path / "stored"), "recipe=conditional_lora")
    assert (new.config.base, new.config.adapters) == (first.config.base, first.config.adapters)
    name = next(name for name in new.outline.state_dict() if name.endswith(".B.weight"))
    assert torch.equal(new.initial_weights()(name, 0, 9), first.initial_weights()(name, 0, 9))


def test_clipping_inherited_latents_gets_a_warning(home):
    with patch("moediff.recipes.denoise.recipe.logger") as logger:
        started(home, home / "dit", "sample.clip=true")
    assert "latents off at ±1" in logger.warning.call_args.args[0]


def test_a_base_is_named_once(home):
    with pytest.raises(UserError, match=r"init_from and base\.path both name the base"):
        started(home, home / "dit", "recipe=lora", f"base.path={home / 'dit'}")


def test_ropes_size_is_inherited_only_with_rope_and_a_student_inherits_no_interval(home, tmp_path):
    guided = "sample.guidance_interval=[0, 0.7]", "model.in_channels=3", "data.kind=folder"
    save_run(tmp_path / "dit", "dense", *MODERN_KEYS, *guided, f"data.path={home / 'images'}")
    larger = started(home, tmp_path / "dit", "recipe=denoise", "model.input_size=16")
    assert (larger.network.settings.rope_input_size, larger.config.sample.guidance_interval) == (8, (0, 0.7))
    assert not started(home, tmp_path / "dit", "recipe=denoise", "model.rope=false").network.settings.rope
    assert started(home, tmp_path / "dit", "recipe=lcm").config.sample.guidance_interval is None
