import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from moediff.cli.main import main
from moediff.config.loading import dump_config
from moediff.config.schema import EmaConfig
from moediff.config.timetable import Timetable
from moediff.data.images import samples_to_bytes
from moediff.engine.optim.schedule import Schedule
from moediff.engine.zero.ema import ema_decay
from moediff.errors import UserError
from moediff.inference.generation import image_maker_of
from moediff.inference.loading import open_model
from moediff.recipes.denoise.pixel import PixelRecipe
from moediff.recipes.setting_up import starting_point
from moediff.seeding import random_stream
from tests.support.pixel import PLAIN_UNET, pixel_config, pixel_recipe, save_shades, save_untrained
from tests.support.plain import assert_same_updates, train_plainly
from tests.support.ranks import run_on_ranks
from tests.support.runs import RandomWeightsRecipe, logged_metrics, run_recipe, tiny_config

# At a lower rate, some updates are so small that a weight's last bit exceeds the tolerance.
AUGMENTED = ["augment_probability=0.5", "validation.samples=4", "validation.every=3", "optimizer.lr=0.35"]
IDLE = ("to_k.bias",)  # Softmax cannot see it.
PROBE = ["--level", "3", "9", "--block", "2", "4", "--epochs", "2", "--batch-size", "11", "--lr", "0.02"]


def moe_with_edm(run, *overrides):
    settings = ["objective.kind=edm", "model.depth=2", "train.routing_group_size=4", "train.steps=2"]
    return RandomWeightsRecipe.from_config(tiny_config(run, "promoe_tc", *settings, *overrides))


def probe_arguments(folder, name):
    data = ["--data-kind", "idx", "--data-path", str(folder / "shades")]
    return ["probe", str(folder / "unet"), *PROBE, *data, "--out", str(folder / name)]


def train_all(cluster, folder):
    layout = ["train.activation_checkpointing=true", "train.micro_batch_size=2", "log.preview_every=2"]
    for steps in 2, 3:  # The last step follows a preview and a resume.
        run_recipe(pixel_recipe(folder / "unet", *AUGMENTED, *layout, f"train.steps={steps}"), cluster)
    run_recipe(moe_with_edm(folder / "moe", "parallel.expert_parallel=2", "log.preview_every=2"), cluster)
    assert main(probe_arguments(folder, "two.json")) == 0


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pixel")
    save_shades(folder / "shades")
    run_on_ranks(train_all, 2, folder, timeout=300)
    return folder


def test_zero_3_with_dropout_and_augmentation_matches_one_process(runs):
    assert_same_updates(runs / "unet", train_plainly(pixel_recipe("unused", *AUGMENTED)), idle=IDLE)
    assert any(key.endswith("noise_0.5") for key in logged_metrics(runs / "unet")[-1])


def test_edm_trains_an_moe_as_one_process_does(runs):
    assert_same_updates(runs / "moe", train_plainly(moe_with_edm("unused"), group=4))
    assert open_model(runs / "moe").usage.objective.time_scale == 1000
    assert len(list((runs / "moe/previews").glob("*.png"))) == 1


def test_a_probe_is_the_same_on_any_ranks(runs):
    """The last batch has one image, so a rank has none; and 2 ranks do not divide the 21 test images."""
    assert main(probe_arguments(runs, "one.json")) == 0
    one, two = (json.loads((runs / name).read_text()) for name in ("one.json", "two.json"))
    assert one == two
    assert one["pictures"] == {"train": 45, "validation": 5, "test": 21}


def cells(path):
    """Of a preview with one row of 8×8 images."""
    pixels = np.asarray(Image.open(path), dtype=int)
    return np.stack([pixels[2:58:7, left : left + 56 : 7] for left in range(2, pixels.shape[1], 58)])


def check_preview(run, recipe, gathered_as=torch.float32):
    stored, shown = open_model(run, "ema"), cells(max((run / "previews").glob("*.png")))
    model = stored.load()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
            layer.to(gathered_as).float()
    samples = image_maker_of(stored, model, torch.device("cpu")).numbered_images(0, range(3))
    assert np.abs(shown[:3] - samples[..., 0]).max() <= 1
    real = samples_to_bytes(
        np.stack([recipe.data.read(index, None, 0)["data"] for index in range(len(recipe.data))])
    )
    assert [(real[..., 0] == cell).all((1, 2)).any() for cell in shown] == [False] * 3 + [True] * 3


