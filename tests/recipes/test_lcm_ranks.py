"""LCM and LCM-LoRA on real ranks. Each run takes two steps on two ranks, and resumes on one for a third."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from moediff.cli.main import main
from moediff.data.grids import make_grid
from moediff.engine.zero import internals
from moediff.errors import UserError
from moediff.inference.generation import image_maker_of
from moediff.inference.loading import open_model
from moediff.inference.pipeline import MoEDiffPipeline
from tests.support.lcm import (
    assert_matches,
    captioned,
    lcm_recipe,
    reader,
    recorded_batch,
    recorded_recipe,
    save_recorded_teacher,
    save_teacher,
    vectors,
)
from tests.support.plain import assert_same_updates, train_plainly
from tests.support.ranks import run_on_ranks
from tests.support.runs import logged_metrics, make_trainer, run_recipe, save_now, stored_tensors

GROUP = 8  # It spans both ranks, and a batch is two of them.
SHARED = (
    "train.micro_batch_size=4",
    f"train.routing_group_size={GROUP}",
    "train.activation_checkpointing=true",
)
ONE_RANK = ("parallel.expert_parallel=1", "parallel.sequence_parallel=1", f"train.micro_batch_size={GROUP}")
DROPOUT = "prompt_dropout=0.25"  # Or the unconditional expert would have no update to compare.
LORA = ("recipe=lcm_lora", "lora.rank=2", "lora.alpha=3")
WATCHING = ("validation.samples=4", "validation.every=2", "log.preview_every=2", "sample.steps=2")

# The teacher, the ZeRO stage, the EP size and further settings.
CASES = {
    "pixart": ("pixart", 3, 1, ()),
    "pixart_lora": ("pixart", 3, 1, LORA),
    "promoe": ("promoe_tc", 3, 2, (*WATCHING, DROPOUT)),
    "diffmoe": ("diffmoe", 2, 2, ()),
}
FURTHER_CASES = {
    "pixart_0": ("pixart", 0, 1, ()),
    "pixart_lora_2": ("pixart", 2, 1, LORA),
    "promoe_1": ("promoe_tc", 1, 2, (DROPOUT,)),
    "diffmoe_lora": ("diffmoe", 3, 2, (*LORA, *WATCHING)),
    "diffmoe_sequence": (
        "diffmoe",
        3,
        2,
        ("parallel.sequence_parallel=2", f"train.micro_batch_size={GROUP}"),
    ),
}
# A softmax is blind to what all its keys share.
IDLE = ("to_k.bias",)


def recipe_for(folder, case, *overrides):
    teacher, stage, experts, further = (CASES | FURTHER_CASES)[case]
    settings = [*SHARED, f"parallel.zero_stage={stage}", f"parallel.expert_parallel={experts}", *further]
    if teacher == "pixart":
        settings += [*captioned(folder / "pixart/images"), "text_encoder.max_length=6"]
        teacher = "pixart/pipeline"
    return lcm_recipe(folder / "runs" / case, folder / teacher, *settings, *overrides)


def begin(cluster, folder, cases=CASES):
    for case in cases:
        run_recipe(recipe_for(folder, case, "train.steps=2"), cluster)


def finish(cluster, folder, cases=CASES):
    for case in cases:
        run_recipe(recipe_for(folder, case, *ONE_RANK), cluster)


def on_two_ranks(cluster, folder):
    begin(cluster, folder)
    for case in ("pixart", "pixart_lora"):
        check_frozen_weights(cluster, recipe_for(folder, case))
    take_the_recorded_step(cluster, folder)


def on_one_rank(cluster, folder):
    for case in ("promoe", "pixart_lora"):
        other = recipe_for(folder, case, f"base.path={folder / 'other' / case}", *ONE_RANK)
        with pytest.raises(UserError, match=r"base\.checksum was \w+ and is now \w+"):
            run_recipe(other, cluster)
    with pytest.raises(UserError, match=r"lcm\.guidance was 3\.0 and is now 2\.0"):
        run_recipe(recipe_for(folder, "promoe", "lcm.guidance=2", *ONE_RANK), cluster)
    finish(cluster, folder)


def check_frozen_weights(cluster, recipe):
    trainer = make_trainer(recipe, cluster)
    assert trainer.step(trainer.batches()).applied
    for model in (trainer.model, *trainer.companions):
        for placement in model.placements:
            assert placement.parameter.numel() == 0, f"{placement.name} stays gathered"
            assert (
                len(internals.local_weights(placement.parameter)) <= (placement.parameter.ds_numel + 1) // 2
            )
    teacher = trainer.frozen.get("teacher", trainer.model)
    assert len(teacher.frozen) == len(recipe.base.shapes)
    for placement in teacher.frozen:
        start, values = internals.local_range(placement)
        name = placement.name.replace(".base_layer", "")
        assert torch.equal(values, recipe.base.read(name, start, start + len(values)))


def take_the_recorded_step(cluster, folder):
    trainer = make_trainer(recorded_recipe("unused", folder / "pixart"), cluster)
    student, target = reader("student"), reader("target")
    for shard, average in zip(trainer.model.stage.owned, trainer.ema.values, strict=True):
        shard.weights.copy_(student(shard.name, shard.start, shard.stop))
        average.copy_(target(shard.name, shard.start, shard.stop))
    trainer.publish()
    trainer.step(iter([{name: values.chunk(2)[cluster.rank] for name, values in recorded_batch().items()}]))
    save_now(trainer, folder / "runs/recorded")


def begin_further(cluster, folder):
    begin(cluster, folder, FURTHER_CASES)


def finish_further(cluster, folder):
    finish(cluster, folder, FURTHER_CASES)


@pytest.fixture(scope="module")
def teachers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lcm")
    save_recorded_teacher(folder / "pixart")
    save_teacher(folder / "promoe_tc", "promoe_tc")
    # A DDPM's sampler doubles the batch for guidance, which a DiffMoE's teacher must not.
    save_teacher(folder / "diffmoe", "diffmoe", objective={"kind": "ddpm", "prediction": "velocity"})

    save_teacher(folder / "other/promoe", "promoe_tc", seed=1)
    other = shutil.copytree(folder / "pixart/pipeline", folder / "other/pixart_lora")
    save_file(vectors("student"), other / "transformer/diffusion_pytorch_model.safetensors")
    return folder


@pytest.fixture(scope="module")
def folder(teachers):
    run_on_ranks(on_two_ranks, 2, teachers, timeout=600)
    run_on_ranks(on_one_rank, 1, teachers, timeout=600)
    return teachers


@pytest.fixture(scope="module")
def further_folder(teachers):
    run_on_ranks(begin_further, 2, teachers, timeout=900)
    run_on_ranks(finish_further, 1, teachers, timeout=900)
    return teachers


@pytest.fixture
def run(request, case):
    return request.getfixturevalue("folder" if case in CASES else "further_folder") / "runs" / case


def with_cases(*cases):
    marked = [pytest.param(case, marks=() if case in CASES else pytest.mark.thorough) for case in cases]
    return pytest.mark.parametrize("case", marked)


@with_cases(*CASES, *FURTHER_CASES)
def test_ranks_match_one_process(teachers, run, case):
    assert_same_updates(run, train_plainly(recipe_for(teachers, case), GROUP), idle=IDLE)


def test_the_update_and_the_target_match_pixart(folder):
    stored, step = stored_tensors(folder / "runs/recorded"), vectors("step")
    for prefix, name in (("weights", "student"), ("ema", "target")):
        before = vectors(name)["proj_out.weight"]
        update = step[f"{name}_after.proj_out.weight"] - before
        assert_matches(stored[f"{prefix}/proj_out.weight"] - before, update, 1e-4)


def test_checkpoints_hold_no_teacher_and_no_base(folder):
    def weights(case):
        return {
            key.partition("/")[2]
            for key in stored_tensors(folder / "runs" / case)
            if key.startswith("weights/")
        }

    assert weights("pixart") == vectors("teacher").keys()
    assert all(".lora_" in name for name in weights("pixart_lora"))


@with_cases("promoe", "diffmoe_lora")
def test_previews_and_held_out_losses_work_when_sharded(run):
    assert logged_metrics(run)[1]["held_out/loss"] > 0
    stored = open_model(run / "checkpoints/step-00000002")
    images = image_maker_of(stored, stored.load(), torch.device("cpu")).numbered_images(0, range(40))
    with Image.open(run / "previews/step-00000002.png") as preview:
        assert np.abs(np.array(preview, dtype=int) - np.array(make_grid(images, 10))).max() <= 1


@with_cases("promoe", "diffmoe_lora")
def test_a_student_of_our_dit_exports_as_a_pipeline(run, tmp_path):
    out = tmp_path / "export"
    assert main(["export", str(run), "--out", str(out)]) == 0
    assert main(["sample", str(run), "--out", str(tmp_path / "samples"), "--num=10"]) == 0
    pipeline = MoEDiffPipeline.from_pretrained(out)
    images = pipeline(range(10), seed=0, output_type="np").images

    assert (pipeline.config.weights, pipeline.config.sample["solver"]) == ("live", "lcm")
    with np.load(tmp_path / "samples/samples.npz") as samples:
        assert np.array_equal((images * 255).round(), samples["arr_0"])
