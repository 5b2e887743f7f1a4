"""Nucleus-Image and HiDream-I1 in training: on four ranks, across layouts, and back into diffusers."""

import json
import shutil

import diffusers
import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model

from moediff.cli.main import main
from moediff.diffusion.sampling import numbered_noises
from moediff.inference.loading import OpenOptions, open_model
from moediff.recipes.registry import load_recipe_config
from moediff.recipes.setting_up import make_recipe
from moediff.tools.report.experts import study_experts
from moediff.tools.report.runs import open_runs
from tests.support.published import IMAGE_SIZE, LENGTH, SAVERS, pipeline_images
from tests.support.ranks import Ranks, run_on_ranks, start_training
from tests.support.runs import logged_metrics, run_recipe
from tests.support.text import save_captioned_folder

pytestmark = pytest.mark.thorough

PROMPT = "a b c"
CONFIGS = {
    ("nucleus", "finetune"): ["nucleus_finetune"],
    ("nucleus", "lora"): ["nucleus_lora", "lora.targets=null", "lora.rank=2", "lora.alpha=3"],
    ("hidream", "finetune"): ["nucleus_finetune"],
    ("hidream", "lora"): ["hidream_lora", "lora.targets=null", "lora.rank=2"],
}
TINY = [
    f"data.image_size={IMAGE_SIZE}",
    f"text_encoder.max_length={LENGTH}",
    f"sample.prompts=[{PROMPT}]",
    *["sample.steps=2", "sample.weights=live", "data.workers=0", "prompt_dropout=0.3", "log.every=1"],
    *["train.steps=3", "train.global_batch_size=8", "train.micro_batch_size=auto", "log.preview_every=0"],
    *[
        "optimizer.name=sgd",
        "optimizer.lr=0.05",
        "optimizer.warmup_steps=0",
        "base.kernel=reference",
        "base.dtype=fp32",
    ],
    *["train.activation_checkpointing=false", "parallel.expert_parallel=1"],
]
ONE_PROCESS = ["parallel.zero_stage=0"]
LAYOUTS = {
    "zero3-ep2": ["parallel.expert_parallel=2", "parallel.keep_gathered=false", "log.preview_every=2"],
    "recomputing": [
        *["parallel.expert_parallel=2", "parallel.keep_gathered=false"],
        *["train.activation_checkpointing=true", "train.micro_batch_size=1"],
    ],
    "resumed": ["parallel.zero_stage=1", "parallel.expert_parallel=4", "train.steps=2"],
    "bf16": ["parallel.expert_parallel=2", "train.precision=bf16", "train.steps=1"],
}


def arguments(folder, family, recipe, name, *overrides):
    config, *own = CONFIGS[family, recipe]
    if (recipe, name) == ("lora", "bf16"):
        own.append("base.dtype=bf16")
    places = f"base.path={folder / family}", f"data.path={folder / family}-cache"
    return config, [*TINY, *own, *places, f"output_dir={folder / family}-{recipe}-{name}", *overrides]


def train(cluster, *case):
    run_recipe(make_recipe(load_recipe_config(*arguments(*case), print)), cluster)


def make_caches(folder):
    for family in SAVERS:
        config, keys = arguments(folder, family, "lora", "unused", "data.kind=captioned_folder")
        keys += [f"data.path={folder / 'images'}", "--out", f"{folder / family}-cache"]
        assert main(["cache", "--config", config, *keys]) == 0


def on_four_ranks(cluster, folder):
    for case in CONFIGS:
        for name, layout in LAYOUTS.items():
            train(cluster, folder, *case, name, *layout)


