"""Names on the Hub: from a cache on disk, from a local server through the real client, and from the Hub."""

import json
import os
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from moediff import MoEDiffPipeline, load_model
from moediff.checkpoint.folders import find_checkpoint
from moediff.checkpoint.reader import Checkpoint
from moediff.cli.main import main
from moediff.data.config import TextEncoderConfig, VaeConfig
from moediff.data.encoders.encodings import T5
from moediff.data.encoders.text import TextEncoder
from moediff.data.encoders.vae import load_vae
from moediff.errors import UserError
from moediff.inference.loading import open_model
from moediff.recipes.registry import load_recipe_config
from moediff.recipes.setting_up import make_recipe
from tests.support.diffusers_dit import assert_same_outputs, save_dit_pipeline, their_dit
from tests.support.hub import publish, require_model, serving, use_cache
from tests.support.images import save_images
from tests.support.ranks import start_training
from tests.support.runs import TINY
from tests.support.text import TINY_PIXART, save_captioned_folder, save_run, save_tiny_pixart
from tests.support.vae import save_small_vae

STORED = Path(__file__).parents[1]
OLD_RUN, OLD_EXPORT = STORED / "checkpoint/version-1", STORED / "tools/export-version-1"
tiny_dit = partial(their_dit, num_embeds_ada_norm=5)


@pytest.fixture(scope="module")
def dits(tmp_path_factory):
    home = tmp_path_factory.mktemp("dits")
    return [save_dit_pipeline(home / str(seed), tiny_dit(seed)) for seed in range(2)]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    use_cache(tmp_path / "cache", monkeypatch.setattr)
    return tmp_path / "cache"


@pytest.fixture
def hub(tmp_path, cache, monkeypatch):
    with serving(tmp_path / "store", cache, monkeypatch) as server:
        yield server


def sampled(source, out, *arguments):
    assert main(["sample", str(source), "--out", out, "--num", "2", "--steps", "2", *arguments]) == 0
    return np.load(f"{out}/samples.npz")["arr_0"]


def test_revisions_choose_the_weights_and_a_local_path_wins(cache, dits):
    first = publish(dits[0], cache, "lab/dit", "v1", "refs/pr/1")
    publish(dits[1], cache, "lab/dit")
    assert_same_outputs(load_model("lab/dit"), tiny_dit(1))
    for name in first, "lab/dit@v1", "lab/dit@refs/pr/1":
        assert open_model(name).origin == first
    assert_same_outputs(load_model("lab/dit", revision="v1"), tiny_dit(0))

    shutil.copytree(dits[0], "lab/dit")
    assert_same_outputs(load_model("lab/dit"), tiny_dit(0))
    assert_same_outputs(load_model("lab/dit@main"), tiny_dit(1))
    with pytest.raises(UserError, match="is a path"):
        load_model("lab/dit", revision="v1")


def test_every_command_takes_a_name(cache, dits, capsys):
    publish(dits[0], cache, "lab/dit", "v1")
    want = sampled(dits[0], "local")
    assert np.array_equal(sampled("lab/dit@v1", "named"), want)
    assert main(["export", "lab/dit@v1", "--out", "export"]) == 0

    pinned = publish(Path("export"), cache, "lab/export")
    assert np.array_equal(sampled("lab/export", "again"), want)
    pipeline = MoEDiffPipeline.from_pretrained("lab/export", revision="main")
    assert np.array_equal(pipeline([0, 1], seed=0, num_inference_steps=2).images, want)
    assert main(["report", "lab/export", "--samples", "0"]) == 0
    assert pinned in Path("report.html").read_text()

    Path("plan.yaml").write_text(
        "recipe: denoise\noutput_dir: run\ndata: {kind: synthetic}\ntrain: {steps: 9}\n"
    )
    plans = []
    for source in dits[0], "lab/export":
        capsys.readouterr()
        moe = "model.moe={router: token_choice}"
        assert main(["plan", "--config", "plan.yaml", f"init_from={source}", moe]) == 0
        plans.append(capsys.readouterr().out)
    assert plans[0] == plans[1]


