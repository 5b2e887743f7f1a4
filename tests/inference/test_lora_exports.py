"""A LoRA run's exports, in peft and diffusers themselves, against the model that was trained."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import PixArtAlphaPipeline, PixArtTransformer2DModel
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file

import moediff
from moediff.checkpoint.folders import find_checkpoint
from moediff.checkpoint.reader import Checkpoint
from moediff.cli.main import main
from moediff.engine.job import job_of
from moediff.engine.saving.snapshots import write_whole_snapshot
from moediff.errors import UserError
from moediff.inference.generation import image_maker_of
from moediff.inference.loading import open_model
from moediff.recipes.lora.recipe import LoraRecipe
from tests.support.lora import captioned, lora_recipe, save_dit
from tests.support.plain import filled
from tests.support.ranks import run_on_ranks
from tests.support.runs import run_recipe
from tests.support.text import CAPTION_WIDTH, save_captioned_folder, save_tiny_pixart

KINDS = {"plain": [], "dora": ["lora.dora=true"], "rslora": ["lora.rslora=true"]}  # Rank 3, alpha 5.
RUNS = [f"{base}-{kind}" for base in ("pixart", "dense", "moe") for kind in KINDS]
FIXTURE = Path(__file__).with_name("lora-version-1")

pytestmark = pytest.mark.filterwarnings("error:.*missing adapter keys")


def recipe_for(folder, name):
    base, kind = name.split("-")
    data = captioned(folder / "images") if base == "pixart" else []
    quick = ["train.steps=1", "train.global_batch_size=2", "parallel.zero_stage=0"]
    quick += ["optimizer.max_grad_norm=1"]  # A larger step leaves a model that magnifies rounding.
    return lora_recipe(folder / name, folder / base, *data, *quick, *KINDS[kind])


def train_all(cluster, folder):
    for name in RUNS:
        run_recipe(recipe_for(folder, name), cluster)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora-exports")
    save_tiny_pixart(folder / "pixart", num_layers=1)
    save_captioned_folder(folder / "images")
    save_dit(folder / "dense", "dense", "model.use_swiglu=true")
    save_dit(folder / "moe", "promoe_tc")
    run_on_ranks(train_all, 1, folder, timeout=300)
    return folder


def trained_model(folder, name, prefix="weights"):
    """As training runs it, with nothing merged."""
    recipe, checkpoint = recipe_for(folder, name), Checkpoint(find_checkpoint(folder / name))
    base = recipe.initial_weights()

    def read(key, *part):
        return checkpoint.read(f"{prefix}/{key}", *part) if ".lora_" in key else base(key, *part)

    return filled(recipe.build_model(), read).eval()


def stock_base(folder, name):
    if name.startswith("pixart"):
        return PixArtTransformer2DModel.from_pretrained(folder / "pixart/transformer")
    return moediff.load_model(folder / name.split("-")[0])


@torch.no_grad()
def output(model, name):
    generator, time = torch.Generator().manual_seed(0), torch.tensor([20.0, 400, 900])
    if name.startswith("pixart"):
        x, caption = (
            torch.randn(3, *shape, generator=generator) for shape in ((4, 8, 8), (5, CAPTION_WIDTH))
        )
        return model(x, caption, time).sample
    return model(torch.randn(3, 1, 8, 8, generator=generator), time, torch.tensor([2, 10, 7])).sample


def export(run, out, *options):
    assert main(["export", str(run), "--out", str(out), *map(str, options)]) == 0
    return out


def assert_same(found, wanted):
    assert (found - wanted).norm() < 1e-5 * wanted.norm()


@pytest.mark.parametrize("name", RUNS)
def test_exports_give_the_trained_models_output(folder, tmp_path, name):
    wanted, base = output(trained_model(folder, name), name), stock_base(folder, name)
    assert (output(base, name) - wanted).norm() > 0.02 * wanted.norm()
    merged = export(folder / name, tmp_path / "merged", "--format", "model")
    assert_same(output(type(base).from_pretrained(merged), name), wanted)
    if name == "moe-dora":
        return
    adapter = export(folder / name, tmp_path / "peft", "--format", "peft")
    model = PeftModel.from_pretrained(base, adapter)
    stored = load_file(adapter / "adapter_model.safetensors")
    torch.testing.assert_close(
        get_peft_model_state_dict(model, save_embedding_layers=False), stored, rtol=0, atol=0
    )
    assert_same(output(model, name), wanted)
    assert_same(output(model.merge_and_unload(), name), wanted)


@pytest.mark.parametrize("name", [f"pixart-{kind}" for kind in KINDS])
def test_diffusers_own_pipeline_generates_our_images(folder, tmp_path, name):
    stored, noise = (
        open_model(folder / name),
        torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(0)),
    )
    maker = image_maker_of(stored, trained_model(folder, name), torch.device("cpu"))
    wanted = maker.images(["a red fox"], iter([noise]))

    def generated(pipeline):
        options = {"use_resolution_binning": False, "clean_caption": False, "max_sequence_length": 12}
        image = pipeline("a red fox", num_inference_steps=2, latents=noise, **options).images[0]
        return np.asarray(image).astype(int)

    adapter = export(folder / name, tmp_path / "peft", "--format", "peft")
    transformer = PeftModel.from_pretrained(stock_base(folder, name), adapter)
    with_peft = PixArtAlphaPipeline.from_pretrained(folder / "pixart", transformer=transformer)
    assert np.abs(generated(with_peft) - wanted).max() <= 1
    with transformer.disable_adapter():
        assert np.abs(generated(with_peft) - wanted).max() > 10
    if name == "pixart-dora":
        merged = PixArtAlphaPipeline.from_pretrained(export(folder / name, tmp_path / "merged"))
        assert np.abs(generated(merged) - wanted).max() <= 1


def test_the_average_can_be_asked_for(folder, tmp_path):
    name = "dense-plain"
    live, average = (output(trained_model(folder, name, prefix), name) for prefix in ("weights", "ema"))
    assert (live - average).norm() > 1e-3 * live.norm()
    assert_same(output(moediff.load_model(folder / name, "ema"), name), average)
    adapter = export(folder / name, tmp_path / "peft", "--format", "peft", "--weights", "ema")
    assert_same(output(PeftModel.from_pretrained(stock_base(folder, name), adapter), name), average)


def test_a_lora_run_is_a_base_whose_checksum_survives_an_export(folder, tmp_path):
    name = "moe-dora"
    recipe = lora_recipe("unused", folder / name, kind=LoraRecipe)
    second = filled(recipe.build_model(), recipe.initial_weights()).eval()
    assert_same(output(second, name), output(trained_model(folder, name), name))
    assert open_model(export(folder / name, tmp_path / "merged")).checksum == recipe.config.base.checksum


def test_a_base_that_has_moved_is_found_and_one_that_has_changed_is_refused(folder, tmp_path, capsys):
    run, base, moved = folder / "dense-plain", folder / "dense", tmp_path / "elsewhere"
    wanted, sample = moediff.load_model(run).state_dict(), ["sample", str(run), "--num", "2", "--out"]
    base.rename(moved)
    try:
        assert main([*sample, str(tmp_path / "lost")]) == 2
        assert "Say where it is now with --base" in capsys.readouterr().err
        assert main([*sample, str(tmp_path / "found"), "--base", str(moved)]) == 0
        torch.testing.assert_close(moediff.load_model(run, base=moved).state_dict(), wanted, rtol=0, atol=0)
        adapter = export(run, tmp_path / "peft", "--format", "peft", "--base", moved)
        assert json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == str(
            moved
        )

        save_dit(base, "dense", "model.use_swiglu=true", seed=1)
        with pytest.raises(UserError, match=r"is not the base of .* its checksum is"):
            moediff.load_model(run)
    finally:
        shutil.rmtree(base, ignore_errors=True)
        moved.rename(base)


@pytest.mark.parametrize(
    ("name", "reason"), [("moe-dora", "peft has only plain LoRA for those"), ("dense", "is no LoRA run")]
)
def test_what_peft_cannot_load_is_refused(folder, tmp_path, capsys, name, reason):
    assert main(["export", str(folder / name), "--out", str(tmp_path / "peft"), "--format", "peft"]) == 2
    assert reason in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_a_snapshot_is_the_adapter_or_if_peft_cannot_hold_that_the_merged_model(folder, tmp_path):
    files = {"moe-plain": "adapter_model.safetensors", "moe-dora": "diffusion_pytorch_model.safetensors"}
    for name, file in files.items():
        write = job_of(recipe_for(folder, name)).write_snapshot or write_whole_snapshot
        write(find_checkpoint(folder / name), "live", tmp_path / name)
        assert [path.name for path in (tmp_path / name).glob("*.safetensors")] == [file]


def test_a_stored_run_still_opens():
    """DoRA on a convolution, a layer and a stack of experts."""
    model = moediff.load_model(FIXTURE / "run", "live", base=FIXTURE / "base")
    assert_same(output(model, "moe"), torch.from_numpy(np.load(FIXTURE / "output.npy")))
