"""Users' recipes on two real ranks, against the loop that they would write by hand."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from diffusers import PixArtTransformer2DModel
from peft import PeftModel
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from moediff import load_model
from moediff.cli.main import main
from moediff.errors import UserError
from tests.support import own
from tests.support.own import EXAMPLE, initial_state, own_recipe, train_by_hand, train_own, whole_model
from tests.support.plain import assert_same_updates
from tests.support.ranks import ROOT, run_on_ranks
from tests.support.runs import assert_same_run, logged_metrics, saved_steps, stored_tensors
from tests.support.text import save_tiny_pixart

GROUPS = [
    *("optimizer.weight_decay=0.5", "optimizer.decay_norms=false", "optimizer.no_decay=[gain]"),
    "optimizer.lr_scales={'second.*': 0.25}",
]
COUNTING = ["optimizer.name=tests.support.own.Counting", "optimizer.elementwise=true", *GROUPS]
HALVING = ["optimizer.schedule=tests.support.own.Halving", "optimizer.schedule_arguments={every: 2}"]
SMOOTHED = ["settings.dropout=0.3", "log.every=4", "train.steps=8", "data.workers=1"]
REUSED = ["train.batch_reuse=3", "train.steps=6", "checkpoint.every=2"]
HELD_OUT = ["validation.samples=8", "validation.every=3"]
SHOWN = ["log.preview_every=3", "log.tensorboard=true"]
SPLIT = "parallel.sequence_parallel=2"
EXPERTS = ["train.routing_group_size=8", "train.micro_batch_size=auto"]

# These stop on two ranks after two steps, and take the third on one rank.
MOVED = {
    "adamw": (["optimizer.name=adamw", *GROUPS], "parallel.zero_stage=0"),
    "lion": (["optimizer.name=lion", *GROUPS], "parallel.zero_stage=1"),
    "came": (["optimizer.name=came", "optimizer.lr=0.01", "parallel.zero_stage=0", *GROUPS], "seed=0"),
    "counting": ([*COUNTING, *HALVING, "optimizer.arguments={keep: 0.8}"], "parallel.zero_stage=2"),
}


def run_example(folder, name, steps):
    settings = f"output_dir={folder / name}", f"train.steps={steps}", "optimizer.schedule=constant"
    assert not main(["train", "--config", str(EXAMPLE), *settings, "log.every=2", "settings.width=16"])


def branching(stage, *routes):
    return ["Branching", f"parallel.zero_stage={stage}", f"settings.routes={list(routes)}"]


def on_two_ranks(cluster, folder):
    def train(run, *settings):
        train_own(cluster, folder / run, *settings)

    os.chdir(folder)  # So that the example is found beside its config.
    for name, steps in ("example", 6), ("example-resumed", 3), ("example-resumed", 6):
        run_example(folder, name, steps)

    train("plain", "Plain", "ema.every=2", "ema.on_cpu=true", "snapshot.every=2", *HELD_OUT, *SHOWN)
    for name, (settings, _) in MOVED.items():
        train(name, "Plain", *settings, "train.steps=2")
    train("smoothed", "Plain", *SMOOTHED)
    train("smoothed-resumed", "Plain", *SMOOTHED, "train.steps=6", "data.workers=0")
    train("smoothed-resumed", "Plain", *SMOOTHED)
    train("every-step", "Plain", *SMOOTHED, "log.every=1", "data.workers=0", "ema.enabled=false")
    train("reused", "Reusing", *REUSED)
    train("reused-resumed", "Reusing", *REUSED, "train.steps=3")
    train("reused-resumed", "Reusing", *REUSED)
    train("tokens", "Tokens", SPLIT)
    train("experts", "Experts", *EXPERTS, "parallel.expert_parallel=2")
    for name in "false", "true":
        pipeline = f"pipeline.path={folder / 'pipeline'}", "snapshot.every=5", "train.steps=2"
        train(f"lora-{name}", "Pretrained", *pipeline, f"settings.lora={name}")

    train("unlucky", "Unlucky", "train.micro_batch_size=4", "log.preview_every=100")

    for run, settings, message in [
        ("refused", branching(1, [0], [2]), r"reaches 0\.bias on rank 0, it reaches 2\.bias on rank 1"),
        ("refused", branching(2, [0, 1], [1, 0]), "Set parallel.zero_stage=0"),
        ("refused", branching(3, [0], [1]), "The ranks ran different layers"),
        ("listed", ["Plain", "optimizer.schedule=tests.support.own.Listed"], "fails at step 2. IndexError"),
        ("refused", ["Plain", SPLIT], r"needs a model with configure_sequence_par"),
        ("refused", ["Untrainable"], r"Nothing that losses\(\) returned has a gradient"),
        ("refused", ["Fickle"], "must always return the same names"),
        ("smoothed", ["Plain", "settings.frozen_shift=1"], "frozen_checksum was"),
        ("tokens", ["Tokens", "settings.width=3"], r"the model differs in \d+ saved tensor"),
    ]:
        with pytest.raises(UserError, match=message):
            train(run, *settings)


def on_one_rank(cluster, folder):
    for name, (settings, change) in MOVED.items():
        train_own(cluster, folder / name, "Plain", *settings, change)

    # A finished run writes the snapshot that a crash has left unfinished, and overwrites none.
    run = shutil.copytree(folder / "plain", folder / "crashed")
    (run / "snapshots/step-00000003").rename(run / "snapshots/step-00000003.partial")
    train_own(cluster, run, "Plain", "snapshot.every=2", *HELD_OUT)
    (run / "snapshots/step-00000003/mine").touch()
    train_own(cluster, run, "Plain", "snapshot.every=2", *HELD_OUT)
    run = shutil.copytree(run, folder / "rolled-back")
    train_own(cluster, run, "Plain", "snapshot.every=2", *HELD_OUT, "checkpoint.resume_step=2")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    save_tiny_pixart(folder / "pipeline", num_layers=1)
    run_on_ranks(on_two_ranks, 2, folder, timeout=400)
    run_on_ranks(on_one_rank, 1, folder, timeout=200)
    return folder


@pytest.mark.parametrize("name", ["flow.py", "flow.yaml", "pixel_transformer.py"])
def test_the_manual_shows_the_examples_as_they_are(name):
    page = "3-scale/parallelism.md" if name.startswith("pixel") else "6-extend/extending.md"
    assert f"\n{EXAMPLE.with_name(name).read_text()}```" in (ROOT / "docs" / page).read_text()


def test_the_manuals_recipe_gets_zero_3_an_ema_resuming_and_logging(runs):
    run, resumed = runs / "example", runs / "example-resumed"
    log, tensors, lines = (resumed / "train.log").read_text(), stored_tensors(run), logged_metrics(run)
    assert "2 × CPU, ZeRO-3" in log
    assert "Resuming from" in log
    assert "epoch 0.21" in log
    assert "data wait" in log
    assert 0 < (tensors["ema/0.weight"] - tensors["weights/0.weight"]).norm() < 0.1
    torch.testing.assert_close(stored_tensors(resumed), tensors, rtol=0, atol=0)
    assert [line for line in logged_metrics(resumed) if line["step"] != 3] == lines
    assert lines[0]["loss"] == lines[0]["mse"] > lines[0]["absolute_error"] > 0
    assert "speed/tflops" not in (run / "metrics.jsonl").read_text()
    assert len({(each / "previews/step-00000006.png").read_bytes() for each in (run, resumed)}) == 1


def test_only_losses_with_a_gradient_train_and_the_ema_keeps_its_interval(runs):
    assert_same_updates(runs / "plain", train_by_hand(own_recipe("Plain", "ema.every=2", *HELD_OUT)))
    lines = logged_metrics(runs / "plain")
    assert [line["loss"] for line in lines] == pytest.approx([line["fit"] + line["small"] for line in lines])
    assert [line["updates"] for line in lines] == [0, 1, 2]
    assert {"large", "detached_loss"} < lines[0].keys()


def test_the_held_out_loss_is_that_of_the_ema(runs):
    recipe = own_recipe("Plain", *HELD_OUT)
    model = whole_model(recipe)
    model.load_state_dict(load_file(runs / "plain/snapshots/step-00000003/transformer_ema/model.safetensors"))
    batch = torch.utils.data.default_collate([recipe.held_out_example(number) for number in range(8)])
    losses = recipe.recipe.losses(model, batch)
    want = (losses["fit"] + losses["small"]).item()
    assert logged_metrics(runs / "plain")[-1]["held_out/loss"] == pytest.approx(want, rel=1e-5)
    assert sorted([*batch["index"].tolist(), *recipe.examples.kept]) == list(range(20))


@pytest.mark.parametrize("name", MOVED)
def test_optimizers_keep_their_groups_and_their_state_on_another_rank_count(runs, name):
    from pytorch_optimizer import CAME, Lion

    lr, options = 0.01 if name == "came" else 0.1, {"keep": 0.8} if name == "counting" else {}
    scales = {"first.bias": 3, "second.weight": 0.25, "second.bias": 0.25}

    def make_optimizer(weights):
        groups = [
            {"params": [weight], "lr": lr * scales.get(key, 1)}
            | {"weight_decay": 0 if key in ("norm.weight", "gain", "again.bias") else 0.5}
            for key, weight in weights.items()
        ]
        kind = {"adamw": torch.optim.AdamW, "lion": Lion, "came": CAME, "counting": own.Counting}[name]
        return kind(groups, lr, **options)

    factor = own.Halving(2 if name == "counting" else 100)
    assert saved_steps(runs / name) == [2, 3]
    assert_same_updates(runs / name, train_by_hand(own_recipe("Plain"), make_optimizer, factor))
    assert [line["lr"] for line in logged_metrics(runs / name)] == [lr * factor(step) for step in range(3)]


def test_medians_cover_each_window_and_survive_a_resume_with_dropout(runs):
    steps, lines = logged_metrics(runs / "every-step"), logged_metrics(runs / "smoothed")
    for line, window in zip(lines, (steps[:4], steps[4:]), strict=True):
        for name in "loss", "grad_norm", "large":
            values = sorted(step[name] for step in window)
            assert line[name] == window[-1][name]
            assert line[f"median/{name}"] == pytest.approx((values[1] + values[2]) / 2)
            assert line[f"mean/{name}"] == pytest.approx(sum(values) / 4)
    assert [line for line in logged_metrics(runs / "smoothed-resumed") if line["step"] != 6] == lines
    assert not any(key.startswith("ema/") for key in stored_tensors(runs / "every-step"))


def test_a_reused_batch_keeps_what_is_put_into_it_and_saves_wait_for_its_end(runs):
    lines, fresh = logged_metrics(runs / "reused"), logged_metrics(runs / "every-step")
    assert [line["uses"] for line in lines] == [1, 2, 3, 1, 2, 3]
    assert [line["index"] for line in lines] == [fresh[0]["index"]] * 3 + [fresh[1]["index"]] * 3
    assert fresh[0]["index"] != fresh[1]["index"]
    assert saved_steps(runs / "reused") == [3, 6]
    assert_same_run(runs / "reused", runs / "reused-resumed")


def test_a_skipped_batch_leaves_no_trace_in_buffers(runs):
    assert "Skipped a batch after step 1" in (runs / "unlucky/train.log").read_text()
    stored = stored_tensors(runs / "unlucky")
    assert stored["weights/0.num_batches_tracked"] == 2
    assert stored["weights/0.running_mean"].isfinite().all()


def test_the_stop_file_is_answered_with_a_preview(runs):
    assert saved_steps(runs / "unlucky") == [2]
    assert [file.name for file in runs.glob("unlucky/previews/*")] == ["step-00000002.png"]


def test_a_run_saves_before_it_ends_on_a_failing_schedule(runs):
    assert saved_steps(runs / "listed") == [2]


def test_a_users_model_with_the_hook_trains_as_at_sequence_size_1(runs):
    assert_same_updates(runs / "tokens", train_by_hand(own_recipe("Tokens")))


def test_our_moe_models_get_routing_groups_and_split_experts(runs):
    assert_same_updates(runs / "experts", train_by_hand(own_recipe("Experts", *EXPERTS)))
    assert stored_tensors(runs / "experts")["weights/blocks.1.mlp.router.threshold"].min() > 0
    assert "busiest_expert/1" in logged_metrics(runs / "experts")[0]


@pytest.mark.parametrize("lora", ["false", "true"])
def test_snapshots_load_in_diffusers_and_peft(runs, lora):
    run, pipeline = runs / f"lora-{lora}", runs / "pipeline"
    recipe = own_recipe("Pretrained", f"pipeline.path={pipeline}", f"settings.lora={lora}", "train.steps=2")
    assert_same_updates(
        run,
        train_by_hand(recipe),
        idle=["to_k.bias", "attn2.to_q.weight", "attn2.to_q.bias", "attn2.to_k.weight"],
    )
    stored = stored_tensors(run)
    for prefix, name in ("weights", "transformer"), ("ema", "transformer_ema"):
        folder = run / "snapshots/step-00000002" / name
        if lora == "true":
            assert {file.name for file in folder.iterdir()} == {
                "adapter_config.json",
                "adapter_model.safetensors",
            }
            base = PixArtTransformer2DModel.from_pretrained(pipeline, subfolder="transformer")
            model = PeftModel.from_pretrained(base, folder)
        else:
            model = PixArtTransformer2DModel.from_pretrained(folder)
        want = {key: stored.get(f"{prefix}/{key}", initial) for key, initial in initial_state(recipe).items()}
        torch.testing.assert_close(dict(model.state_dict()), want, rtol=0, atol=0)


def test_a_missing_snapshot_is_made_up_for_and_none_is_overwritten(runs):
    snapshots, file = runs / "crashed/snapshots", Path("step-00000003/transformer/model.safetensors")
    assert sorted(folder.name for folder in snapshots.iterdir()) == ["step-00000002", "step-00000003"]
    assert (snapshots / file).read_bytes() == (runs / "plain/snapshots" / file).read_bytes()
    assert (snapshots / "step-00000003/mine").exists()
    assert (runs / "rolled-back/set-aside/1/snapshots/step-00000003/mine").exists()
    assert (runs / "rolled-back/snapshots" / file).exists()


def test_captions_reach_tensorboard_as_text(runs):
    events = EventAccumulator(str(runs / "plain/tensorboard")).Reload()
    tag = "captioned/00 a∕b <i>x<∕i> *é*"
    assert sorted(events.Tags()["images"]) == [tag, "captioned/01", "preview"]
    (text,) = events.Tensors(f"{tag}/text_summary")
    assert text.tensor_proto.string_val == ["    a/b <i>x</i> *é*".encode()]


def test_reading_a_checkpoint_imports_nothing_that_it_names(runs):
    (manifest,) = (runs / "example").glob("checkpoints/*/manifest.json")
    assert json.loads(manifest.read_text())["run"]["config"]["recipe"] == "flow.Flow"
    with pytest.raises(UserError, match=r"(?s)flow\.Flow.*--trust-code"):
        load_model(runs / "example")


FURTHER = {
    "zero0": ["Plain", "parallel.zero_stage=0"],
    "zero1": ["Plain", "parallel.zero_stage=1"],
    "offload": ["Plain", "parallel.deepspeed_config=zero3_offload", "ema.on_cpu=true"],
    "encoder": ["Encoder"],
    "own-tokens": ["OwnTokens", SPLIT],
    "unet": ["Unet", "train.activation_checkpointing=true"],
}


def further_cases(cluster, folder):
    for name, settings in FURTHER.items():
        train_own(cluster, folder / name, *settings)
    for precision in "bf16", "fp16":
        train_own(cluster, folder / precision, "Tokens", f"train.precision={precision}", SPLIT)
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    os.environ.update(WANDB_CACHE_DIR=str(folder), WANDB_CONFIG_DIR=str(folder), WANDB_DATA_DIR=str(folder))
    epochs = "train.epochs=2", "checkpoint.every_epochs=1", "log.preview_every_epochs=1"
    train_own(cluster, folder / "epochs", "Plain", *epochs, "log.wandb_project=test", "train.tf32=true")
    assert torch.backends.cuda.matmul.allow_tf32


@pytest.mark.thorough
def test_further_models_layouts_and_precisions(tmp_path):
    run_on_ranks(further_cases, 2, tmp_path, timeout=600)
    for name, (recipe, *_) in FURTHER.items():
        assert_same_updates(tmp_path / name, train_by_hand(own_recipe(recipe)))
    for precision in "bf16", "fp16":
        assert_same_updates(tmp_path / precision, train_by_hand(own_recipe("Tokens")), tolerance=0.1)

    run = tmp_path / "epochs"  # Of 2.5 steps each.
    assert saved_steps(run) == [3, 5]
    assert sorted(file.name for file in run.glob("previews/*")) == ["step-00000003.png", "step-00000005.png"]
    assert "Epoch 2 began with step 4" in (run / "train.log").read_text()
    (record,) = run.glob("wandb/offline-run-*/*.wandb")
    assert b"a/b <i>x</i>" in record.read_bytes()
