"""Each kind of export has a card whose code runs, and which holds users' text as text."""

import json
from contextlib import chdir
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import moediff
from moediff.inference.generation import image_maker_of
from moediff.inference.loading import open_model
from tests.support.adapters import assert_adapted, assert_same, export, output, save_lora_run
from tests.support.hub import publish, use_cache
from tests.support.images import save_images
from tests.support.lora import save_dit
from tests.support.pixel import PLAIN_UNET, save_untrained
from tests.support.report import save_run
from tests.support.text import save_captioned_folder, save_tiny_pixart, save_tiny_sd
from tests.support.vae import save_small_vae

MARKUP = "<img src=x> | [a](b) `c` *d* _e_ {{ 1 }} &amp; ``` '\"\\"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("cards")
    save_captioned_folder(home / "images", 4)
    save_tiny_sd(home / "sd")
    save_tiny_pixart(home / "pixart", num_layers=1)
    return home


def card_of(folder):
    return ModelCard.load(folder / "README.md")


def tokens(folder):
    return MarkdownIt("commonmark").enable("table").parse(card_of(folder).text)


def run_card(folder, *private):
    """The names that the card's code defines. The `private` folders must not be named in the card."""
    assert not [path for path in (folder.parent, *private) if str(path) in str(card_of(folder))]
    (code,) = [token.content for token in tokens(folder) if token.type == "fence"]
    names = {}
    with chdir(folder):
        *loading, last = code.splitlines()
        exec("\n".join(loading), names)
        torch.manual_seed(0)  # Loading a model draws random numbers too.
        exec(last, names)
    return names


def test_our_pipeline_and_network(tmp_path):
    run = save_run(tmp_path / "run", "promoe_tc", "sample.steps=2", "optimizer.lr=0.0123")
    names = run_card(folder := export(run, tmp_path / "pipeline"))
    assert isinstance(names["pipeline"], moediff.MoEDiffPipeline)
    assert [image.size for image in names["images"]] == [(8, 8)]
    card = card_of(folder)
    assert (card.data.library_name, card.data.tags) == ("moediff", ["moediff", "mixture-of-experts"])
    assert "learning rate 0.0123" in card.text
    assert "(EMA) at step 3" in card.text
    model = run_card(export(run, tmp_path / "model", "--format", "model", "--weights", "live"))["model"]
    assert_same(output(model), output(moediff.load_model(run)))


def test_a_model_with_a_users_class_names_it_and_is_trusted(tmp_path):
    router = "examples.own_router.router.SigmoidRouter"
    run = save_run(tmp_path / "run", "dense", f"model.moe={{router: {router}, num_experts: 4}}")
    for kind, name in ("pipeline", "images"), ("model", "model"):
        folder = export(run, tmp_path / kind, "--format", kind, "--trust-code")
        assert name in run_card(folder, Path.cwd())
        assert f"It imports {router}" in card_of(folder).text


def test_diffusers_dit_with_class_names_that_look_like_markup(tmp_path):
    images = save_images(tmp_path / "images", 6)
    first = min(images.iterdir())
    first.rename(first.with_name(MARKUP))
    data = "data.kind=folder", f"data.path={images}", f"vae.path={save_small_vae(tmp_path / 'vae')}"
    keys = "model.in_channels=4", "model.mlp_ratio=4", "model.num_heads=4", "objective.kind=ddpm"
    run = save_run(tmp_path / "run", "dense", *data, *keys, has_real_positions=True)
    folder = export(run, tmp_path / "out", "--format", "dit")
    names = run_card(folder)
    assert (type(names["pipeline"]), len(names["images"])) == (diffusers.DiTPipeline, 1)
    inline = [child for token in tokens(folder) for child in token.children or ()]
    assert {child.type for child in inline} == {"text"}
    assert any(MARKUP in child.content for child in inline)


@pytest.mark.parametrize(
    ("keys", "name", "kind"),
    [
        ([*PLAIN_UNET, "sample.solver=ddim"], "pipeline", "DDIMPipeline"),
        ([*PLAIN_UNET, "sample.solver=ddpm"], "pipeline", "DDPMPipeline"),
        ([], "model", "PixelUNet"),
    ],
)
def test_unets(tmp_path, keys, name, kind):
    folder = export(save_untrained(tmp_path / "run", *keys, "sample.steps=2"), tmp_path / "out")
    assert type(run_card(folder)[name]).__name__ == kind
    assert card_of(folder).data.pipeline_tag == "unconditional-image-generation"
    assert "do not record how they were trained" in card_of(folder).text  # It is saved as an import.


