import argparse
import os

import numpy as np
import pytest
import torch
import yaml
from diffusers import DiTPipeline
from omegaconf import OmegaConf

from moediff import load_model
from moediff.checkpoint.folders import find_checkpoint
from moediff.checkpoint.reader import Checkpoint
from moediff.cli.main import main
from moediff.config.loading import load_config
from moediff.errors import UserError
from moediff.recipes.denoise.presets import PretrainConfig
from moediff.tools.importing import run_folder
from tests.support.ranks import start_training
from tests.support.runs import saved_steps
from tests.support.upstream import MODEL_FILES, assert_matches, read_case, with_prefix
from tests.support.vae import save_small_vae

PROMOE_NAMES = {
    "dit": ("DiT_B", "DiT_B_config"),
    "tcdit": ("TCDiT_L_E8", "TCDiT_L_E8_config"),
    "ecdit": ("ECDiT_L_E8", "ECDiT_L_E8_config"),
    "diffmoe": ("DiffMoE_B_E8", "DiffMoE_DiT_B_E8_config"),
    "promoe_tc": ("ProMoE_TC_S", "DiT_S_config"),
    "promoe_ec": ("ProMoE_EC_L", "DiT_L_config"),
}
DIFFMOE_NAMES = {"dit": "DiT", "tcdit": "TCDiT", "ecdit": "ECDiT", "diffmoe": "DiffMoE"}
TINY_DIT = ["dit_b", "model.input_size=8", "model.hidden_size=16", "model.depth=2", "model.num_heads=2"]


def weights_of(case):
    return with_prefix(read_case(case)[2], "weights/")


def optimizer_state(betas=(0.9, 0.999)):
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.AdamW([weight])
    weight.grad = torch.ones(2)
    optimizer.step()
    optimizer.param_groups[0]["betas"] = betas  # Older torch keeps whatever sequence it is given.
    return optimizer.state_dict()


def halved(state):
    return {key: value / 2 for key, value in state.items()}


def promoe_files(folder, case, ema=None, **arguments):
    """The vectors' weights are the EMA, and the live ones are half of them."""
    (family, recorded, _), ema = read_case(case), ema or weights_of(case)
    name, key = PROMOE_NAMES[family]
    values = {"model_name": name, "gpu_ids": [0, 1, 2, 3], "use_pre_latents": True, key: recorded | arguments}
    (folder / "run.yaml").write_text(yaml.safe_dump(values))
    content = {
        "step": 5000,
        "model_state_dict": halved(weights_of(case) if not arguments else ema),
        "ema_model_state_dict": ema,
        "optimizer_state_dict": optimizer_state(),
    }
    torch.save(content, folder / "ckpt_step_5000.pth")
    return folder / "ckpt_step_5000.pth", folder / "run.yaml"


def diffmoe_files(folder, case, rf):
    family, arguments, _ = read_case(case)
    config = OmegaConf.create(
        {
            "basic": {"exp_name": "tiny", "rf": rf, "epochs": 10, "clip_grad_norm": None, "image_size": 64},
            "model": {
                "ckpt": None,
                "target": f"models.models_{DIFFMOE_NAMES[family]}.DiT",
                "params": arguments,
            },
            "optim": {"base_learning_rate": 1e-4, "weight_decay": 0, "betas": [0.9, 0.999]},
            "lr_sheduler": {"warmup": None, "train_epoch": None},
        }
    )
    OmegaConf.save(config, folder / "run.yaml")
    content = {
        "model": halved(weights_of(case)),
        "ema": weights_of(case),
        "opt": optimizer_state(config.optim.betas),
        "args": argparse.Namespace(config="run.yaml"),
    }
    torch.save(content, folder / "0050000.pt")
    return folder / "0050000.pt", folder / "run.yaml"


def command(file, config, *overrides):
    return ["import", str(file), "--config", str(config), *overrides, "--out", str(file.parent / "out")]


def imported(file, *arguments):
    assert main(command(file, *arguments)) == 0
    run = file.parent / "out"
    config = load_config(PretrainConfig, str(run / "config.yaml"))
    assert Checkpoint(find_checkpoint(run)).run.config == config.model_dump(mode="json")
    return run, config


def refusal(capsys, file, *arguments):
    assert main(command(file, *arguments)) == 2
    assert not (file.parent / "out").exists()
    return capsys.readouterr().err


def assert_gives_upstreams_output(run, case, weights="ema"):
    tensors = read_case(case)[2]
    output = load_model(run, weights)(tensors["input/x"], tensors["input/t"], tensors["input/y"])
    assert_matches(output.sample, tensors["eval/output"])