def test_previews_show_ema_samples_and_then_real_images(runs):
    check_preview(runs / "unet", pixel_recipe("unused"))


def test_the_augmented_image_is_the_target_and_held_out_ones_stay_plain():
    recipe = pixel_recipe("unused", "augment_probability=0.12", "validation.samples=4")
    plain, kinds, dropout_seeds = recipe.data.read(0, None, 0)["data"], set(), set()
    for seed in range(30):
        example = recipe.examples.example(0, random_stream(seed))
        label = recipe.condition(example)["augmentation"]
        flipped = np.flip(plain, [axis for axis, bit in zip((2, 1), label, strict=False) if bit])
        assert np.array_equal(recipe.data.clean_samples(example), flipped) != label[2:].any()
        kinds.add((label[0], label[2:].any()))
        dropout_seeds.add(int(recipe.condition(example)["dropout_seeds"]))
    assert (len(kinds), len(dropout_seeds)) == (4, 30)

    held_out = recipe.held_out_example(1)
    assert np.array_equal(held_out["data"], recipe.data.read(recipe.examples.held_out[1], None, 0)["data"])
    assert "augmentation" not in recipe.condition(held_out)


@pytest.mark.parametrize(
    ("name", "kind", "preset", "gpus", "batch", "epochs", "warmup", "dropout", "decay", "augment"),
    [
        ("ddpm_cifar10", "ddpm", "ddpm", 4, 128, 2000, 13, 0.1, 0.9999, 0),
        ("edm_cifar10", "edm", "ddpm", 4, 128, 2000, 200, 0.13, 0.9993, 0),
        ("ddpmpp_cifar10", "ddpm", "ddpmpp", 4, 64, 2000, 13, 0.1, 0.9999, 0),
        ("edmpp_cifar10", "edm", "ddpmpp", 4, 64, 2000, 200, 0.13, 0.9993, 0),
        ("edmpp_aug_cifar10", "edm", "ddpmpp", 8, 64, 4000, 200, 0.13, 0.9993, 0.12),
    ],
)
def test_published_recipes(name, kind, preset, gpus, batch, epochs, warmup, dropout, decay, augment):
    config = pixel_config("unused", name=name)
    assert (config.objective.kind, config.model.preset, config.model.dropout) == (kind, preset, dropout)
    assert (config.augment_probability, config.data.flip) == (augment, not augment)
    assert config.ema == EmaConfig(decay=decay, warmup="power")
    timetable = Timetable(config, 50_000)
    assert timetable.steps == pytest.approx(epochs * 50_000 / (gpus * batch), abs=1)
    rates = [
        Schedule(config, timetable)(step) for step in (0, 90, timetable.steps_in(1), timetable.steps - 1)
    ]
    assert rates == pytest.approx([1e-4 * gpus * share for share in (1 / warmup, 1 / warmup, 2 / warmup, 1)])


def test_a_new_network_gets_the_published_conventions():
    config = starting_point(pixel_config("unused", "objective.kind=ddpm", "sample.steps=7")).config
    assert config.objective.time_input == "fraction"
    assert (config.sample.solver, config.sample.spacing, config.sample.clip, config.sample.steps) == (
        "ddim",
        "leading",
        True,
        7,
    )
    assert starting_point(pixel_config("unused")).config.objective.time_scale == 1


def test_the_power_warm_up_is_ema_pytorchs():
    want = load_file(Path(__file__).parents[1] / "parity/pixel/ema.safetensors")
    for decay in 0.9999, 0.9993:
        got = [ema_decay(EmaConfig(decay=decay, warmup="power"), k) for k in want["k"].tolist()]
        np.testing.assert_allclose(got, want[f"decay_{decay}"], rtol=1e-6, atol=1e-6)
    averages = [torch.zeros_like(want["online"][0])]
    for k, weight in enumerate(want["online"], start=1):
        averages.append(averages[-1].lerp(weight, 1 - ema_decay(EmaConfig(decay=0.95, warmup="power"), k)))
    np.testing.assert_allclose(torch.stack(averages[1:]), want["ema_0.95"], rtol=1e-6, atol=1e-6)