@pytest.mark.parametrize(
    ("base", "recipe", "kind"),
    [
        pytest.param("sd", "lcm_lora", "pipeline", marks=pytest.mark.thorough),
        pytest.param("sd", "lcm_lora", "kohya", marks=pytest.mark.thorough),
        ("sd", "lcm_lora", "peft"),
        ("pixart", "lora", "pipeline"),
        ("pixart", "lcm_lora", "peft"),
    ],
)
def test_a_text_models_card_generates_the_runs_image(home, tmp_path, base, recipe, kind):
    prompt = f"{MARKUP}\n```\n---"
    keys = f"recipe={recipe}", f"sample.prompts={json.dumps([prompt])}", "lora.targets=[to_q,to_v,proj_out]"
    run = save_lora_run(home, tmp_path / "run", home / base, *keys)
    folder = export(run, tmp_path / "out", "--format", kind)
    (image,) = run_card(folder, home / "images", *[home] * (kind == "pipeline"))["images"]
    stored = open_model(run)
    maker = image_maker_of(stored, stored.load(), torch.device("cpu"))
    generator = torch.Generator().manual_seed(0)
    assert (card_of(folder).data.library_name, card_of(folder).data.base_model) == ("diffusers", None)
    assert "rank 3, alpha 5, on to_q, to_v, proj_out" in card_of(folder).text
    wanted = maker.images([prompt], iter(lambda: torch.randn(1, 4, 8, 8, generator=generator), None))
    assert np.abs(np.asarray(image).astype(int) - wanted[0]).max() <= 1


@pytest.mark.parametrize("kind", ["model", "kohya"])
def test_a_pixart_without_its_pipeline(home, tmp_path, kind):
    run = save_lora_run(home, tmp_path / "run", home / "pixart")
    model = run_card(export(run, tmp_path / "out", "--format", kind))["model"]
    assert_same(output(model), output(moediff.load_model(run)))


def test_an_adapter_for_one_of_our_models(home, tmp_path):
    base = save_dit(home / "dit", "promoe_tc")
    run = save_lora_run(home, tmp_path / "run", base, text=False)
    model = run_card(export(run, tmp_path / "out", "--format", "peft"))["model"]
    assert_adapted(output(model), output(moediff.load_model(run)), output(moediff.load_model(base)))


def test_a_base_on_the_hub_is_in_the_metadata_and_no_local_path_is(home, tmp_path, monkeypatch):
    commit = publish(home / "pixart", tmp_path / "cache", "lab/base").partition("@")[2]
    use_cache(tmp_path / "cache", monkeypatch.setattr)
    folder = export(save_lora_run(home, tmp_path / "run", "lab/base"), tmp_path / "out", "--format", "peft")
    data, config = card_of(folder).data, json.loads((folder / "adapter_config.json").read_text())
    assert (data.base_model, data.base_model_relation, data.pipeline_tag) == (
        "lab/base",
        "adapter",
        "text-to-image",
    )
    assert (config["base_model_name_or_path"], config["revision"]) == ("lab/base", commit)
    assert f"PixArtAlphaPipeline.from_pretrained('lab/base', revision='{commit}')" in card_of(folder).text
    adapted = run_card(folder, tmp_path.parent)["pipeline"].transformer
    assert_same(output(adapted), output(moediff.load_model(tmp_path / "run")))
    assert open_model(folder).checksum == open_model(tmp_path / "run").checksum
    local = save_lora_run(home, tmp_path / "local", home / "pixart")
    moved = card_of(export(local, tmp_path / "moved", "--format", "kohya", "--base", "lab/base"))
    assert moved.data.base_model == "lab/base"
    assert str(home) not in str(moved)


@pytest.mark.parametrize("stored", ["tools/export-version-1", "checkpoint/version-1"])
def test_files_of_the_first_release_are_exported_with_a_card(tmp_path, stored):
    folder = export(Path(__file__).parents[1] / stored, tmp_path / "out")
    assert len(run_card(folder)["images"]) == 1
    assert len(run_card(export(folder, tmp_path / "again"))["images"]) == 1
