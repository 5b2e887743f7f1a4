import os
import signal
import subprocess
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.support.commands import BIN, run, succeed
from tests.support.hosts import ADDRESSES, two_hosts
from tests.support.ranks import ROOT, free_port, wait_for
from tests.support.runs import TINY, finish, logged_metrics, saved_steps, status, stored_tensors

pytestmark = pytest.mark.thorough


@contextmanager
def in_background(command, **options):
    with subprocess.Popen(list(map(str, command)), start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def loader_workers():
    """The data loader's worker processes, which start with the first step."""
    return {
        process.pid for process in psutil.process_iter(["name"]) if process.info["name"] == "pt_data_worker"
    }


@pytest.mark.alone
def test_promoe_xl_trains_on_two_hosts_is_stopped_and_resumes_on_one(tmp_path):
    run = tmp_path / "run"
    (tmp_path / ".deepspeed_env").write_text(
        "GLOO_SOCKET_IFNAME=cable\nDS_ACCELERATOR=cpu\nOMP_NUM_THREADS=1\n"
    )
    (tmp_path / "hosts").write_text("".join(f"{address} slots=2\n" for address in ADDRESSES))
    (tmp_path / "host").write_text(f"{ADDRESSES[0]} slots=4\n")
    job = [ROOT / "launch/train.py", "--config", ROOT / "configs/promoe_xl.yaml", f"output_dir={run}"]
    job += ["model.depth=2", "train.global_batch_size=4", "train.routing_group_size=4"]
    job += ["data.kind=synthetic", "data.workers=1"]

    with two_hosts(tmp_path) as hosts:
        command = hosts.on_first(BIN / "deepspeed", "--hostfile", "hosts", *job)
        with in_background(command, cwd=tmp_path) as launcher:
            wait_for(lambda: status(run) == "running" or launcher.poll() is not None, timeout=300)
            wait_for(lambda: set(hosts.processes()) & loader_workers())
            launcher.terminate()
            wait_for(lambda: status(run) == "interrupted" and len(hosts.processes()) == 2, timeout=300)
        (stopped_at,) = saved_steps(run)

        rest = f"train.steps={stopped_at + 1}"
        command = hosts.on_first(
            "GLOO_SOCKET_IFNAME=cable", BIN / "deepspeed", "--hostfile", "host", *job, rest
        )
        succeed(*command, cwd=tmp_path)

    log = (run / "train.log").read_text()
    assert log.count("4 × CPU, ZeRO-3, EP 4") == 2
    assert f"Stopping at step {stopped_at} for SIGTERM" in log
    assert (saved_steps(run), status(run)) == ([stopped_at, stopped_at + 1], "finished")
    assert logged_metrics(run)[-1]["step"] == stopped_at + 1


def test_the_previous_checkpoint_survives_the_launchers_kill_during_a_slow_save(tmp_path):
    run = tmp_path / "run"
    finish(run, "train.steps=2")
    before = stored_tensors(run)
    command = [
        BIN / "deepspeed",
        "--master_port",
        free_port(),
        "--num_gpus",
        2,
        "--module",
        "tests.support.faults",
    ]

    with in_background([*command, "--config", run / "config.yaml", "train.steps=100000"], cwd=ROOT) as runner:
        wait_for(lambda: (run / "metrics.jsonl").read_text().count("\n") >= 3)
        (launcher,) = psutil.Process(runner.pid).children()
        first = min(launcher.children(), key=lambda rank: rank.environ()["RANK"])
        launcher.terminate()
        wait_for(lambda: not first.is_running() or first.status() == psutil.STATUS_ZOMBIE, timeout=60)

    assert "for SIGTERM" in (run / "train.log").read_text()
    assert list(run.glob("checkpoints/*.partial"))
    assert saved_steps(run) == [2]
    assert all(tensor.equal(before[key]) for key, tensor in stored_tensors(run).items())
    assert "Resuming from" in finish(run, "train.steps=3")


def test_torchrun(tmp_path):
    launcher = (
        BIN / "torchrun",
        "--nproc-per-node",
        2,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        free_port(),
    )
    output = succeed(*launcher, "launch/train.py", "--config", TINY, f"output_dir={tmp_path}")
    assert "Ranks: 2 × CPU" in output
    assert saved_steps(tmp_path) == [3]


@pytest.mark.parametrize(
    ("override", "exit_status", "requeued"),
    [("train.time_limit_minutes=1e-6", 0, True), ("train.steps=1", 0, False), ("train.stpes=1", 2, False)],
)
def test_the_slurm_script_requeues_only_an_unfinished_run(tmp_path, override, exit_status, requeued):
    """Slurm's two commands are stand-ins here; the script and the rank are real."""
    stand_ins = {
        "srun": "[ $2 = --cpus-per-task=6 ] || exit 9; shift 2; "
        'SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=1 exec "$@"',
        "scontrol": f'[ $1 = show ] && printf "127.0.0.1\\nother\\n" || echo "$@" > {tmp_path}/asked',
    }
    for name, script in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": 7, "SLURM_JOB_NODELIST": "nodes", "MASTER_PORT": free_port()}
    slurm["SLURM_CPUS_PER_TASK"] = 6

    arguments = TINY, tmp_path / "my run", override
    result = run(
        "bash", "launch/train.sbatch", *arguments, PATH=f"{tmp_path}:{BIN}:{os.environ['PATH']}", **slurm
    )

    assert result.returncode == exit_status, result.stderr
    assert [path.read_text() for path in tmp_path.glob("asked")] == ["requeue 7\n"] * requeued