@pytest.mark.parametrize("has_listing", [True, False])
def test_only_the_needed_files_are_downloaded_and_then_serve_offline(hub, cache, dits, has_listing):
    shutil.copytree(dits[0], "full")
    tiny_dit(1).save_pretrained("full/transformer", variant="fp16")
    tiny_dit(1).save_pretrained("full/transformer", safe_serialization=False)
    Path("full/single-file.safetensors").write_text("large")
    publish(Path("full"), hub.store, "lab/dit")
    hub.has_listing = has_listing

    def weights():
        return [file for file in hub.downloads if not file.endswith(".json")]

    Path("plan.yaml").write_text(
        "recipe: lora\noutput_dir: run\nbase: {path: lab/dit}\ndata: {kind: synthetic}\ntrain: {steps: 9}"
    )
    assert main(["plan", "--config", "plan.yaml"]) == 0
    assert not weights()
    load_model("lab/dit")
    assert weights() == ["transformer/diffusion_pytorch_model.safetensors"]
    want = sampled("lab/dit", "online")
    assert weights()[1:] == ["vae/diffusion_pytorch_model.safetensors"]
    use_cache(cache)
    assert np.array_equal(sampled("lab/dit", "offline"), want)


def test_the_cache_serves_with_a_warning_when_the_hub_is_down(hub, dits, capsys):
    pinned = publish(dits[0], hub.store, "lab/dit")
    want = sampled("lab/dit", "up")
    hub.shutdown()
    hub.server_close()
    assert np.array_equal(sampled("lab/dit", "down"), want)
    assert f"Using the cached commit {pinned.partition('@')[2]}" in capsys.readouterr().out


def test_a_run_on_the_hub_gives_its_newest_checkpoint_or_a_chosen_one(hub, cache):
    run = shutil.copytree(OLD_RUN, Path("run"))
    older = shutil.copytree(find_checkpoint(run), run / "checkpoints/step-00000002")
    pinned = publish(run, hub.store, "lab/run")
    assert open_model("lab/run").origin == pinned
    assert np.array_equal(sampled("lab/run", "named"), sampled(OLD_RUN, "local"))
    assert not any(cache.rglob(older.name))
    assert main(["sample", "lab/run", "--out", "sweep", "--num", "1", "--checkpoints", "2"]) == 0
    assert any(cache.rglob(f"{older.name}/rank-00001.safetensors"))
    assert main(["report", "lab/run", "--samples", "0"]) == 0
    assert "Last loss" in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("lab/typo", "lab/typo does not exist here, and Hugging Face has no model of that name"),
        ("lab/export@v9", "lab/export has no revision v9"),
        ("lab/gated", "lab/gated is gated.*hf auth login"),
        ("lab/notes", "has no model_index.json, no config.json, no checkpoint and no adapter"),
        ("runs/typo", "runs/typo does not exist. Give the folder"),
        ("notes/typo", "notes/typo does not exist. Give the folder"),
        ("./lab/export", "lab/export does not exist. Give the folder"),
    ],
)
def test_a_wrong_name_is_explained(hub, capsys, source, message):
    Path("notes").mkdir()
    Path("notes/README.md").write_text("Nothing yet.")
    for folder, name in (OLD_EXPORT, "lab/export"), (OLD_EXPORT, "lab/gated"), (Path("notes"), "lab/notes"):
        publish(folder, hub.store, name)
    hub.gated.add("lab/gated")
    for command in ["sample", source, "--num", "1"], ["export", source]:
        assert main([*command, "--out", "out"]) == 2
        assert re.search(message, capsys.readouterr().err)


def test_offline_a_name_that_is_not_cached_is_explained(cache):
    publish(OLD_EXPORT, cache, "lab/export")
    for name in "lab/typo", "lab/export@v9", f"lab/export@{'0' * 40}":
        with pytest.raises(UserError, match="is not in the Hugging Face cache"):
            load_model(name)
    with pytest.raises(UserError, match=r"Cannot load the VAE lab/typo.*not in the Hugging Face cache"):
        load_vae(VaeConfig(path="lab/typo"))


