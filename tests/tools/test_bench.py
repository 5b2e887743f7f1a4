"""What the benchmarks count and write. How long anything takes is not tested."""

import json
import os

import pytest
import torch
from PIL import Image

from moediff.cli.main import main
from moediff.kernels.backend import Backend
from moediff.kernels.plan import Choice
from moediff.tools.bench import meters
from moediff.tools.bench.cases import Sweep
from tests.support.commands import BIN, run
from tests.support.kernels import CPU
from tests.support.ranks import ROOT, Ranks, free_port, run_on_ranks

SMALL = ["--width", "16", "--tokens", "512", "--rounds", "3"]


def without_interpreter(arguments):
    del os.environ["TRITON_INTERPRET"]
    return main(arguments)


def bench(tmp_path, target, *arguments, exits=0):
    with Ranks(
        1, tmp_path, without_interpreter, ["bench", target, "--out", str(tmp_path), *arguments]
    ) as ranks:
        return ranks.expect(exits)


def cases(path):
    found = json.loads(path.read_text())["cases"]
    return [case | {"rows": {row["name"]: row for row in case["rows"]}} for case in found]


def test_sweep_of_layers(tmp_path):
    output = bench(
        tmp_path, "experts", *SMALL, "--router", "promoe_tc", "diffmoe", "--experts", "4", "--skew", "0", "3"
    )

    found = cases(tmp_path / "experts.json")
    assert [(case["settings"]["router"], case["settings"]["skew"]) for case in found] == [
        (router, skew) for router in ("promoe_tc", "diffmoe") for skew in (0, 3)
    ]
    assert found[0]["imbalance"] < 1.5 < 2.5 < found[1]["imbalance"]
    assert found[2]["imbalance"] == found[3]["imbalance"] == 1
    for case in found:
        rows = case["rows"]
        assert list(rows) == ["matmul floor", "reference", "fused_cpu", "grouped_mm", "deepspeed"]
        assert set(case["left_out"]) == {"fused_cuda", "triton", "megablocks", "scattermoe", "sonicmoe"}
        assert rows["grouped_mm"]["host_reads"] == 0 < rows["deepspeed"]["host_reads"]
        assert (
            0
            < rows["fused_cpu"]["saved_bytes"]
            < rows["reference"]["saved_bytes"]
            < rows["reference"]["peak_bytes"]
        )
        for row in rows.values():
            seconds = row["milliseconds"] / 1000
            assert row["tokens_per_second"] * seconds == pytest.approx(512)
            assert row["tflops"] * 1e12 * seconds == pytest.approx(12 * 512 * 16 * 64)  # 12·T·D·I
            assert row["over_floor"] == pytest.approx(
                row["milliseconds"] / rows["matmul floor"]["milliseconds"]
            )
    assert output.count("| matmul floor |") == 4
    assert Image.open(tmp_path / "experts.png").width > 500


def test_steps_against_the_dense_twin(tmp_path):
    bench(tmp_path, "step", *SMALL, "--depth", "2", "--kernels", "fused_cpu", "--precision", "bf16")
    (case,) = cases(tmp_path / "step.json")
    _, experts, dense = case["rows"].values()
    assert experts["over_dense"] == pytest.approx(experts["milliseconds"] / dense["milliseconds"])
    assert experts["saved_bytes"] > dense["saved_bytes"]


@pytest.mark.thorough
def test_host_work_on_real_and_simulated_ranks(tmp_path):
    arguments = ["bench", "host", "--out", str(tmp_path), "--preset", "promoe_s", "--rounds", "3"]
    with Ranks(2, tmp_path, without_interpreter, [*arguments, "--simulate", "8", "64"]) as ranks:
        output = ranks.expect(0, 0, timeout=240)

    real, eight, many = found = cases(tmp_path / "host.json")
    assert [(case["ranks"], case["is_simulated"]) for case in found] == [(2, False), (8, True), (64, True)]
    for case in found:
        engine, plain = case["rows"].values()
        assert engine["milliseconds"] > 0 < plain["milliseconds"]
        assert engine["collectives"].keys() == engine["collective_bytes"].keys() > plain["collectives"].keys()
        assert f"{engine['operations']:,}" in output
    operations = [next(iter(case["rows"].values()))["operations"] for case in (real, eight, many)]
    assert operations[0] < operations[1] == pytest.approx(operations[2], rel=0.02)


@pytest.mark.thorough
def test_split_experts_under_the_launcher(tmp_path):
    launcher = [
        BIN / "deepspeed",
        "--num_gpus",
        "2",
        "--master_port",
        str(free_port()),
        ROOT / "launch" / "bench_experts.py",
    ]
    sweep = ["--expert-parallel", "1", "2", "--kernels", "grouped_mm", "deepspeed", "--out", tmp_path]
    result = run(*launcher, *SMALL, *sweep)

    assert result.returncode == 0, result.stderr
    whole, split = (case["rows"] for case in cases(tmp_path / "experts.json"))
    assert (whole["grouped_mm"]["host_reads"], split["grouped_mm"]["host_reads"]) == (0, 1)
    assert whole["grouped_mm"]["all_to_all_share"] is None
    assert split["grouped_mm"]["all_to_all_share"] > 0 < split["deepspeed"]["all_to_all_share"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["experts", "--tokens", "300"], "--tokens 300 is not a multiple of a sample's 256 tokens"),
        (["experts", "--expert-parallel", "2"], "--expert-parallel is 2, but it must divide"),
        (["step", "--width", "10"], "multiple of 4"),
        (["experts", "--tokens", str(2**40)], "--tokens"),
        (["check"], "needs a GPU"),
    ],
)
def test_mistakes(arguments, message, capsys):
    assert main(["bench", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_a_missing_contender_that_is_asked_for_is_an_error(tmp_path):
    output = bench(tmp_path, "experts", *SMALL, "--kernels", "fused_cpu", "sonicmoe", exits=2)
    assert "Cannot measure sonicmoe: the package sonicmoe is not installed" in output


def test_host_reads_sees_every_way_to_wait():
    values = torch.arange(4)
    waits = [
        lambda: values.tolist(),
        values[0].item,
        values.nonzero,
        values.bincount,
        lambda: values[values > 1],
    ]
    assert [meters.host_reads(wait, CPU) for wait in waits] == [1] * 5
    assert meters.host_reads(lambda: values[values].sort(), CPU) == 0


def peer_layer(cluster, folder):
    from moediff.tools.bench.peers import PeerLayer
    from moediff.tools.bench.workloads import LayerWorkload

    def plain_experts(x, expert, gate, weights):
        backend = Backend()
        return backend.experts(x, backend.plan(Choice(expert, gate, len(weights.up), None)), weights)

    (case,) = Sweep("experts", "promoe_s", [2048], [], [], [16], [], []).cases(1)
    workload = LayerWorkload(case, cluster, torch.float32)
    assert workload.is_null.any()
    got = PeerLayer(workload, plain_experts)(workload.tokens, workload.is_null)
    torch.testing.assert_close(got, workload.contender("reference").forward())


def test_peers_are_given_the_same_layer_to_compute(tmp_path):
    run_on_ranks(peer_layer, 1, tmp_path, timeout=120)