def in_one_process(cluster, folder):
    for case in CONFIGS:
        for name in "alone", "resumed":
            train(cluster, folder, *case, name, *ONE_PROCESS)
        images = "data.kind=captioned_folder", f"data.path={folder / 'images'}"
        train(cluster, folder, *case, "images", *ONE_PROCESS, *images)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    captions = ["a b c", "d", "e f g h i j k"]
    save_captioned_folder(folder / "images", 12, sizes=[(16, 16), (16, 16), (12, 20)], captions=captions)
    for family, save in SAVERS.items():
        save(folder / family)
    with Ranks(1, folder, make_caches, folder) as caching:
        caching.expect(0, timeout=300)
    # With its encoders out of reach, a run can only have its features from the cache.
    encoders = {path: path.with_suffix(".away") for path in folder.glob("*/text_encoder*")}
    for path, away in encoders.items():
        path.rename(away)
    run_on_ranks(on_four_ranks, 4, folder, timeout=900)
    for path, away in encoders.items():
        away.rename(path)
    run_on_ranks(in_one_process, 1, folder, timeout=600)
    return folder


@pytest.fixture(params=CONFIGS, ids="-".join)
def case(request):
    return request.param


def run_of(home, case, name):
    return home / "-".join([*case, name])


def updates(home, case, name):
    """What training has added to each weight of the base."""
    base, trained = open_model(home / case[0]), open_model(run_of(home, case, name), "live")
    return {key: trained.tensor(key) - base.tensor(key) for key in base.shapes}


@pytest.mark.parametrize("layout", ["zero3-ep2", "recomputing", "resumed", "images"])
def test_every_layout_gives_one_processs_updates(home, case, layout):
    expected, found = updates(home, case, "alone"), updates(home, case, layout)
    assert all(update.any() for name, update in expected.items() if ".experts." in name)
    for name, update in expected.items():
        # An update is the difference of two weights, and so no finer than their last digit.
        assert (found[name] - update).abs().max() <= 1e-4 * update.abs().max() + 2.4e-7, name
    losses = (
        [step["loss"] for step in logged_metrics(run_of(home, case, name))] for name in (layout, "alone")
    )
    assert next(losses) == pytest.approx(next(losses), rel=1e-5)


def test_bf16_is_near_and_the_sharded_model_makes_previews(home, case):
    rough, exact = (logged_metrics(run_of(home, case, name))[0]["loss"] for name in ("bf16", "alone"))
    assert rough == pytest.approx(exact, rel=0.02)
    assert rough != exact
    assert len(list(run_of(home, case, "zero3-ep2").glob("previews/*.png"))) == 2


def sampled(run, out):
    assert main(["sample", str(run), "--out", str(out), "--num", "1", "--seed", "5"]) == 0
    return np.load(out / "samples.npz")["arr_0"]


def drawn(pipeline, stored):
    noise = next(numbered_noises(5, [0], (4, 8, 8), torch.device("cpu")))
    return pipeline_images(pipeline, PROMPT, noise, **stored.network.pipeline_call(stored.usage))


def test_the_export_draws_in_diffusers_what_moediff_samples(home, case, tmp_path):
    run = run_of(home, case, "zero3-ep2")
    assert main(["export", str(run), "--out", str(tmp_path / "export")]) == 0
    samples, stored = sampled(run, tmp_path / "samples"), open_model(run)
    assert (
        np.abs(
            drawn(diffusers.DiffusionPipeline.from_pretrained(tmp_path / "export"), stored) - samples
        ).max()
        < 0.6
    )
    assert (
        np.abs(drawn(diffusers.DiffusionPipeline.from_pretrained(home / case[0]), stored) - samples).max()
        > 1.5
    )
    assert open_model(tmp_path / "export").checksum == stored.checksum
    np.testing.assert_equal(sampled(tmp_path / "export", tmp_path / "again"), samples)


@pytest.mark.parametrize(("family", "blocks"), [("nucleus", [1, 2]), ("hidream", [0, 1, 2])])
def test_the_report_maps_their_routing(home, family, blocks):
    experts = study_experts(*open_runs([run_of(home, (family, "finetune"), "alone")]), 8, OpenOptions())
    assert list(experts.maps) == blocks
    assert experts.by_block[0].shares[:4].sum() == pytest.approx(2)


