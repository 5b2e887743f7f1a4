"""LoRA on real DeepSpeed ranks, against one plain process."""

import json
import math
import shutil
import sys

import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

from moediff.adapters.lora.layers import adapters_off
from moediff.engine.models import Models
from moediff.engine.zero import internals
from moediff.errors import UserError
from moediff.tools.bench.meters import PeakMemory
from tests.support.commands import succeed
from tests.support.lora import captioned, lora_recipe, save_dit
from tests.support.plain import assert_same_updates, train_plainly
from tests.support.ranks import ROOT, run_on_ranks, start_training
from tests.support.runs import make_trainer, run_recipe, saved_steps, stored_tensors
from tests.support.text import save_captioned_folder, save_tiny_pixart, save_tiny_sd, save_tiny_sdxl

EP = "parallel.expert_parallel=2"
DORA = ["lora.dora=true", "lora.rslora=true", "lora.alpha=2"]
ADAM = ["optimizer.name=adamw", "optimizer.lr=1e-2", "optimizer.eps=1e-4"]
FAST = "optimizer.lr=2"  # Some gradients in a UNet are so small that an update would be lost in rounding.
WIDE = ["model.hidden_size=96", "model.head_dim=32", "model.patch_size=8"]

# The base, and the overrides. ZeRO-3, accumulation and activation checkpointing are on unless they say so.
CASES = {
    "pixart": ("pixart", []),
    "pixart-dora": ("pixart", DORA),
    "moe": ("promoe", [EP]),
    "moe-dora": ("promoe", [EP, *DORA]),
    "moe-stage-1": ("diffmoe", [EP, "parallel.zero_stage=1", "optimizer.max_grad_norm=0.05"]),
}
MORE_CASES = {
    "sd": ("sd", []),
    "sdxl-dora": ("sdxl", [*DORA, "lora.targets=[to_q,to_v,conv_in,linear_1]", FAST]),
    "unet": ("unet", ["prompt_dropout=0", "optimizer.lr=0.5"]),
    "pixart-kept": ("pixart", ["train.activation_checkpointing=false", "lora.targets=[attn2.to_v]"]),
    "experts-alone": ("promoe", [EP, "lora.targets=[experts.down_weight]"]),
    "experts-frozen": ("promoe", [EP, "lora.targets=[qkv]"]),
    "moe-stage-0": ("promoe", [EP, "parallel.zero_stage=0", *DORA]),
    "moe-stage-2": ("promoe", [EP, "parallel.zero_stage=2"]),
    "moe-whole": ("diffmoe", ["train.activation_checkpointing=false", *DORA]),
    "moe-offload": ("promoe", [EP, "parallel.deepspeed_config=zero3_offload"]),
}


def recipe_for(folder, name, *overrides, run=None):
    base, settings = (CASES | MORE_CASES)[name]
    data = captioned(folder / "images") if base in ("pixart", "sd", "sdxl") else []
    return lora_recipe(folder / "runs" / (run or name), folder / base, *data, *settings, *overrides)


def check_base_after_training(cluster, recipe):
    """Each step also runs the model with its adapters off, as distillation does."""
    trainer, losses, base = make_trainer(recipe, cluster), recipe.losses, recipe.base.load()

    def with_teacher(model, batch):
        models = Models.behind(model)
        inputs = recipe.objective.model_inputs(
            recipe.data.clean_samples(batch), batch["noise"], batch["time"]
        )
        predict, condition = recipe.data.conditioning.predict, recipe.condition(batch)
        with adapters_off(models.module), models.evaluating():
            found = predict(model, *inputs, condition).sample
            if trainer.precision == "fp32":
                torch.testing.assert_close(found, predict(base, *inputs, condition).sample)
        return losses(model, batch)

    recipe.losses, batches = with_teacher, trainer.batches()
    assert all(trainer.step(batches).applied for _ in range(2))
    assert len(trainer.model.frozen) == len(recipe.base.shapes) - ("position_table" in recipe.base.shapes)
    for placement in trainer.model.frozen:
        start, values = internals.local_range(placement)
        wanted = base.get_parameter(placement.name.replace(".base_layer", "")).flatten()
        assert torch.equal(values, wanted[start : start + len(values)].to(values.dtype)), placement.name
        assert len(values) <= math.ceil(len(wanted) / 2)
    for placement in trainer.model.placements:
        assert placement.parameter.numel() == 0, f"{placement.name} stays gathered"
        assert placement.is_split == (".experts." in placement.name)


def on_two_ranks(cluster, folder):
    for name in CASES:
        run_recipe(recipe_for(folder, name, "checkpoint.every=2"), cluster)
    run_recipe(recipe_for(folder, "moe-dora", "checkpoint.every=2", *ADAM, run="adam"), cluster)
    check_base_after_training(cluster, recipe_for(folder, "moe-dora"))
    check_base_after_training(cluster, recipe_for(folder, "pixart", "train.precision=bf16"))


def resume_on_one_rank(cluster, folder):
    for run in ("pixart", "adam"):
        shutil.copytree(folder / "runs" / run, folder / "runs" / f"{run}-resumed")
        shutil.rmtree(folder / "runs" / f"{run}-resumed/checkpoints/step-00000003")
    run_recipe(recipe_for(folder, "pixart", run="pixart-resumed"), cluster)

    adam = [*ADAM, "parallel.expert_parallel=1", "parallel.zero_stage=2"]
    changes = {f"base.path={folder / 'other'}": "base.checksum was", "lora.alpha=3": "lora.alpha was 2"}
    for change, reason in changes.items():
        with pytest.raises(UserError, match=f"Cannot resume.*{reason}"):
            run_recipe(recipe_for(folder, "moe-dora", *adam, change, run="adam-resumed"), cluster)
    moved = shutil.copytree(folder / "promoe", folder / "moved")
    run_recipe(recipe_for(folder, "moe-dora", *adam, f"base.path={moved}", run="adam-resumed"), cluster)


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    save_tiny_pixart(folder / "pixart")
    save_captioned_folder(folder / "images")
    save_dit(folder / "promoe", "promoe_tc")
    save_dit(folder / "other", "promoe_tc", seed=1)
    save_dit(folder / "diffmoe", "diffmoe")
    return folder


