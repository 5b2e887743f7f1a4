import re
from pathlib import Path

import pytest

from moediff.config.loading import dump_config, load_config
from moediff.engine.plan import plan_run
from moediff.errors import UserError
from moediff.models.presets import PRESETS
from moediff.recipes.denoise.presets import PretrainConfig

ROOT = Path(__file__).parents[2]
DIGITS = (ROOT / "configs/digits.yaml").read_text()


def load(*overrides, name="digits"):
    return load_config(PretrainConfig, str(name), overrides)


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_has_a_config_that_fits_one_node(preset):
    config = load(name=ROOT / f"configs/{preset}.yaml")
    assert config.model.preset == preset
    assert plan_run(config, config.model.moe, ranks=8).layout.micro_batch == 32


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_editors_save_them(tmp_path, encoding, newline):
    path = tmp_path / "run.yaml"
    path.write_text(DIGITS.replace("2e-3", "1e-4"), encoding=encoding, newline=newline)
    assert load(name=path) == load("optimizer.lr=0.0001")


def test_overrides_apply_before_interpolation():
    config = load(
        "output_dir=runs/${model.preset}-${seed}", "seed=7", "optimizer.betas=[0.8, 0.9]", "train.steps=1e3"
    )
    assert (config.output_dir, config.optimizer.betas, config.train.steps) == (
        "runs/promoe_s-7",
        (0.8, 0.9),
        1000,
    )


@pytest.mark.parametrize("path", ["007", "1e3", "no", "a #1", "[x]: y", "a=b", "läufe/1", r"a\${b}"])
def test_a_path_stays_text_and_survives_saving(path, tmp_path):
    config = load(f"output_dir={path}", "model.moe.num_experts=4")
    (tmp_path / "saved.yaml").write_text(dump_config(config), encoding="utf-8")

    assert config.output_dir == path.replace("\\", "")
    assert load(name=tmp_path / "saved.yaml") == config


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=1", "Unknown key train.stpes. Did you mean train.steps?"),
        ("train.lr=1", "Did you mean optimizer.lr?"),
        ("optimiser.lr=1", "Did you mean optimizer?"),
        ("model.moe.num_expert=4", "Did you mean model.moe.num_experts?"),
        ("model.moe.predictor_weight=1", "model.moe.predictor_weight does not apply to promoe_tc"),
        ("model.moe.router=switch", "model.moe.router: it should be token_choice, expert_choice, diffmoe"),
        ("train.steps=many", "train.steps should be a valid integer, but is 'many'"),
        ("train.steps=1.5", "train.steps should be a valid integer"),
        ("train.steps=yes", "train.steps: it is not a switch"),
        ("train.steps=0", "train.steps should be greater than 0"),
        ("train.micro_batch_size=big", "should be a valid integer or 'auto'"),
        ("train.precision=fp8", "'auto', 'fp32', 'bf16' or 'fp16'"),
        ("optimizer.lr=.nan", "optimizer.lr should be a finite number"),
        ("parallel.zero_stage=4", "less than or equal to 3"),
        ("train=5", "train is a section"),
        ("model.preset=promoe_xxl", "promoe_xl or promoe_ec_l"),
        ("model.num_heads=5", "Values that work: 1, 2, 4, 8, 16, 32 or 64"),
        ("model.moe.experts_per_token=13", "at most num_experts"),
        ("model.class_dropout_prob=0", "Guidance 2.0 needs a null label"),
        ("data.kind=folder", "needs data.path"),
        ("data.path=images", "takes no data.path"),
        ("seed=${nothing}", "seed: Interpolation key 'nothing' not found"),
        ("seed=${eval:1}", "Unsupported interpolation type eval"),
        ("seed=[1", "Cannot apply the override"),
        ("seed", "Write key=value"),
    ],
)
def test_mistakes_name_the_cause(override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(override)


def test_steps_and_epochs_override_each_other(tmp_path):
    (tmp_path / "saved.yaml").write_text(dump_config(in_epochs := load("train.epochs=2")))
    assert (in_epochs.train.steps, in_epochs.train.epochs) == (None, 2)
    train = load("train.steps=3", name=tmp_path / "saved.yaml").train
    assert (train.steps, train.epochs) == (3, None)


def test_experts_on_a_dense_preset_need_a_router():
    with pytest.raises(UserError, match=r"model\.moe\.router is required"):
        load("model.preset=dit_s", "model.moe.num_experts=4")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "should hold `key: value` lines"),
        (b"- a\n", "should hold `key: value` lines"),
        (b"train:\n\tsteps: 1\n", "line 2, is not valid YAML"),
        ("# A run\noutput_dir:\xa0run\nseed: 1\n".encode(), "Line 2 has a no-break space"),
        ("seed:\xa01\n".encode(), "Line 1 has a no-break space"),
        (b"seed: 1\nseed: 2\n", "duplicate key"),
        (b"seed: !!python/object/apply:os.getpid []\n", "is not valid YAML"),
        (b"seed: 1\n# gr\xf6\xdfe\n", "line 2, is not UTF-8"),
        (DIGITS.encode() + b"train.steps: 5\n", "nest the keys"),
        (b"#" * (2**20 + 1), "larger than 1 MiB"),
    ],
    ids=[
        "empty",
        "list",
        "tab",
        "no-break",
        "all no-break",
        "twice",
        "python tag",
        "latin-1",
        "dotted",
        "huge",
    ],
)
def test_bad_files_name_the_cause(tmp_path, content, message):
    (tmp_path / "run.yaml").write_bytes(content)
    with pytest.raises(UserError, match=re.escape(message)):
        load(name=tmp_path / "run.yaml")


def test_a_missing_file_lists_the_bundled_ones():
    with pytest.raises(UserError, match=r"no file configs/digit\.yaml.*digits"):
        load(name="configs/digit.yaml")
    with pytest.raises(UserError, match="no file ~nobody-at-all/run"):
        load(name="~nobody-at-all/run.yaml")
