"""REPA and iREPA: the teacher, the losses, the feature cache and the cost."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from moediff.cli.main import main
from moediff.config.loading import load_config
from moediff.data.stream import ExampleStream
from moediff.engine.job import job_of
from moediff.engine.models import Models
from moediff.errors import UserError
from moediff.moe.context import RoutingContext
from moediff.recipes.alignment.feature_cache import FeatureCache
from moediff.recipes.alignment.teacher import Teacher
from moediff.recipes.denoise.presets import PretrainConfig
from tests.support.images import save_images
from tests.support.modern import TREAD, save_teacher
from tests.support.plain import filled
from tests.support.runs import TINY, RandomWeightsRecipe, tiny_config
from tests.support.text import pixart_recipe, save_captioned_folder, save_tiny_pixart
from tests.support.vae import save_small_vae

NARROW = "repa.projector_width=7"


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_teacher(tmp_path_factory.mktemp("teacher"))


def recipe_with(teacher, *overrides, family="dense"):
    config = tiny_config("unused", family, f"repa.teacher={teacher}", *overrides)
    return RandomWeightsRecipe.from_config(config)


def one_pass(recipe, step=0):
    """The model, the batch, the losses, and each block's output."""
    job, outputs, recipe.step = job_of(recipe), [], step
    model = filled(job.build_model(), job.initial_weights())
    for block in model.blocks:
        block.register_forward_hook(lambda _block, _inputs, output: outputs.append(output.tokens))
    batch = ExampleStream(job.examples, 0).batch(range(4))
    return model, batch, job.losses(Models(model, model), batch, RoutingContext()).losses, outputs


