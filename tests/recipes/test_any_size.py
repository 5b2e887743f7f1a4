"""The DiT at other sizes than its own: the model, buckets, sampling and `init_from`."""

import json

import numpy as np
import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

from moediff import MoEDiffPipeline, build_model, load_model
from moediff.cli.main import main
from moediff.data.stream import ExampleStream
from moediff.errors import UserError
from moediff.families.dit.family import DiTFamily
from moediff.models import dit_blocks
from moediff.models.embeddings import position_table, stretched_positions
from moediff.recipes.denoise.recipe import DenoisingRecipe
from tests.support.images import CLASSES, random_image
from tests.support.lora import random_dit, save_dit
from tests.support.plain import assert_same_updates, filled, train_plainly
from tests.support.ranks import run_on_ranks
from tests.support.report import report, save_run
from tests.support.runs import FAMILIES, TINY, RandomWeightsRecipe, run_recipe, saved_steps, tiny_config
from tests.support.text import save_tiny_pixart
from tests.support.vae import save_small_vae

TIMES, LABELS = torch.tensor([20.0, 900]), torch.tensor([2, 10])
LATENTS = "model.in_channels=4", "data.flip=true"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("sizes")
    for name, sizes in {"images": [(16, 16), (12, 24), (24, 12)], "odd": [(30, 16)]}.items():
        for number in range(18):
            (folder := home / name / CLASSES[number // 6]).mkdir(parents=True, exist_ok=True)
            random_image(number, sizes[number % len(sizes)]).save(folder / f"{number:02d}.png")
    save_small_vae(home / "vae")
    save_dit(home / "dit", "expert_choice")
    return home


def in_buckets(home, images="images"):
    return "data.kind=folder", f"data.path={home / images}", "data.buckets=true", "model.depth=2"


def test_stretched_positions_keep_the_corners_and_stay_in_order_between_them():
    table = position_table(8, 32)
    own, found = table.view(8, 8, 32), stretched_positions(table, 15, 22).view(15, 22, 32)
    torch.testing.assert_close(found[::2, ::3], own)
    # The sines of the lowest frequency are proportional to the column, and to the row.
    assert (found[:, :, 7].diff(dim=1) > 0).all()
    assert (found[:, :, 23].diff(dim=0) > 0).all()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_transposed_model_gives_the_transposed_output(family):
    """Mixing up rows and columns anywhere would break this symmetry."""
    model, mirror = (random_dit(family, "model.kernel=reference").load().double() for _ in range(2))
    with torch.no_grad():
        mirror.position_table.copy_(model.position_table.view(4, 4, -1).transpose(0, 1).flatten(0, 1))
        mirror.patch_embedding.weight.copy_(model.patch_embedding.weight.mT)
        for name, values in model.head.linear.named_parameters():
            mirror.head.linear.get_parameter(name).copy_(
                values.view(2, 2, -1).transpose(0, 1).reshape_as(values)
            )
    x = torch.randn(2, 1, 6, 12, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    output = model(x, TIMES, LABELS).sample
    assert output.shape == (2, 2, 6, 12)
    torch.testing.assert_close(mirror(x.mT, TIMES, LABELS).sample.mT, output, rtol=0, atol=1e-6)


def test_an_attention_module_is_told_the_samples_grid():
    model, grids = random_dit("dense").load(), []
    model.blocks[0].attention.register_forward_pre_hook(lambda _, inputs: grids.append(inputs[1]))
    model(torch.zeros(2, 1, 4, 6), TIMES, LABELS)
    assert grids[0].positions.tolist() == [[row, column] for row in range(2) for column in range(3)]


def test_init_from_at_another_size_starts_as_its_parent_does_at_that_size(home):
    start = f"init_from={home / 'dit'}", "model.depth=2", "model.input_size=16"
    recipe = DenoisingRecipe.from_config(tiny_config("unused", "expert_choice", *start))
    model, x = filled(recipe.build_model(), recipe.initial_weights()).eval(), torch.randn(2, 1, 16, 16)
    assert model.position_table.shape == (1, 64, 20)
    assert torch.equal(model(x, TIMES, LABELS).sample, load_model(home / "dit")(x, TIMES, LABELS).sample)
    config = tiny_config("unused", "expert_choice", *start, "model.patch_size=4")
    with pytest.raises(UserError, match=r"does not fit this model.*patch_size was 2 and is now 4"):
        DenoisingRecipe.from_config(config).initial_weights()


def test_diffusers_format_refuses_positions_that_it_cannot_compute(home, tmp_path, capsys):
    assert main(["export", str(home / "dit"), "--out", str(tmp_path / "out"), "--format", "dit"]) == 2
    assert "positions were stretched" in " ".join(capsys.readouterr().err.split())


def sample(source, out, *options):
    return main(["sample", str(source), "--out", str(out), "--num", "2", "--steps", "2", *map(str, options)])


def test_the_command_and_the_pipeline_draw_the_same_at_another_size(home, tmp_path, capsys):
    assert sample(home / "dit", tmp_path, "--height", 4, "--width", 14) == 0
    images = np.load(tmp_path / "samples.npz")["arr_0"]
    pipeline = MoEDiffPipeline.from_pretrained(home / "dit")
    drawn = pipeline([0, 1], height=4, width=14, num_inference_steps=2, seed=0, output_type="np").images
    assert images.shape == (2, 4, 14, 1)
    np.testing.assert_allclose(255 * drawn, images, atol=1.001)
    assert sample(home / "dit", tmp_path) == 2
    assert "holds other samples: shape was [1, 4, 14]" in " ".join(capsys.readouterr().err.split())
    for size, message in [(7, "multiple of 2 pixels.*Use 6 or 8"), (0, "positive"), (2**18, "the limit is")]:
        with pytest.raises(UserError, match=message):
            pipeline(0, height=size)


def test_a_folder_of_an_earlier_release_is_extended_at_the_models_own_size(home, tmp_path):
    assert sample(home / "dit", tmp_path) == 0
    settings = json.loads((tmp_path / "settings.json").read_text())
    del settings["shape"]
    (tmp_path / "settings.json").write_text(json.dumps(settings))
    assert sample(home / "dit", tmp_path, "--height", 8, "--num", 3) == 0
    assert sample(home / "dit", tmp_path, "--height", 10, "--num", 3) == 2


def test_a_text_model_counts_pixels_through_its_vae(tmp_path, capsys):
    save_tiny_pixart(tmp_path / "pixart")
    assert sample(tmp_path / "pixart", tmp_path / "out", "--prompt", "snow", "--width", 24) == 0
    assert np.load(tmp_path / "out/samples.npz")["arr_0"].shape == (2, 16, 24, 3)
    assert sample(tmp_path / "pixart", tmp_path / "odd", "--prompt", "snow", "--width", 22) == 2
    assert "Use 20 or 24" in " ".join(capsys.readouterr().err.split())


def test_a_network_of_one_size_refuses_another(tmp_path, capsys):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = UNet2DModel(8, 1, 1, block_out_channels=[8], layers_per_block=1, norm_num_groups=2, **blocks)
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained(tmp_path / "unet")
    assert sample(tmp_path / "unet", tmp_path / "out", "--height", 16) == 2
    assert "makes only images of 8×8 pixels" in " ".join(capsys.readouterr().err.split())


def test_sequence_parallelism_refuses_a_bucket_that_it_cannot_split(home):
    config = tiny_config("unused", "dense", *in_buckets(home, "odd"), "parallel.sequence_parallel=2")
    with pytest.raises(UserError, match=r"(?s)15 tokens of the bucket of 10×6 pixels.*1, 3, 5 or 15"):
        DenoisingRecipe.from_config(config)


def test_a_run_of_an_earlier_release_keeps_its_one_bucket(home, tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(DiTFamily, "takes_any_size", False)
        save_run(tmp_path / "old", "dense", *in_buckets(home))
    save_run(tmp_path / "new", "dense", *in_buckets(home))
    old, new = (
        DenoisingRecipe.from_config(tiny_config(tmp_path / run, "dense", *in_buckets(home))).data
        for run in ("old", "new")
    )
    assert old.buckets is None
    assert len(set(new.buckets)) == 3


def test_a_run_with_buckets_has_a_report(home, tmp_path):
    run = save_run(tmp_path / "run", "token_choice", *in_buckets(home))
    assert report(tmp_path / "report.html", run).images


@pytest.mark.thorough
def test_compiled_blocks_serve_more_buckets_than_torchs_own_limit(monkeypatch):
    graphs, compile_ = [], torch.compile

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda *given, **options: compile_(*given, **options, backend=backend)
    )
    monkeypatch.setattr(dit_blocks, "_compiled_computation", dit_blocks._compiled_computation.__wrapped__)
    torch.compiler.reset()
    model = build_model("dit_s", depth=1, hidden_size=8, num_heads=2, kernel="reference")
    model.compile_blocks()
    for columns in range(1, 11):
        model(torch.zeros(2, 4, 4, 2 * columns), TIMES, LABELS)
    torch.compiler.reset()
    assert len(graphs) == 10


SPLIT, SEQUENCE = "parallel.expert_parallel=2", "parallel.sequence_parallel=2"
CASES = {
    "dense": ["train.activation_checkpointing=true", SEQUENCE],
    "token_choice": [SPLIT, "parallel.zero_stage=2"],
    "expert_choice": [SPLIT, SEQUENCE],
    "diffmoe": [SPLIT, "validation.samples=1", "validation.every=2"],
    "promoe_tc": [SPLIT, "train.activation_checkpointing=true", "log.preview_every=4"],
    "promoe_ec": ["parallel.zero_stage=1"],
}


def recipe_for(home, family, *overrides, run=None):
    shared = "train.steps=4", "train.global_batch_size=4", "train.routing_group_size=4", "optimizer.lr=0.2"
    settings = *in_buckets(home), *shared, *CASES[family], *overrides
    return RandomWeightsRecipe.from_config(tiny_config(home / "runs" / (run or family), family, *settings))


def on_latents(home, *overrides):
    return *LATENTS, f"vae.path={home / 'vae'}", *overrides


def cached(home):
    return on_latents(home, "data.kind=cache", f"data.path={home / 'cache'}")


def on_two_ranks(cluster, home):
    for family in CASES:
        run_recipe(recipe_for(home, family), cluster)
    for steps in (2, 4):
        run_recipe(
            recipe_for(home, "promoe_ec", *cached(home), f"train.steps={steps}", run="cached"), cluster
        )


@pytest.fixture(scope="module")
def trained(home):
    settings = "output_dir=unused", *in_buckets(home), *on_latents(home)
    assert main(["cache", "--config", str(TINY), *settings, "--out", str(home / "cache")]) == 0
    run_on_ranks(on_two_ranks, 2, home, timeout=500)
    return home


@pytest.mark.thorough
@pytest.mark.parametrize("family", CASES)
def test_two_ranks_train_on_buckets_as_one_process_does(trained, family):
    recipe = recipe_for(trained, family)
    stream = ExampleStream(recipe.examples, recipe.config.seed)
    assert len({stream.batch(range(4 * step, 4 * step + 4))["noise"].shape for step in range(4)}) > 1
    assert_same_updates(trained / "runs" / family, train_plainly(recipe))


@pytest.mark.thorough
def test_a_cache_of_labelled_buckets_trains_and_resumes_as_its_images_do(trained):
    assert saved_steps(trained / "runs/cached")[-1] == 4
    images = recipe_for(trained, "promoe_ec", *on_latents(trained), run="unused")
    assert_same_updates(trained / "runs/cached", train_plainly(images))
