"""`moediff bench check`, rehearsed on CPU ranks. Each part must pass on a sound build and fail on a fault."""

import os
from unittest.mock import patch

import pytest
import torch

from moediff.cli.main import main
from moediff.kernels import selection
from moediff.kernels.approval import recorded_faults
from moediff.kernels.backend import Backend
from moediff.tools.bench.check import kernels, runner
from moediff.tools.bench.check.context import run_part
from moediff.tools.bench.check.parts import PARTS
from tests.support.kernels import CPU, backend
from tests.support.ranks import Ranks

# In place of the real parts: one crashes, one hangs, and one passes.
UNRULY_PARTS = """
import os, signal, sys, time
from pathlib import Path

name, out = sys.argv[1], Path(sys.argv[2])
(out / f"{name}.md").write_text(f"- What {name} found first.\\n")
if name == "kernels":
    os.kill(os.getpid(), signal.SIGSEGV)
if name == "stages":
    time.sleep(600)
if name == "layers":
    (out / "report-so-far.md").write_text((out / "report.md").read_text())
"""


def test_a_part_that_crashes_or_hangs_hides_no_other(tmp_path, monkeypatch, capsys):
    (tmp_path / "unruly_parts.py").write_text(UNRULY_PARTS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(runner, "PART_MODULE", "unruly_parts")
    monkeypatch.setattr(runner, "REHEARSAL_RANKS", 1)
    parts = ["--parts", "layers", "stages", "kernels"]

    assert main(["bench", "check", "--rehearse", "--timeout", "3", "--out", str(tmp_path), *parts]) == 1

    assert "These parts fail: kernels, stages." in capsys.readouterr().err
    report = (tmp_path / "report.md").read_text()
    assert "- What kernels found first.\n\nThis part FAILS: it was ended by SIGSEGV." in report
    assert "- What stages found first.\n\nThis part FAILS: it was stopped after 3 s." in report
    assert "| layers | passes |" in " ".join(report.split())
    earlier = " ".join((tmp_path / "report-so-far.md").read_text().split())
    assert "| kernels | FAILS |" in earlier
    assert "| layers | not finished |" in earlier


def test_the_time_outs_on_one_card_add_up_to_eight_minutes():
    side_by_side = max(part.seconds for part in PARTS.values() if not part.is_timed)
    assert side_by_side + sum(part.seconds for part in PARTS.values() if part.is_timed) <= 8 * 60


def findings(name, ranks, folder, function=None, exits=0):
    (folder / f"{name}.md").touch()
    with Ranks(ranks, folder, function or take_part, name, folder) as started:
        started.expect(*[exits] * ranks, timeout=300)
    return (folder / f"{name}.md").read_text()


def take_part(name, folder):
    del os.environ["TRITON_INTERPRET"]
    os.environ["HF_HUB_OFFLINE"] = "1"
    return int(bool(run_part(name, folder, main)))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "verdicts"), [("stages", 6), ("resume", 2), ("recipes", 7), ("workflow", 3), ("step", 1)]
)
def test_the_parts_pass_on_two_ranks(tmp_path, name, verdicts):
    assert findings(name, 2, tmp_path).count(" passes: ") == verdicts


def with_scaled_updates(name, folder):
    from moediff.engine.trainer import Trainer

    def step(trainer, batches, real=Trainer.step):
        before = [shard.weights.clone() for shard in trainer.model.stage.owned]
        result = real(trainer, batches)
        for shard, start in zip(trainer.model.stage.owned, before, strict=True):
            if ".experts." in shard.name:
                shard.weights.lerp_(start, 0.5)
        return result

    with patch.object(Trainer, "step", step):
        return take_part(name, folder)


@pytest.mark.thorough
def test_experts_that_learn_at_half_the_rate_fail_every_stage(tmp_path):
    assert findings("stages", 1, tmp_path, with_scaled_updates, exits=1).count(" FAILS: the worst") == 6


class Racy(Backend):
    name = "triton"

    def add_gated(self, stream, gate, branch):
        return super().add_gated(stream, gate, branch) + 1e-5 * torch.rand(())


def with_a_racy_kernel(name, folder):
    selection.LOADERS.update(triton=lambda _: Racy(), fused_cuda=lambda _: backend("fused_cuda"))
    selection.load_backend("fused_cpu", CPU)  # Built in the usual cache.
    os.environ["XDG_CACHE_HOME"] = str(folder)
    kernels.DTYPES, kernels.ROUTERS = [torch.bfloat16], ["promoe_tc"]
    status = take_part(name, folder)
    faults = recorded_faults("CPU", torch.bfloat16)
    assert faults["fused_cuda"] is None
    assert "the output changes from run to run" in faults["triton"]
    return status


@pytest.mark.thorough
def test_a_faulty_kernel_is_reported_recorded_and_not_timed(tmp_path):
    checked = findings("kernels", 1, tmp_path, with_a_racy_kernel, exits=1)
    assert "Traceback" not in (tmp_path / "rank-0.log").read_text()
    assert "- triton FAILS: top-2 at width 208, GELU, torch.bfloat16: the output changes from" in checked
    assert "- grouped_mm passes: 23 trials" in checked
    assert "- megablocks is not available" in checked

    timed = findings("layers", 1, tmp_path, with_a_racy_kernel)
    assert "- triton is left out: it failed the check." in timed
    assert "| fused_cuda " in timed
    assert (tmp_path / "experts.png").exists()
