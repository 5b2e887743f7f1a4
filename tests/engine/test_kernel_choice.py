"""The start-up trial that GPUs get, run on CPU ranks with backends that are wrong in their own ways."""

import json
import logging
import os
from functools import partial

import pytest
import torch

from moediff import build_model
from moediff.cli.main import main
from moediff.engine import kernel_choice
from moediff.kernels import selection, self_check
from moediff.kernels.approval import record_faults, recorded_faults
from moediff.kernels.backend import Backend
from tests.support.modern import MODERN
from tests.support.ranks import Ranks, run_on_ranks
from tests.support.runs import finish

pytestmark = pytest.mark.thorough


class WrongOnSecondRank(Backend):
    name = "wrong"

    def experts(self, x, plan, *arguments, **options):
        if os.environ["RANK"] == "1":  # The output is right, and only the router would notice.
            plan = plan._replace(gate=1.5 * plan.gate - 0.5 * plan.gate.detach())
        return super().experts(x, plan, *arguments, **options)


class Crashing(Backend):
    name = "crashing"

    def mlp(self, x, weights):
        raise RuntimeError("no kernel image is available\nand much more")


def as_on_a_gpu(names, milliseconds):
    """The trials run for real, but the clock reads `milliseconds`: one value for each rank."""
    time_interleaved, rank = kernel_choice.time_interleaved, int(os.environ["RANK"])
    selection.LOADERS.update(wrong=lambda _: WrongOnSecondRank(), crashing=lambda _: Crashing())
    kernel_choice.candidates = lambda *_: names
    kernel_choice.time_interleaved = lambda *arguments: {
        name: [milliseconds[name][rank]] for name in time_interleaved(*arguments)
    }


def test_auto_takes_the_fastest_that_is_right_on_all_ranks_and_a_resume_keeps_it(tmp_path):
    run = tmp_path / "run"
    names = ["wrong", "crashing", "fused_cuda", "reference", "grouped_mm", "fused_cpu"]
    times = {"wrong": [1, 1], "reference": [2, 9], "grouped_mm": [5, 4], "fused_cpu": [6, 6]}

    def train(steps, names, times):
        return finish(run, f"train.steps={steps}", prepare=partial(as_on_a_gpu, names, times))

    output = train(1, names, times)
    assert "backend grouped_mm" in output
    assert "  reference   9.00 ms" in (run / "train.log").read_text()
    trials = json.loads((run / "kernel.json").read_text())["trials"]
    assert {name: trial["fault"] for name, trial in trials.items() if trial["fault"]} == {
        "wrong": "the gradient of scores is off by 0.5",
        "crashing": "RuntimeError: no kernel image is available",
        "fused_cuda": "it runs on cuda, not on cpu",
    }

    times["fused_cpu"] = [1, 1]
    assert "backend grouped_mm" in train(2, names, times)
    output = train(3, ["reference", "fused_cpu"], times)
    assert "cannot keep its backend grouped_mm" in output
    assert "backend fused_cpu" in output


class Unturned(Backend):
    name = "unturned"

    def rotate(self, qkv, query_gain, key_gain, angles):
        return super().rotate(qkv, query_gain, key_gain, None)


@pytest.mark.parametrize("has_rope", [False, True])
def test_the_trial_has_the_models_own_rotation(has_rope):
    model = build_model("dit_s", depth=1, hidden_size=16, num_heads=2, **MODERN | {"rope": has_rope})
    trial = kernel_choice._trial(kernel_choice.Job(model, "auto", "fp32", 2, 4), torch.device("cpu"))
    assert "gain" in trial.inputs
    assert (trial.fault(Unturned()) is not None) == has_rope


def test_no_right_backend_is_an_error(tmp_path):
    output = finish(tmp_path / "run", prepare=partial(as_on_a_gpu, ["wrong"], {}), exits=2)
    assert "No backend gives right results" in output


def test_a_cpu_run_tries_nothing(tmp_path):
    output = finish(tmp_path / "run", "train.steps=1", ranks=1)
    assert "backend fused_cpu" in output
    assert not (tmp_path / "run" / "kernel.json").exists()


def approvals(cluster, folder):
    """Each rank has a home folder of its own. grouped_mm stands in for a GPU kernel of ours."""
    os.environ["XDG_CACHE_HOME"] = str(folder / str(cluster.rank))
    logging.basicConfig(level=logging.INFO)
    selection.LOADERS["triton"] = selection.LOADERS["grouped_mm"]
    checks = []

    def check(name, device, dtype):
        checks.append(dtype)
        return self_check.fault_in_child("grouped_mm", device, dtype)

    def is_approved(cards, dtype=torch.float32, name="triton"):
        kernel_choice.hardware_name = lambda device: cards[cluster.rank]
        return kernel_choice.is_approved_everywhere(name, cluster, dtype)

    kernel_choice.fault_in_child = check
    assert not is_approved(["H100", "H100"], name="fused_cuda")
    assert is_approved(["H100", "H100"])
    assert is_approved(["H100", "H100"])
    assert cluster.gather(len(checks)) == [1, 0]

    self_check.TIMEOUT_SECONDS = 0.05  # From here on, every check hangs.
    assert not is_approved(["H100", "A100"])
    assert not is_approved(["H100", "A100"])
    assert cluster.gather(len(checks)) == [1, 1]
    assert not is_approved(["H100", "H100"], torch.bfloat16)
    assert cluster.gather(len(checks)) == [2, 1]

    for record in record_faults("H100", torch.float16, {}).iterdir():
        record.write_text("{")
    assert recorded_faults("H100", torch.float32) == {}


def test_each_kind_of_card_checks_our_gpu_kernels_once_in_a_child_process(tmp_path):
    run_on_ranks(approvals, 2, tmp_path, timeout=120)
    log = (tmp_path / "rank-0.log").read_text()
    assert "Not trying fused_cuda: it runs on cuda, not on cpu." in log
    assert "failed its check on the A100: it was stopped after 0 s. `moediff bench check" in log


def test_the_childs_check_finds_a_wrong_result(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setattr(self_check, "load_backend", lambda *_: WrongOnSecondRank())
    with pytest.raises(SystemExit, match=r"top-2 at width 208, GELU.*the gradient of scores is off by 0.5"):
        self_check._check("wrong", torch.device("cpu"), torch.float32)


def sample_as_on_a_gpu(arguments):
    as_on_a_gpu(["crashing", "reference", "grouped_mm"], {"reference": [2], "grouped_mm": [1]})
    return main(arguments)


def test_sampling_chooses_in_the_same_way(tmp_path):
    finish(tmp_path / "run", "train.steps=1", ranks=1)
    arguments = [
        "sample",
        str(tmp_path / "run"),
        "--out",
        str(tmp_path / "out"),
        "--num",
        "2",
        "--steps",
        "2",
    ]
    with Ranks(1, tmp_path, sample_as_on_a_gpu, arguments) as ranks:
        assert "Sampling in fp32 with the backend grouped_mm" in ranks.expect(0)
    assert json.loads((tmp_path / "out/sampling-kernel.json").read_text())["backend"] == "grouped_mm"
