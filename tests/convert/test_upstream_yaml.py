from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from moediff.config.loading import load_config
from moediff.config.section import flatten, validate
from moediff.convert.upstream.promoe_yaml import MODELS
from moediff.errors import UserError
from moediff.models.dit import meta_model
from moediff.models.dit_config import DiTConfig
from moediff.recipes.denoise.presets import PretrainConfig
from moediff.recipes.denoise.upstream_yaml import load_run_config, read_settings
from tests.support.ranks import start_training
from tests.support.runs import logged_metrics
from tests.support.vae import save_small_vae

PROMOE = Path(__file__).with_name("promoe.yaml")
TINY = yaml.safe_load(PROMOE.read_text())


def written(folder, values):
    (folder / "mine.yaml").write_text(yaml.safe_dump(values))
    return str(folder / "mine.yaml")


def translated(folder, **changes):
    settings = read_settings(written(folder, TINY | changes))
    return flatten(settings.values), "\n".join(settings.notes)


def test_a_promoe_file_gives_our_keys_and_takes_our_overrides():
    notes = []
    config = load_run_config(str(PROMOE), ["train.steps=7", "model.moe.num_experts=6"], notes.append)
    want = {
        "output_dir": "outputs/ProMoE_TC_S/promoe",
        "model.input_size": 8,
        "model.qk_norm": True,
        "model.moe.num_experts": 6,
        "model.moe.shared_width": 24,
        "data.kind": "folder",
        "data.path": "/data/training/imagenet/train",
        "data.flip": True,
        "vae.scaling": 0.18215,
        "train.steps": 7,
        "train.global_batch_size": 8,
        "train.routing_group_size": 4,
        "optimizer.lr": 3e-4,
        "optimizer.weight_decay": 0.01,
        "optimizer.max_grad_norm": 0.5,
        "ema.warmup": False,
        "objective.kind": "flow",
        "checkpoint.keep_every": 100_000,
        "sample.steps": 100,
        "sample.guidance": 1.5,
        "sample.labels": "random",
        "sample.num": 10_000,
        "sample.batch_size": 32,
    }
    got = flatten(config.model_dump())
    assert {key: got[key] for key in want} == want
    assert "num_classes" not in config.model.model_fields_set  # So the data decide.
    for key in ("val_every_step", "save_img_num", "MoE_config.aux_loss_coef", "MoE_config.norm_topk_prob"):
        assert "".join(notes).count(key) == 1


def test_our_own_files_are_read_as_before():
    assert load_run_config("digits", ["seed=3"], pytest.fail) == load_config(
        PretrainConfig, "digits", ["seed=3"]
    )


@pytest.mark.parametrize("name", MODELS)
def test_each_model_name_is_its_preset(tmp_path, name):
    preset = validate(DiTConfig, {"preset": name.lower().replace("_tc_", "_")})
    values = {"model_name": name, "data_path": "train", "image_size": 256, "gpu_ids": [0, 1, 2, 3]}
    if name.startswith("ProMoE"):
        widths = dict.fromkeys(
            ("moe_intermediate_size", "shared_expert_intermediate_size"), 2 * preset.hidden_size
        )
        values[MODELS[name].key] = {
            "MoE_config": TINY["DiT_S_config"]["MoE_config"] | widths | {"num_routed_experts": 12}
        }
    config = load_run_config(written(tmp_path, values))

    got, want = flatten(config.model.architecture()), flatten(preset.architecture())
    assert {key for key in want if got[key] != want[key]} <= {"moe.expert_width", "moe.shared_width"}
    assert meta_model(config.model).num_parameters() == meta_model(preset).num_parameters()
    assert config.train.routing_group == 64


