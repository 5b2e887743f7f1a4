"""`recipe: finetune` on any base, and `data.image_size`."""

import numpy as np
import pytest
import torch

from moediff.cli.main import main
from moediff.distributed.cards import CARDS
from moediff.errors import UserError
from moediff.inference.loading import open_model
from moediff.recipes.registry import load_recipe_config
from moediff.recipes.setting_up import make_recipe
from moediff.tools.plan.from_config import read_config, workload_from_config
from moediff.tools.plan.options import fewest_gpus, option_for
from moediff.tools.plan.timing import Hardware
from tests.support.images import save_images
from tests.support.lora import save_dit
from tests.support.ranks import start_training
from tests.support.text import save_captioned_folder, save_tiny_pixart

CONFIG = """
recipe: finetune
train: {steps: 1, global_batch_size: 4}
optimizer: {lr: 0.01}
log: {preview_every: 0}
sample: {steps: 2, weights: live}
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "tune.yaml").write_text(f"{CONFIG}output_dir: {tmp_path / 'run'}")
    return str(tmp_path / "tune.yaml")


def recipe_of(config, *overrides):
    return make_recipe(load_recipe_config(config, overrides, print))


def test_all_weights_train_at_the_new_size_and_the_run_needs_no_base_afterwards(config, tmp_path):
    base, images = save_tiny_pixart(tmp_path / "base"), save_captioned_folder(tmp_path / "images", 4)
    keys = [f"base.path={base}", f"data.path={images}", "data.image_size=24", "sample.prompts=[fox]"]
    with start_training(1, tmp_path, ["--config", config, *keys]) as started:
        assert "4 images of 24×24 pixels" in started.expect(0)
    before, after = open_model(base), open_model(tmp_path / "run")
    assert not [name for name in before.shapes if torch.equal(before.tensor(name), after.tensor(name))]

    (base / "transformer").rename(tmp_path / "gone")
    assert main(["sample", str(tmp_path / "run"), "--num", "1", "--out", str(tmp_path / "samples")]) == 0
    assert np.load(tmp_path / "samples/samples.npz")["arr_0"].shape == (1, 24, 24, 3)
    further = recipe_of(
        config, f"base.path={tmp_path / 'run'}", f"data.path={images}", f"output_dir={tmp_path}/next"
    )
    assert further.data.source.model.shape == (4, 12, 12)


def test_other_classes_get_a_new_label_table_and_all_else_is_the_bases(config, tmp_path):
    save_dit(tmp_path / "base", "promoe_tc")
    recipe = recipe_of(
        config, f"base.path={tmp_path / 'base'}", f"data.path={save_images(tmp_path / 'images', 6)}"
    )
    read, base = recipe.initial_weights(), open_model(tmp_path / "base")
    assert (recipe.num_classes, recipe.examples.drop_probability) == (3, 0.1)
    changed = [name for name, shape in recipe.network.shapes.items() if shape != base.shapes[name]]
    assert changed == ["label_embedding.weight"]
    for name in base.shapes.keys() - changed:
        assert torch.equal(read(name, 0, base.tensor(name).numel()), base.tensor(name).flatten())


@pytest.mark.parametrize(
    ("override", "message"),
    [("data.image_size=18", "needs a multiple of 4"), ("base.dtype=bf16", "finetune trains all of it")],
)
def test_mistakes_are_named(config, tmp_path, override, message):
    base, images = save_tiny_pixart(tmp_path / "base"), save_captioned_folder(tmp_path / "images", 4)
    with pytest.raises(UserError, match=message):
        recipe_of(config, f"base.path={base}", f"data.path={images}", override)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "fewest"), [("nucleus_finetune", 8), ("nucleus_lora", 1), ("hidream_lora", 1)]
)
def test_the_bundled_configs_fit_eight_h100s_by_plan(name, fewest):
    config, node = read_config(name, []), Hardware(1, 8, "h100", CARDS["h100"])
    workload = workload_from_config(config)
    assert option_for(workload, config, node).fits
    assert fewest_gpus(workload, config, node)[0] == fewest
