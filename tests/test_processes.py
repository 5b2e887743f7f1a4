import sys

import psutil
import pytest

from moediff.processes import run_isolated
from tests.support.ranks import wait_for


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        ("print('fine')", None),
        ("raise ValueError('No such card.')", "ValueError: No such card"),
        ("import os; os.kill(os.getpid(), 9)", "it was ended by SIGKILL"),
        ("raise SystemExit(3)", "it exited with status 3"),
    ],
)
def test_each_way_to_end_is_named(tmp_path, code, fault):
    assert run_isolated([sys.executable, "-c", code], tmp_path / "log", 60) == fault


def test_a_time_out_also_ends_children_in_other_sessions(tmp_path):
    command = ["sh", "-c", "setsid sleep 600 & echo $!; wait"]
    assert run_isolated(command, tmp_path / "log", 1) == "it was stopped after 1 s"
    pid = int((tmp_path / "log").read_text().split()[0])
    wait_for(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE, 10)