def cosines(a, b):
    return (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


@pytest.mark.parametrize("channels", [1, 3])
def test_the_teacher_is_dinov2_with_repas_preparation(teacher, channels):
    """Pillow's bicubic filter antialiases, so it states the position table independently."""
    from transformers import Dinov2Model

    module = Dinov2Model.from_pretrained(teacher).eval()
    table = module.embeddings.position_embeddings.detach()[0].numpy()
    planes = [Image.fromarray(plane.reshape(9, 9)).resize((4, 4), Image.BICUBIC) for plane in table[1:].T]
    table = np.concatenate([table[:1], np.stack(planes, axis=-1).reshape(16, 12)])
    module.embeddings.position_embeddings = torch.nn.Parameter(torch.from_numpy(table)[None])

    pixels = torch.rand(2, channels, 64, 64, generator=torch.Generator().manual_seed(0))
    rgb = pixels.expand(-1, 3, -1, -1).movedim(1, -1)
    rgb = (rgb - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    expected = module(F.interpolate(rgb.movedim(-1, 1), 56, mode="bicubic")).last_hidden_state[:, 1:]
    found = Teacher(str(teacher))(2 * pixels - 1, (4, 4))
    torch.testing.assert_close(found.flatten(1, 2), expected, rtol=0, atol=1e-4)


def test_a_wide_image_gets_its_features_row_by_row(teacher):
    images, network = torch.zeros(2, 3, 28, 70), Teacher(str(teacher))
    images[1, :, 14:, 42:56] = 1
    plain, marked = network(images, (2, 5))
    assert (marked - plain).norm(dim=-1).argmax() == 1 * 5 + 3


@pytest.mark.parametrize("routes", [False, True])
def test_repa_is_minus_half_the_mean_cosine_of_an_mlp(teacher, routes):
    recipe = recipe_with(teacher, NARROW, "repa.block=1", *[TREAD] * routes)
    model, batch, losses, outputs = one_pass(recipe)
    target = Teacher(str(teacher))(batch["data"], (4, 4)).flatten(1, 2).numpy()
    if routes:
        target = np.stack([own[kept] for own, kept in zip(target, batch["kept_tokens"], strict=True)])

    h, weights = (
        outputs[1].detach().numpy(),
        [each.detach().numpy() for each in model.extra_losses.parameters()],
    )
    assert [each.shape for each in weights[::2]] == [(7, 20), (7, 7), (12, 7)]
    for layer in range(3):
        h = h @ weights[2 * layer].T + weights[2 * layer + 1]
        h = h / (1 + np.exp(-h)) if layer < 2 else h
    assert losses["repa"].item() == pytest.approx(-0.5 * cosines(h, target).mean(), rel=1e-4)


def test_irepa_convolves_and_normalises_over_each_images_tokens(teacher):
    recipe = recipe_with(teacher, "repa.variant=irepa", "model.depth=6", TREAD)
    assert recipe.config.repa.block == 0  # The usual default, 1, lies in the route.
    model, batch, losses, outputs = one_pass(recipe)
    y = Teacher(str(teacher))(batch["data"], (4, 4)).flatten(1, 2).numpy()
    y = (y - 0.6 * y.mean(1, keepdims=True)) / (y.std(1, ddof=1, keepdims=True) + 1e-6)

    weight, bias = (each.detach().numpy() for each in model.extra_losses.parameters())
    h = np.pad(outputs[0].detach().numpy().reshape(4, 4, 4, 20), [(0, 0), (1, 1), (1, 1), (0, 0)])
    projected = bias + sum(h[:, i : i + 4, j : j + 4] @ weight[:, :, i, j].T for i, j in np.ndindex(3, 3))
    assert losses["repa"].item() == pytest.approx(-cosines(projected.reshape(4, 16, 12), y).mean(), rel=1e-4)


@pytest.mark.parametrize("variant", [NARROW, "repa.variant=irepa"])
def test_from_the_stop_step_on_the_teacher_rests_and_the_projector_gets_zero_gradients(teacher, variant):
    recipe = recipe_with(teacher, variant, "repa.stop_step=5")
    assert one_pass(recipe, step=4)[2]["repa"] != 0
    recipe.methods.alignment.teacher.module = None
    model, _, losses, _ = one_pass(recipe, step=5)
    sum(losses.values()).backward()
    assert losses["repa"] == 0
    assert all(
        weight.grad is not None and not weight.grad.any() for weight in model.extra_losses.parameters()
    )


@pytest.mark.parametrize(("depth", "block"), [(28, 7), (24, 7), (12, 3), (2, 0)])
def test_the_defaults_are_the_papers(teacher, depth, block):
    repa = recipe_with(teacher, f"model.depth={depth}").config.repa
    assert (repa.block, repa.weight, repa.projector_width) == (block, 0.5, 2048)


@pytest.mark.parametrize("family", ["dense", "expert_choice"])
@pytest.mark.parametrize("overrides", [(NARROW, "repa.block=1"), ("repa.variant=irepa",)])
def test_the_compute_equals_torchs_count_in_each_phase(teacher, family, overrides):
    stops = "tread.stop_step=1", "repa.stop_step=2", "model.kernel=reference", "model.mlp=swiglu"
    recipe = recipe_with(teacher, TREAD, *overrides, *stops, family=family)
    total = 0
    for step in range(2):
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            sum(one_pass(recipe, step)[2].values()).backward()
        total += counter.get_total_flops()
        assert 4 * sum(recipe.methods.compute_until(step + 1)) == total
    (model, taught), (later, still_taught) = map(recipe.methods.compute_until, (2, 3))
    assert (later - model, still_taught) == (recipe.network.training_flops(), taught)


def test_cached_latents_are_aligned_like_the_images_that_they_came_from(teacher, tmp_path):
    vae, images = save_small_vae(tmp_path / "vae"), save_images(tmp_path / "images", 8)
    keys = (
        "model.in_channels=4",
        f"vae.path={vae}",
        "data.kind=folder",
        f"data.path={images}",
        "data.flip=true",
    )
    for name, *flags in ("with", "--images"), ("without",):
        out = "--out", str(tmp_path / name)
        assert main(["cache", "--config", str(TINY), *out, *flags, "output_dir=unused", *keys]) == 0
    live = one_pass(recipe_with(teacher, NARROW, *keys))[2]
    cached = one_pass(
        recipe_with(teacher, NARROW, *keys, "data.kind=cache", f"data.path={tmp_path / 'with'}")
    )
    assert cached[2]["repa"].item() == pytest.approx(live["repa"].item(), rel=1e-3)  # Latents are rounded.
    with pytest.raises(UserError, match=r"(?s)repa's teacher needs each sample's image.*--images"):
        recipe_with(teacher, *keys, "data.kind=cache", f"data.path={tmp_path / 'without'}")


def test_a_pixart_is_aligned_in_a_wide_bucket(teacher, tmp_path):
    images = save_captioned_folder(tmp_path / "images", sizes=[(20, 40)])
    start = f"init_from={save_tiny_pixart(tmp_path / 'base')}", f"data.path={images}"
    job = job_of(pixart_recipe(*start, f"repa={{teacher: {teacher}, variant: irepa}}"))
    model, batch = (
        filled(job.build_model(), job.initial_weights()),
        ExampleStream(job.examples, 0).batch(range(4)),
    )
    job.losses(Models(model, model), batch, RoutingContext()).losses["repa"].backward()
    assert batch["noise"].shape[2] != batch["noise"].shape[3]
    assert model.transformer_blocks[0].attn1.to_q.weight.grad.any()
    assert model.transformer_blocks[1].attn1.to_q.weight.grad is None


def test_a_pass_without_gradients_is_neither_routed_nor_aligned(teacher):
    recipe = recipe_with(teacher, NARROW, TREAD)
    model, batch, _, outputs = one_pass(recipe)
    with torch.no_grad():
        assert recipe.predict(model, batch["noise"], batch["time"], batch).losses == {}
    assert [output.shape[1] for output in outputs] == [16, 8, 8, 16, 16, 16, 16, 16]


def test_promoe_xl_fast_trains_at_a_tiny_size(teacher):
    model = "model={hidden_size: 16, num_heads: 2, input_size: 4, num_classes: 3, moe: {num_experts: 2}}"
    config = load_config(
        PretrainConfig, "promoe_xl_fast", [model, f"repa.teacher={teacher}", NARROW, "data.kind=synthetic"]
    )
    losses = one_pass(RandomWeightsRecipe.from_config(config))[2]
    assert losses.keys() == {"mse", "direction", "repa", "contrastive"}
    assert all(loss.isfinite() and loss.requires_grad for loss in losses.values())


def test_the_cache_runs_the_teacher_once_for_each_image(teacher, tmp_path):
    network, images, seen = Teacher(str(teacher)), torch.rand(5, 1, 8, 8), []
    expected = network(images, (4, 4))
    network.module.layernorm.register_forward_hook(lambda _norm, _inputs, output: seen.append(len(output)))
    first = FeatureCache(tmp_path / "new" / "features", network)(images[:3], (4, 4))
    again = FeatureCache(tmp_path / "new" / "features", network)(images.flip(0), (4, 4)).flip(0)
    assert seen == [3, 2]
    assert torch.equal(first, again[:3])
    torch.testing.assert_close(again, expected, rtol=1e-3, atol=1e-5)


def test_the_cache_keeps_teachers_grids_and_mirror_images_apart(teacher, tmp_path):
    images, other = torch.rand(1, 1, 8, 8), save_teacher(tmp_path / "other", seed=1)
    uses = [(teacher, images, 4), (other, images, 4), (teacher, images, 2), (teacher, images.flip(3), 4)]
    for folder, values, side in uses:
        network = Teacher(str(folder))
        found = FeatureCache(tmp_path / "features", network)(values, (side, side))
        assert torch.equal(found, network(values, (side, side)).half().float())


def test_other_files_are_not_taken_for_a_cache(teacher, tmp_path):
    (tmp_path / "notes").write_text("my notes\n" * 100)
    with closing(sqlite3.connect(tmp_path / "database")) as database:
        database.execute("CREATE TABLE mine (x)")
    for file in tmp_path / "notes", tmp_path / "database":
        before = file.read_bytes()
        with pytest.raises(UserError, match=r"Cannot use .* as repa\.feature_cache"):
            recipe_with(teacher, f"repa.feature_cache={file}")
        assert file.read_bytes() == before


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["repa.block=4"], "repa.block is 4, but the model has 4 block"),
        (["repa.variant=irepa", "repa.block=2", TREAD], "lies in TREAD's route from block 1 to 2"),
        (["repa.variant=irepa", NARROW], "Leave out projector_width"),
        (["repa.variant=irepa", "model.patch_size=8"], "needs at least 2"),
        (["repa.teacher_checksum=abc"], "Give the path of the right teacher"),
        (["repa.teacher=./no/such/folder"], "Set repa.teacher to"),
        (["repa.feature_cache=unused", "data.kind=synthetic"], "no image comes twice"),
        (["extra_losses.repa.name=tests.support.own_parts.Reconstruction"], "has a name that is taken"),
    ],
)
def test_mistakes_are_refused(teacher, overrides, message):
    with pytest.raises(UserError, match=message):
        recipe_with(teacher, *overrides)