@pytest.mark.parametrize("case", MODEL_FILES)
def test_promoe_checkpoints_give_upstreams_output(tmp_path, case):
    run, config = imported(*promoe_files(tmp_path, case))

    assert_gives_upstreams_output(run, case)
    live, ema = (load_model(run, weights).state_dict() for weights in ("live", "ema"))
    torch.testing.assert_close(live, halved(ema), rtol=0, atol=0)
    assert saved_steps(run) == [5000]
    assert (config.objective.kind, config.sample.labels, config.vae.scaling) == ("flow", "random", 0.18215)
    assert config.sample.guided_channels is None


@pytest.mark.parametrize(
    ("case", "rf"), [("dit", False), ("tcdit", True), ("ecdit", True), ("diffmoe", True), ("diffmoe", False)]
)
def test_diffmoe_checkpoints_give_upstreams_output(tmp_path, case, rf):
    run, config = imported(*diffmoe_files(tmp_path, case, rf))
    assert_gives_upstreams_output(run, case)
    assert saved_steps(run) == [50000]
    assert (config.objective.kind, config.sample.guided_channels) == (
        ("diffmoe_flow", None) if rf else ("ddpm", 3)
    )


@pytest.mark.parametrize("form", ["published", "trainer", "wrapped", "before torch 1.6"])
def test_dit_checkpoints_need_only_a_preset(tmp_path, form):
    state, file = weights_of("dit"), tmp_path / "0400000.pt"
    if form == "trainer":
        arguments = argparse.Namespace(model="DiT-B/2", vae="ema", results_dir=tmp_path)
        state = {"model": state, "ema": state, "opt": optimizer_state(), "args": arguments}
    if form == "wrapped":
        state = {f"module._orig_mod.{key}": value.double() for key, value in state.items()}
    torch.save(state, file, _use_new_zipfile_serialization=form != "before torch 1.6")
    run, config = imported(file, *TINY_DIT)

    for weights in ("ema", "live"):
        assert_gives_upstreams_output(run, "dit", weights)
    assert saved_steps(run) == [400_000 if form == "trainer" else 0]
    assert (config.objective.kind, config.sample.guided_channels, config.sample.steps) == ("ddpm", 3, 250)


def test_a_large_model_is_written_in_several_files(tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "BYTES_IN_A_FILE", 50_000)
    run, _ = imported(*promoe_files(tmp_path, "promoe_tc"))
    assert len(list(find_checkpoint(run).glob("rank-*"))) > 2
    assert_gives_upstreams_output(run, "promoe_tc")


def test_an_import_can_be_sampled_and_trained_from_but_not_resumed(tmp_path):
    vae = save_small_vae(tmp_path / "vae")
    run, _ = imported(*promoe_files(tmp_path, "diffmoe"), f"vae.path={vae}")
    assert main(["sample", str(run), "--out", str(tmp_path / "images"), "--num", "2", "--steps", "2"]) == 0
    assert (tmp_path / "images" / "grid.png").exists()

    train = ["--config", str(run / "config.yaml"), "train.steps=1", "optimizer.lr=0"]
    with start_training(1, tmp_path, train) as ranks:
        assert "init_from" in ranks.expect(2)
    tuned = tmp_path / "tuned"
    with start_training(1, tmp_path, [*train, f"output_dir={tuned}", f"init_from={run}"]) as ranks:
        ranks.expect(0)
    got, want = (dict(load_model(folder).named_parameters()) for folder in (tuned, run))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.thorough
def test_an_imported_dense_dit_can_be_upcycled(tmp_path):
    torch.save(weights_of("dit"), tmp_path / "DiT.pt")
    run, _ = imported(tmp_path / "DiT.pt", *TINY_DIT, f"vae.path={save_small_vae(tmp_path / 'vae')}")
    upcycled = tmp_path / "upcycled"
    train = ["--config", str(run / "config.yaml"), "train.steps=1", "optimizer.lr=0"]
    train += [f"output_dir={upcycled}", f"init_from={run}", "model.moe={router: promoe_tc, shared_width: 64}"]
    with start_training(1, tmp_path, train) as ranks:
        ranks.expect(0)
    assert load_model(upcycled).num_parameters() > load_model(run).num_parameters()
    assert_gives_upstreams_output(upcycled, "dit")


def test_missing_extra_and_misshapen_tensors_are_refused_by_name(tmp_path, capsys):
    state = weights_of("promoe_tc")
    del state["blocks.1.mlp.experts.4.up_proj.bias"]
    state["blocks.1.mlp.experts.5.up_proj.bias"] = torch.zeros(24)
    state["blocks.0.mlp.fc1.weight"] = state["blocks.0.mlp.fc1.weight"].T  # As many elements as before.
    state["final_layer.linear.bias"] = state["final_layer.linear.bias"].to(torch.int8)
    message = refusal(capsys, *promoe_files(tmp_path, "promoe_tc", state))
    assert "ema_model_state_dict does not fit" in message
    assert "Missing: blocks.1.mlp.experts.4.up_proj.bias.\n" in message
    assert "Extra: blocks.1.mlp.experts.5.up_proj.bias.\n" in message
    assert "Misshapen: blocks.0.mlp.fc1.weight is [16, 32], not [32, 16].\n" in message
    assert "tensors: final_layer.linear.bias.\n" in message