def assert_same_weights(stored, expected):
    read = stored.network.to_file(stored.read)
    for name, weight in expected.state_dict().items():
        torch.testing.assert_close(read(name, 0, weight.numel()), weight.flatten(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("family", SAVERS)
def test_an_exported_adapter_has_the_same_effect_in_diffusers_and_back_here(
    home, family, tmp_path, monkeypatch
):
    run = run_of(home, (family, "lora"), "zero3-ep2")
    assert main(["export", str(run), "--format", "peft", "--out", str(tmp_path / "adapter")]) == 0
    scope = run_card(tmp_path / "adapter", monkeypatch)
    assert ("load_lora_weights" in (tmp_path / "adapter/README.md").read_text()) == (family == "hidream")
    assert np.abs(drawn(scope["pipeline"], open_model(run)) - sampled(run, tmp_path / "samples")).max() < 0.6

    base = diffusers.DiffusionPipeline.from_pretrained(home / family).transformer
    merged = PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload()
    for source in run, tmp_path / "adapter":
        assert_same_weights(open_model(source), merged)


def test_a_peft_adapter_with_separate_factors_for_joined_layers_is_read(home, tmp_path):
    base = diffusers.DiffusionPipeline.from_pretrained(home / "hidream").transformer
    config = LoraConfig(r=2, lora_alpha=5, target_modules=["w1", "1.w3", "to_q"], init_lora_weights=False)
    (adapted := get_peft_model(base, config)).save_pretrained(tmp_path)
    options = OpenOptions(base=str(home / "hidream"))
    assert_same_weights(open_model(tmp_path, None, options), adapted.merge_and_unload())


def run_card(folder, monkeypatch):
    monkeypatch.chdir(folder)
    exec((folder / "README.md").read_text().split("```python")[1].partition("```")[0], scope := {})
    return scope


def test_hidreams_llama_may_lie_apart_and_its_encoders_be_a_variant(home, tmp_path, monkeypatch):
    base, llama = shutil.copytree(home / "hidream", tmp_path / "base"), tmp_path / "llama"
    shutil.copytree(base / "tokenizer_4", (base / "text_encoder_4").rename(llama), dirs_exist_ok=True)
    shutil.rmtree(base / "tokenizer_4")
    t5 = transformers.T5EncoderModel.from_pretrained(shutil.move(base / "text_encoder_3", tmp_path))
    t5.save_pretrained(base / "text_encoder_3", variant="fp32", max_shard_size="4KB")
    keys = f"base.path={base}", "data.kind=captioned_folder", f"data.path={home / 'images'}"
    config, keys = arguments(
        tmp_path, "hidream", "lora", "run", *ONE_PROCESS, *keys, f"text_encoder.external={llama}"
    )
    with start_training(1, tmp_path, ["--config", config, *keys]) as started:
        started.expect(0)
    run = tmp_path / "hidream-lora-run"
    samples = sampled(run, tmp_path / "samples")
    np.testing.assert_equal(samples, sampled(run_of(home, ("hidream", "lora"), "images"), tmp_path / "whole"))

    for kind in "pipeline", "peft":
        assert main(["export", str(run), "--format", kind, "--out", str(tmp_path / kind)]) == 0
        np.testing.assert_equal(sampled(tmp_path / kind, tmp_path / f"{kind}-samples"), samples)
    pipeline = run_card(tmp_path / "pipeline", monkeypatch)["pipeline"]
    assert np.abs(drawn(pipeline, open_model(run)) - samples).max() < 0.6


def test_an_adapter_goes_on_at_its_own_size_and_caption_length(home, tmp_path):
    run = run_of(home, ("nucleus", "lora"), "alone")
    assert main(["export", str(run), "--format", "peft", "--out", str(tmp_path / "adapter")]) == 0
    assert open_model(tmp_path / "adapter").usage.text_encoder.max_length == LENGTH
    keys = {"recipe": "lora", "output_dir": str(tmp_path / "run"), "init_from": str(tmp_path / "adapter")}
    (tmp_path / "more.yaml").write_text(
        json.dumps(keys | {"data": {"path": "images"}, "train": {"steps": 1}})
    )
    config = load_recipe_config(str(tmp_path / "more.yaml"), [], print)
    assert (config.data.image_size, config.text_encoder.max_length) == (IMAGE_SIZE, LENGTH)