def test_the_probe_takes_a_name_and_records_its_commit(cache):
    pinned = publish(STORED / "inference/unet-export-version-1", cache, "lab/unet")
    images = str(save_images(Path("images"), 6))
    data = "--data-kind", "folder", "--data-path", images, "--test-path", images
    training = "--epochs", "1", "--batch-size", "2", "--block", "1", "--level", "1"
    assert main(["probe", "lab/unet", *data, *training, "--out", "probe.json"]) == 0
    assert json.loads(Path("probe.json").read_text())["model"] == pinned


def train(cache, config, *overrides):
    data = "data.kind=folder", f"data.path={cache.parent / 'images'}", f"output_dir={cache.parent / 'run'}"
    arguments = ["--config", str(config), *data, *overrides]
    with start_training(1, cache.parent, arguments, partial(use_cache, cache)) as ranks:
        output = ranks.expect(0)
    return Checkpoint(find_checkpoint(cache.parent / "run")).run.config, output


def test_a_lora_keeps_its_base_when_main_moves(cache, dits):
    save_images(Path("images"), 8)
    first = publish(dits[0], cache, "lab/dit")
    lora = TINY.with_name("tiny_lora.yaml"), "base.path=lab/dit"
    train(cache, *lora, "train.steps=1")
    want = sampled("run", "before")

    publish(dits[1], cache, "lab/dit")
    assert np.array_equal(sampled("run", "after"), want)
    config, output = train(cache, *lora, "train.steps=2")
    assert "Resuming from" in output
    assert f"base.path stays at {first}" in output
    assert config["base"]["path"] == config["vae"]["path"] == first


def use_cache_of_rank(home):
    use_cache(home / f"cache-{os.environ['RANK']}")


@pytest.mark.thorough
def test_hosts_that_find_different_commits_are_refused(dits, tmp_path):
    for rank, folder in enumerate(dits):
        publish(folder, tmp_path / f"cache-{rank}", "lab/dit")
    arguments = [
        "--config",
        str(TINY.with_name("tiny_lora.yaml")),
        "base.path=lab/dit",
        "data.kind=synthetic",
    ]
    arguments.append(f"output_dir={tmp_path / 'run'}")
    with start_training(2, tmp_path, arguments, partial(use_cache_of_rank, tmp_path)) as ranks:
        assert "The hosts found different commits" in ranks.expect(2, 2)


def test_a_run_keeps_its_start_and_its_encoders_when_main_moves(cache):
    def publish_all(seed):
        pipeline = save_tiny_pixart(Path(f"pixart-{seed}"), seed)
        vae = save_small_vae(Path(f"vae-{seed}"), seed)
        return [
            publish(*each)
            for each in [(pipeline, cache, "lab/a"), (vae, cache, "lab/b"), (pipeline, cache, "lab/c")]
        ]

    def names(*more):
        given = ["init_from=lab/a", "vae.path=lab/b", "text_encoder.path=lab/c@main", "data.path=images"]
        recipe = make_recipe(load_recipe_config(str(TINY_PIXART), [*given, "output_dir=run", *more], print))
        config = recipe.config
        return recipe, [config.init_from, config.vae.path, config.text_encoder.path]

    save_captioned_folder(Path("images"))
    first = publish_all(0)
    recipe, recorded = names()
    assert recorded == first
    save_run(recipe)

    second = publish_all(1)
    assert names()[1] == first
    assert names("output_dir=new")[1] == second
    assert names(f"vae.path={second[1]}")[1][1] == second[1]  # Resuming then refuses its fingerprint.


@pytest.mark.thorough
def test_a_real_text_encoder_loads_by_name_and_commit():
    commit = require_model("google-t5/t5-small", "config.json", "model.safetensors", "tokenizer.json").name
    encoder = TextEncoder(T5, TextEncoderConfig(path=f"google-t5/t5-small@{commit}"), torch.device("cpu"))
    assert (encoder.path, encoder.width) == (f"google-t5/t5-small@{commit}", 512)