def test_the_wrong_size_gets_a_short_message_with_the_cure(tmp_path, capsys):
    torch.save(weights_of("dit"), tmp_path / "dit.pt")
    message = refusal(capsys, tmp_path / "dit.pt", "dit_xl")
    assert "model.hidden_size=16 model.input_size=8 model.depth=2" in message
    assert len(message) < 1000


def test_an_objective_is_never_guessed(tmp_path, capsys):
    file, _ = diffmoe_files(tmp_path, "dit", rf=True)
    assert "objective.kind=diffmoe_flow or ddpm" in refusal(capsys, file, *TINY_DIT)
    _, flow = promoe_files(tmp_path, "dit")
    assert "but --config describes flow" in refusal(capsys, file, flow)
    assert imported(file, flow, "objective.kind=diffmoe_flow")[1].objective.kind == "diffmoe_flow"


@pytest.mark.parametrize("is_trained", [False, True])
def test_an_unconditional_expert_that_upstream_never_used_is_left_out(tmp_path, is_trained):
    state = weights_of("promoe_tc")
    state["y_embedder.embedding_table.weight"] = state["y_embedder.embedding_table.weight"][:11]
    for matrix in ("up", "down"):
        state[f"blocks.1.mlp.experts.4.{matrix}_proj.bias"] *= is_trained
    run, _ = imported(*promoe_files(tmp_path, "promoe_tc", state, num_classes=10))
    assert (load_model(run).blocks[1].mlp.unconditional is not None) == is_trained


def test_a_file_that_names_a_function_is_refused_without_calling_it(tmp_path, capsys):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    state = weights_of("dit")
    torch.save({"ema": state, "args": argparse.Namespace(hook=MakesAFolder())}, tmp_path / "0000001.pt")
    assert "pickled posix.mkdir" in refusal(capsys, tmp_path / "0000001.pt", *TINY_DIT)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: file.unlink(), "No such file"),
        (lambda file: file.write_bytes(b""), "not written by torch.save"),
        (lambda file: file.write_text("<!DOCTYPE html>"), "not written by torch.save"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda file: file.write_bytes(file.read_bytes()[:50_000]), "cut short"),
        (lambda file: torch.save({"state_dict": {}, "epoch": 1}, file), "Its keys are state_dict, epoch"),
        (lambda file: torch.save([1], file), "is not a checkpoint of"),
    ],
)
def test_other_files_are_refused_with_their_cause(tmp_path, capsys, spoil, message):
    file, config = promoe_files(tmp_path, "dit")
    spoil(file)
    assert message in refusal(capsys, file, config)


def test_nothing_is_overwritten(tmp_path, capsys):
    files = promoe_files(tmp_path, "dit")
    (tmp_path / "out").mkdir()
    run, _ = imported(*files)
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert main(command(*files)) == 2
    assert "is not empty" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before


def test_a_failed_import_can_be_repeated(tmp_path, monkeypatch):
    def fail(*_):
        raise UserError("The disk is full.")

    files = promoe_files(tmp_path, "dit")
    with monkeypatch.context() as patched:
        patched.setattr(run_folder, "commit", fail)
        assert main(command(*files)) == 2
    assert_gives_upstreams_output(imported(*files)[0], "dit")


def test_a_published_dit_goes_on_to_samples_and_to_both_pipelines(tmp_path):
    torch.save(weights_of("dit"), tmp_path / "DiT.pt")
    run, _ = imported(tmp_path / "DiT.pt", *TINY_DIT, f"vae.path={save_small_vae(tmp_path / 'vae')}")

    assert main(["sample", str(run), "--out", str(tmp_path / "samples"), "--num=2", "--steps=2"]) == 0
    for name in "pipeline", "dit":
        assert main(["export", str(run), "--out", str(tmp_path / name), "--format", name]) == 0

    assert np.load(tmp_path / "samples" / "samples.npz")["arr_0"].shape == (2, 16, 16, 3)
    assert_gives_upstreams_output(tmp_path / "pipeline", "dit")
    reference = DiTPipeline.from_pretrained(tmp_path / "dit", low_cpu_mem_usage=False)
    assert reference([207], num_inference_steps=2).images[0].size == (16, 16)