def test_what_a_file_leaves_out_has_upstreams_default_and_not_ours(tmp_path):
    required = {"num_routed_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    values, _ = translated(tmp_path, DiT_S_config={"MoE_config": required | {"interleave": True}})
    keys = (
        "experts_per_token",
        "score",
        "contrastive_weight",
        "contrastive_temperature",
        "contrastive_tokens",
    )
    assert [values[f"model.moe.{key}"] for key in keys] == [2, "softmax", 0, 0.1, "best"]


@pytest.mark.parametrize(
    ("images", "latents"),
    [
        ("/data/training/train", "/data/training/sd-vae-ft-mse_Latents_256img_npz"),
        ("train/", "sd-vae-ft-mse_Latents_256img_npz/"),
        ("/data/latents", "/data/latents"),
    ],
)
def test_latents_are_beside_the_last_train(tmp_path, images, latents):
    values, _ = translated(tmp_path, use_pre_latents=True, data_path=images)
    assert (values["data.kind"], values["data.path"]) == ("npz", latents)


@pytest.mark.parametrize(
    ("changes", "key", "value", "note"),
    [
        ({"num_classes": 10}, "model.num_classes", 10, ""),
        ({"param_dtype": "float32"}, "train.precision", "fp32", ""),
        ({"use_gradient_checkpointing": True}, "train.activation_checkpointing", True, ""),
        ({"grad_mix": 4}, "train.global_batch_size", 8, "train.global_batch_size=32"),
        ({"gpu_ids": [0, 1, 2]}, "train.global_batch_size", 8, "routing groups of 8"),
        ({"shift": 3, "sample_shift": 2}, "sample.shift", 2, "sample.shift=6"),
        ({"weighting_scheme": "cosmap"}, "objective.timestep_sampler", "uniform", "cosmap"),
        ({"resume_checkpoint_step": 2000}, "checkpoint.resume_step", 2000, ""),
        ({"resume_checkpoint": False}, "checkpoint.every", 1000, "always resumes"),
        ({"model_name": "DiffMoE_B_E8"}, "model.moe.predictor_weight", 1, "predictor_weight=0.01"),
    ],
)
def test_keys_that_upstream_mishandles(tmp_path, changes, key, value, note):
    values, notes = translated(tmp_path, **changes)
    assert values[key] == value
    assert note in notes


def test_a_path_is_not_interpolated(tmp_path):
    assert load_run_config(written(tmp_path, TINY | {"data_path": "/a/${b}"})).data.path == "/a/${b}"


def test_an_override_can_choose_ddpm():
    assert load_run_config(str(PROMOE), ["objective.kind=ddpm"]).objective.kind == "ddpm"


@pytest.mark.parametrize(
    ("changes", "overrides", "message"),
    [
        ({"weight_decy": 0}, [], "Unknown key weight_decy. Did you mean weight_decay"),
        ({"DiT_S_config": {"MoE_config": {"topk": 1}}}, [], "Did you mean DiT_S_config.MoE_config.top_k"),
        ({"DiT_S_config": None}, [], "DiT_S_config.MoE_config is required"),
        ({"model_name": "ProMoE_S"}, [], "model_name should be .*ProMoE_TC_S.* but is ProMoE_S"),
        ({"lr": "fast"}, [], "lr should be a valid number"),
        ({"image_size": 100}, [], "multiple of 8"),
        ({"DiT_S_config": TINY["DiT_S_config"] | {"input_size": 32}}, [], "latents of size 8"),
        ({"data_path": None}, [], "Add data.path=DIR"),
        ({}, ["lr=1"], "Did you mean optimizer.lr"),
    ],
)
def test_refusals(tmp_path, changes, overrides, message):
    with pytest.raises(UserError, match=message):
        load_run_config(written(tmp_path, TINY | changes), overrides)


def test_upstreams_own_run_is_not_restarted_from_zero(tmp_path):
    folder = tmp_path / "ProMoE_TC_S" / "mine" / "checkpoints"
    folder.mkdir(parents=True)
    for step in (9000, 10000):
        (folder / f"ckpt_step_{step}.pth").touch()
    path = written(tmp_path, TINY | {"output_dir": str(tmp_path)})
    with pytest.raises(UserError, match=r"moediff import .*ckpt_step_10000\.pth"):
        load_run_config(path)
    assert load_run_config(path, ["init_from=imported"]).init_from == "imported"


def test_a_diffmoe_file_needs_only_the_steps(tmp_path):
    experts = {"num_experts": 16, "capacity": 1, "n_shared_experts": 1, "interleave": True}
    values = {
        "basic": {"rf": True, "epochs": 9, "accum_iter": 2, "global_batch_size": 64, "data_path": "images"},
        "model": {
            "target": "models.models_DiffMoE.DiT",
            "params": {"hidden_size": 32, "MoE_config": experts},
        },
        "lr_sheduler": {"warmup": None},
    }
    path, notes = written(tmp_path, values), []
    with pytest.raises(UserError, match=r"train\.steps is required"):
        load_run_config(path)
    config = load_run_config(path, ["train.steps=5"], notes.append)
    assert (config.objective.kind, config.train.global_batch_size) == ("diffmoe_flow", 128)
    assert (config.model.moe.shared_width, config.model.moe.predictor_weight) == (256, 0.01)
    assert config.optimizer.max_grad_norm == 0
    assert notes[-1] == "These keys have no effect here: basic.epochs."


def test_train_takes_the_file_as_it_is_and_logs_the_idle_keys_once(tmp_path):
    random = np.random.default_rng(0)
    for index in range(8):
        (folder := tmp_path / "train" / str(index % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(20, 24, 3), dtype=np.uint8)).save(folder / f"{index}.png")
    places = {
        "data_path": str(tmp_path / "train"),
        "output_dir": str(tmp_path),
        "sd_vae_ft_mse_vae_path": str(save_small_vae(tmp_path / "vae")),
    }
    path = written(tmp_path, TINY | places | {"num_steps": 2, "img_num_workers": 0})
    with start_training(1, tmp_path, ["--config", path]) as ranks:
        output = ranks.expect(0)

    run = tmp_path / "ProMoE_TC_S" / "mine"
    assert [(line["step"], "contrastive" in line) for line in logged_metrics(run)] == [(1, True), (2, True)]
    assert output.count("save_img_num") == (run / "train.log").read_text().count("save_img_num") == 1
