"""examples/own_router through the commands, as a user runs it."""

import sys

import pytest
import torch

from moediff import load_model
from moediff.cli.main import main
from moediff.errors import UserError
from tests.support.lcm import TINY_LCM
from tests.support.lora import TINY_LORA
from tests.support.ranks import ROOT, Ranks, start_training
from tests.support.runs import logged_metrics, stored_tensors

CONFIG = ROOT / "examples/own_router/router.yaml"
SMALL = [
    *("model.hidden_size=16", "model.depth=2", "model.moe.expert_width=16", "model.moe.shared_width=16"),
    *("train.global_batch_size=16", "train.routing_group_size=4", "log.every=1", "log.preview_every=0"),
    *("optimizer.name=sgd", "optimizer.lr=0.3", "optimizer.max_grad_norm=1", "sample.steps=2"),
]
BIAS = "weights/blocks.1.mlp.router.bias"


def train(run, ranks, stage, steps):
    layout = f"parallel.zero_stage={stage}", f"parallel.expert_parallel={ranks}"
    arguments = ["--config", str(CONFIG), f"output_dir={run}", f"train.steps={steps}", *SMALL, *layout]
    with start_training(ranks, run.parent, arguments) as started:
        return started.expect(*[0] * ranks)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """Six steps in one process, without ZeRO."""
    run = tmp_path_factory.mktemp("example") / "alone"
    train(run, ranks=1, stage=0, steps=6)
    return run


def test_zero_3_with_split_experts_gives_one_processs_result_and_resumes_on_another_layout(alone, tmp_path):
    run = tmp_path / "run"
    train(run, ranks=2, stage=3, steps=4)
    assert "Resuming from" in train(run, ranks=1, stage=2, steps=6)

    wanted = stored_tensors(alone)
    assert 0.002 <= wanted[BIAS].abs().max() < 0.0061
    torch.testing.assert_close(stored_tensors(run), wanted, rtol=1e-4, atol=1e-6)
    for line, other in zip(logged_metrics(run), logged_metrics(alone), strict=True):
        assert line == pytest.approx(other, rel=1e-4)


def moediff(folder, *arguments):
    """The command in a fresh process, which reports whether the example's module was imported."""
    with Ranks(1, folder, _run_command, list(map(str, arguments))) as started:
        return started.expect(0)


def _run_command(arguments):
    print(f"status {main(arguments) or 0}, imported: {'router' in sys.modules}", flush=True)


@pytest.mark.parametrize(
    ("arguments", "result"),
    [
        ("sample {run} --out {out} --num 2", "samples.npz"),
        ("export {run} --out {out}", "model_index.json"),
        ("report {run} --out {out}/report.html --samples 4", "report.html"),
        ("plan --config {run}/config.yaml", ""),
    ],
    ids=lambda value: value.partition(" ")[0],
)
def test_commands_import_the_router_only_if_it_is_trusted(alone, tmp_path, arguments, result):
    arguments = arguments.format(run=alone, out=tmp_path / "out").split()
    if arguments[0] == "report":
        (tmp_path / "out").mkdir()
    output = moediff(tmp_path, *arguments)
    assert "router.SigmoidRouter" in output
    assert "--trust-code" in output
    assert "status 2, imported: False" in output

    assert "status 0, imported: True" in moediff(tmp_path, *arguments, "--trust-code")
    assert not result or (tmp_path / "out" / result).exists()


def _load(run, export):
    assert not main(["export", str(run), "--out", str(export), "--trust-code"])
    del sys.modules["router"]
    for path in run, export:
        with pytest.raises(UserError, match=r"router\.SigmoidRouter"):
            load_model(path)
    assert "router" not in sys.modules
    states = [load_model(path, trust_code=True).state_dict() for path in (run, export)]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert torch.equal(states[1][BIAS.removeprefix("weights/")], stored_tensors(run)[BIAS])


def test_load_model_opens_the_run_and_its_export_only_if_they_are_trusted(alone, tmp_path):
    with Ranks(1, tmp_path, _load, alone, tmp_path / "export") as started:
        started.expect(0)


@pytest.mark.thorough
@pytest.mark.parametrize("config", [TINY_LORA, TINY_LCM], ids=["lora", "lcm"])
def test_the_run_can_be_the_base_of_another(alone, tmp_path, config):
    run = tmp_path / "run"
    arguments = ["--config", str(config), f"output_dir={run}", f"base.path={alone}", "data.kind=digits"]
    arguments += ["train.steps=2", "parallel.expert_parallel=2"]
    with start_training(2, tmp_path, arguments) as started:
        assert "router.SigmoidRouter" in started.expect(2, 2)
    with start_training(2, tmp_path, [*arguments, "--trust-code"]) as started:
        started.expect(0, 0)
    output = moediff(tmp_path, "sample", run, "--out", tmp_path / "out", "--num", 2, "--trust-code")
    assert "status 0" in output
