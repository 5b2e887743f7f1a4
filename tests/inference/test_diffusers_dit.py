"""diffusers' DiT opens as ours, computes and samples the same, and can be trained on."""

import diffusers
import numpy as np
import pytest
import torch

from moediff import MoEDiffPipeline, load_model
from moediff.cli.main import main
from moediff.errors import UserError
from moediff.inference.loading import open_model
from moediff.inference.pipeline import pipeline_of
from moediff.recipes.registry import load_recipe_config
from moediff.recipes.setting_up import make_recipe
from tests.support.diffusers_dit import NAMES, assert_same_outputs, change_json, save_dit_pipeline, their_dit
from tests.support.images import CLASSES, save_images
from tests.support.plain import assert_same_updates, train_plainly
from tests.support.ranks import start_training

UNUSUAL = {"activation_fn": "geglu", "norm_elementwise_affine": True, "attention_bias": False}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"shares_embeddings": True},
        {"norm_eps": 1e-6, "out_channels": None, "patch_size": 4, "num_embeds_ada_norm": 5},
        {"norm_eps": 0.1, "num_layers": 1},
        UNUSUAL,
        *({"activation_fn": name} for name in ("gelu", "geglu-approximate", "swiglu", "linear-silu")),
    ],
)
def test_the_model_computes_what_diffusers_does(tmp_path, changes):
    theirs = their_dit(**changes)
    theirs.save_pretrained(tmp_path)
    ours = load_model(tmp_path)
    assert_same_outputs(ours, theirs)
    assert bool(ours.block_embeddings) == (not changes.keys() & {"shares_embeddings", "num_layers"})


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Laid out like facebook/DiT-XL-2-256: the old class name, .bin files, and names with synonyms."""
    folder = tmp_path_factory.mktemp("dit") / "published"
    save_dit_pipeline(folder, their_dit(shares_embeddings=True), safe_serialization=False)
    change_json(folder / "model_index.json", transformer=["diffusers", "Transformer2DModel"], id2label=NAMES)
    old = {"cross_attention_dim": None, "num_vector_embeds": None, "use_linear_projection": False}
    change_json(folder / "transformer/config.json", _class_name="Transformer2DModel", **old)
    return folder


def assert_same_images(folder, steps=None, **options):
    theirs = diffusers.DiTPipeline.from_pretrained(folder)
    theirs.set_progress_bar_config(disable=True)
    options |= {"output_type": "np"} | ({"num_inference_steps": steps} if steps else {})
    torch.manual_seed(0)  # DiTPipeline gives its scheduler no generator.
    want = theirs([0, 134], **options).images
    ours = pipeline_of(open_model(folder))
    torch.manual_seed(0)
    assert np.abs(ours([0, 134], **options).images - want).max() < 1 / 255 < want.std() / 10


@pytest.mark.parametrize("options", [{}, {"steps": 7, "guidance_scale": 1}])
def test_the_published_layout_samples_as_its_pipeline_does(published, options):
    assert_same_images(published, **options)


def test_another_schedule_and_prediction_sample_as_in_the_pipeline(tmp_path):
    settings = {"beta_schedule": "squaredcos_cap_v2", "prediction_type": "v_prediction"}
    scheduler = diffusers.DDIMScheduler(100, clip_sample=False, timestep_spacing="trailing", **settings)
    assert_same_images(save_dit_pipeline(tmp_path / "dit", their_dit(), scheduler), steps=5)


def test_classes_are_found_by_synonym_and_a_shared_name_is_refused(published, tmp_path, capsys):
    command = ["sample", str(published), "--out", str(tmp_path), "--steps", "2", "--class"]
    assert main([*command, "crane"]) == 2
    assert "134 (crane) or 517 (crane)" in capsys.readouterr().err
    assert main([*command, "goldfsh"]) == 2
    assert "Did you mean 'goldfish'?" in capsys.readouterr().err
    assert main([*command, "Tinca tinca", "--class", "517", "--class", "goldfish"]) == 0
    assert np.load(tmp_path / "samples.npz")["arr_1"].tolist() == [0, 517, 1]


def test_imagenets_folders_keep_the_published_label_table(published):
    stored = open_model(published)
    assert stored.renamed_class(["n01440764", "n01443537"]) is None
    assert "goldfish" in stored.renamed_class(["tench, Tinca tinca", "carp"])


@pytest.mark.parametrize("changes", [{"shares_embeddings": True}, UNUSUAL])
def test_exports_compute_the_same(tmp_path, changes):
    theirs = their_dit(num_embeds_ada_norm=5, **changes)
    source = str(save_dit_pipeline(tmp_path / "dit", theirs))
    assert main(["export", source, "--out", str(tmp_path / "ours")]) == 0
    assert_same_outputs(MoEDiffPipeline.from_pretrained(tmp_path / "ours").transformer, theirs)

    assert main(["export", str(tmp_path / "ours"), "--out", str(tmp_path / "back"), "--format", "dit"]) == 0
    back = diffusers.DiTPipeline.from_pretrained(tmp_path / "back").transformer
    assert_same_outputs(back, theirs, classes=1000)
    assert_same_outputs(load_model(tmp_path / "back"), theirs, classes=5)


def arguments_for(folder, *overrides):
    save_images(folder / "images", 8)
    text = "train: {steps: 2, global_batch_size: 4, precision: fp32}\nlog: {every: 1, preview_every: 0}\n"
    text += "optimizer: {name: sgd, lr: 0.1, max_grad_norm: 0}\nema: {decay: 0.5, warmup: false}\n"
    (folder / "run.yaml").write_text(text)
    data = "data.kind=folder", f"data.path={folder / 'images'}", f"output_dir={folder / 'run'}"
    return str(folder / "run.yaml"), [*data, *overrides]


def recipe_for(folder, *overrides):
    return make_recipe(load_recipe_config(*arguments_for(folder, *overrides), print))


def initial_model(recipe):
    read, shapes = recipe.initial_weights(), recipe.network.shapes
    state = {name: read(name, 0, np.prod(shape)).view(shape) for name, shape in shapes.items()}
    return recipe.network.load(state).eval()


def test_a_run_starts_from_it_and_may_gain_experts_or_other_classes(tmp_path):
    theirs = their_dit(num_embeds_ada_norm=3)
    start = f"init_from={save_dit_pipeline(tmp_path / 'dit', theirs)}"
    assert_same_outputs(initial_model(recipe_for(tmp_path, start)), theirs)

    moe = "model.moe={router: promoe_tc, num_experts: 4, shared_width: 64}"
    upcycled = initial_model(recipe_for(tmp_path, start, "recipe=denoise", moe))
    assert upcycled.blocks[1].mlp.experts.count == 4
    assert_same_outputs(upcycled, theirs)

    other = f"init_from={save_dit_pipeline(tmp_path / 'five', their_dit(num_embeds_ada_norm=5))}"
    assert len(initial_model(recipe_for(tmp_path, other)).block_embeddings["1"].label_embedding.weight) == 4


@pytest.mark.parametrize("shares_embeddings", [True, False])
def test_a_model_section_must_say_that_it_is_diffusers_dit(tmp_path, shares_embeddings):
    theirs = their_dit(num_embeds_ada_norm=3, shares_embeddings=shares_embeddings)
    start = f"init_from={save_dit_pipeline(tmp_path / 'dit', theirs)}", f"vae.path={tmp_path / 'dit/vae'}"
    model = "model={input_size: 8, hidden_size: 16, num_heads: 2, depth: 2}"
    with pytest.raises(UserError, match=r"Set 'model\.diffusers=") as refusal:
        recipe_for(tmp_path, *start, model).initial_weights()
    hint = str(refusal.value).split("'")[-2]
    assert_same_outputs(initial_model(recipe_for(tmp_path, *start, model, hint)), theirs)


def test_a_base_takes_data_with_fewer_classes_and_keeps_its_own_if_asked_to(published, tmp_path):
    lora = "recipe=lora", "lora.rank=2"
    recipe = recipe_for(tmp_path, *lora, f"base.path={published}")
    assert recipe.class_names == [*CLASSES, *open_model(published).class_names[3:]]
    two = save_dit_pipeline(tmp_path / "dit", their_dit(num_embeds_ada_norm=2))
    with pytest.raises(UserError, match="The base has 2 classes, but the data have 3"):
        recipe_for(tmp_path, *lora, f"base.path={two}", "lora.new_classes=false")


@pytest.mark.thorough
def test_two_ranks_at_stage_3_train_it_as_one_process_does(tmp_path):
    source = save_dit_pipeline(tmp_path / "dit", their_dit(num_embeds_ada_norm=3, **UNUSUAL))
    config, overrides = arguments_for(tmp_path, f"init_from={source}", "parallel.zero_stage=3")
    plain = train_plainly(recipe_for(tmp_path, f"init_from={source}"), group=2)
    with start_training(2, tmp_path, ["--config", config, *overrides]) as ranks:
        ranks.expect(0, 0)
    assert_same_updates(tmp_path / "run", plain)


def test_what_is_no_denoiser_or_no_dit_is_refused(tmp_path):
    their_dit(out_channels=3).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="makes 3 channels from 4"):
        load_model(tmp_path)
    change_json(tmp_path / "config.json", num_layers=3)
    with pytest.raises(UserError, match=r"damaged.*transformer_blocks\.2"):
        load_model(tmp_path)
    change_json(tmp_path / "config.json", norm_type="layer_norm")
    with pytest.raises(UserError, match="does not describe a DiT"):
        load_model(tmp_path)