@pytest.fixture(scope="module")
def folder(bases):
    run_on_ranks(on_two_ranks, 2, bases, timeout=300)
    run_on_ranks(resume_on_one_rank, 1, bases, timeout=300)
    return bases


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_match_one_process(folder, name):
    assert_same_updates(folder / "runs" / name, train_plainly(recipe_for(folder, name), group=2))


@pytest.mark.parametrize("name", ["pixart", "adam"])
def test_it_resumes_on_another_rank_count_and_with_a_moved_base(folder, name):
    resumed = folder / "runs" / f"{name}-resumed"
    assert "Resuming from" in (resumed / "train.log").read_text()
    before = stored_tensors(resumed / "checkpoints/step-00000002")
    wanted, found = stored_tensors(folder / "runs" / name), stored_tensors(resumed)
    assert found.keys() == wanted.keys()
    for key in (key for key in wanted if not key.startswith("constants/")):
        assert (found[key] - wanted[key]).norm() < 1e-3 * (wanted[key] - before[key]).norm(), key


def test_a_checkpoint_holds_the_adapter_and_its_state_alone(folder):
    for name in ("adam", "moe-stage-1", "pixart"):
        keys = [key for key in stored_tensors(folder / "runs" / name) if not key.startswith("constants/")]
        assert all(".lora_" in key for key in keys)
    stored = stored_tensors(folder / "runs/adam")
    assert stored["optimizer/exp_avg/blocks.1.mlp.experts.adapters.up_weight.lora_A"].shape == (4, 3, 20)


def peak_and_weights(cluster, base, overrides):
    recipe = lora_recipe("unused", base, "train.activation_checkpointing=false", *overrides)
    trainer = make_trainer(recipe, cluster)
    batches = trainer.batches()
    trainer.step(batches)  # Prefetching begins once DeepSpeed has traced a step.
    with PeakMemory() as memory:
        trainer.step(batches)
    return memory.peak, 4 * recipe.network.build().num_parameters()


def more_on_two_ranks(cluster, folder):
    for name in MORE_CASES:
        run_recipe(recipe_for(folder, name), cluster)
    for precision in (
        ["train.precision=bf16"],
        ["train.precision=bf16", f"parallel.deepspeed_config={folder / 'bf16.json'}"],
    ):
        check_base_after_training(cluster, recipe_for(folder, "moe-dora", *precision))
    for name in ("pixart", "moe-dora"):  # The loss scale may skip the first steps.
        run_recipe(recipe_for(folder, name, "train.precision=fp16", run=f"{name}-fp16"), cluster)
    growth = {}
    for overrides in ([], ["lora.dora=true"], ["train.precision=bf16"]):
        shallow, deep = (peak_and_weights(cluster, folder / f"depth-{n}", overrides) for n in (4, 8))
        growth[" ".join(overrides)] = (deep[0] - shallow[0]) / (deep[1] - shallow[1])
    (folder / f"growth-{cluster.rank}.json").write_text(json.dumps(growth))


@pytest.fixture(scope="module")
def more(bases):
    save_tiny_sd(bases / "sd")
    save_tiny_sdxl(bases / "sdxl")
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = UNet2DModel(8, 1, 1, block_out_channels=[8], layers_per_block=1, norm_num_groups=2, **blocks)
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained(bases / "unet")
    (bases / "bf16.json").write_text(json.dumps({"bf16": {"enabled": True}}))
    for depth in (4, 8):
        save_dit(bases / f"depth-{depth}", "promoe_tc", f"model.depth={depth}", *WIDE)
    run_on_ranks(more_on_two_ranks, 2, bases, timeout=900)
    return bases


@pytest.mark.slow
@pytest.mark.parametrize("name", MORE_CASES)
def test_more_models_and_layouts_match_one_process(more, name):
    assert_same_updates(more / "runs" / name, train_plainly(recipe_for(more, name), group=2))


@pytest.mark.slow
def test_a_steps_memory_does_not_grow_with_the_bases_weights(more):
    """Gathered or adapted weights that lived until backward would give about 1, or 0.5 in bf16."""
    growth = json.loads((more / "growth-0.json").read_text())
    assert max(growth.values()) < 0.15, growth


@pytest.mark.slow
def test_the_published_config_runs_on_a_tiny_base(bases, tmp_path):
    images = save_captioned_folder(tmp_path / "images", count=16, sizes=((16, 24),))
    records = [json.dumps({"file_name": f"{number}.png", "text": "a fox"}) for number in range(16)]
    (images / "metadata.jsonl").write_text("\n".join(records))
    places = [f"output_dir={tmp_path / 'run'}", f"base.path={bases / 'pixart'}", f"data.path={images}"]
    short = ["train.epochs=2", "log.preview_every_epochs=2", "sample.steps=2", "data.workers=0"]
    with start_training(2, tmp_path, ["--config", "pixart_lora", *places, *short]) as started:
        started.expect(0, 0, timeout=600)
    assert saved_steps(tmp_path / "run") == [2]
    assert list((tmp_path / "run/previews").glob("*.png"))


@pytest.mark.slow
def test_the_demo_meets_its_targets(tmp_path):
    succeed(sys.executable, "-m", "demos.adapt_digits", cwd=tmp_path, timeout=1800, PYTHONPATH=ROOT)