def test_init_from_brings_its_network_and_conventions(tmp_path):
    source = save_untrained(tmp_path / "source", *PLAIN_UNET, "seed=4", "sample.eta=0.5")
    (bare := tmp_path / "bare.yaml").write_text("recipe: pixel\ndata: {kind: digits}\ntrain: {steps: 1}\n")
    recipe = PixelRecipe.from_config(
        pixel_config(tmp_path / "run", f"init_from={source}", "model.dropout=0.5", name=bare)
    )
    stored = open_model(source)
    assert recipe.network.architecture == stored.network.architecture | {"dropout": 0.5}
    assert (recipe.config.objective, recipe.config.sample) == (stored.usage.objective, stored.usage.sample)
    assert torch.equal(recipe.initial_weights()("conv_in.weight", 0, 9), stored.read("conv_in.weight", 0, 9))

    (tmp_path / "config.yaml").write_text(dump_config(recipe.config))
    assert (
        PixelRecipe.from_config(pixel_config(tmp_path / "run", name=tmp_path / "config.yaml")).config
        == recipe.config
    )

    shutil.move(source, tmp_path / "run")  # As if the run had saved, and its source were gone.
    resumed = PixelRecipe.from_config(
        pixel_config(tmp_path / "run", f"init_from={source}", "model.dropout=0.5", name=bare)
    )
    assert (resumed.network, resumed.config) == (recipe.network, recipe.config)
    for origin in "null", save_untrained(tmp_path / "replaced"):
        start = starting_point(pixel_config(tmp_path / "run", f"init_from={origin}", name=bare))
        assert (start.network, start.config.objective) == (stored.network, stored.usage.objective)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["objective.kind=ddpm", "augment_probability=0.1"], "is for objective.kind=edm"),
        (["init_from={source}", "augment_probability=0.1"], "cannot take its label"),
        (["init_from={source}", "model.widths=[6, 12]"], r"model.widths was \(6, 6\) and is now \(6, 12\)"),
        (["init_from={source}/missing"], "init_from: "),
        ([f"init_from={Path(__file__).parents[1]}/tools/export-version-1"], "holds a DiT"),
        (["objective.kind=flow"], "should be 'ddpm' or 'edm'"),
        (["sample.guidance=2"], "cannot be guided"),
        (["sample.steps=1"], "2 steps or more"),
        (["data.kind=cache", "data.path=x"], "holds latents"),
    ],
)
def test_mistakes_are_refused(source, overrides, message):
    with pytest.raises(UserError, match=message):
        pixel_recipe("unused", *(override.format(source=source) for override in overrides))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_untrained(tmp_path_factory.mktemp("source"))


def test_the_dit_refuses_augmentation():
    with pytest.raises(UserError, match="the DiT cannot take the label"):
        tiny_config("unused", "dense", "objective.kind=edm", "augment_probability=0.12")


LAYOUTS = {
    "0": ["parallel.zero_stage=0", "data.workers=1"],
    "1": ["parallel.zero_stage=1", "train.activation_checkpointing=true"],
    "2": ["parallel.zero_stage=2", "train.micro_batch_size=1"],
    "bf16": ["train.precision=bf16", "train.activation_checkpointing=true", "log.preview_every=3"],
    "fp16": ["train.precision=fp16", "parallel.zero_stage=1", "log.preview_every=3"],
}


def train_layouts(cluster, folder):
    for name, layout in LAYOUTS.items():
        run_recipe(pixel_recipe(folder / name, *AUGMENTED, *layout), cluster)
    (folder / "bf16.json").write_text('{"bf16": {"enabled": true}, "zero_optimization": {"stage": 3}}')
    weights = [f"parallel.deepspeed_config={folder}/bf16.json", "train.precision=bf16", "log.preview_every=3"]
    run_recipe(pixel_recipe(folder / "bf16_weights", *AUGMENTED, *weights), cluster)


@pytest.mark.thorough
def test_other_stages_and_precisions(tmp_path):
    run_on_ranks(train_layouts, 2, tmp_path, timeout=600)
    baseline = train_plainly(pixel_recipe("unused", *AUGMENTED))
    for stage in "012":
        assert_same_updates(tmp_path / stage, baseline, idle=IDLE)
    for name in "bf16", "bf16_weights":  # fp16 skips batches while it finds its loss scale.
        last, wanted = (logged_metrics(tmp_path / run)[-1]["loss"] for run in (name, "0"))
        assert last == pytest.approx(wanted, rel=0.02)
        assert list((tmp_path / name / "previews").glob("*.png"))
    check_preview(tmp_path / "fp16", pixel_recipe("unused"))  # In fp32, whatever the run's precision.
    check_preview(tmp_path / "bf16", pixel_recipe("unused"), gathered_as=torch.bfloat16)
