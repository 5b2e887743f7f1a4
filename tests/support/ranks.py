"""Real ranks for tests. They are forked from a server that has done the slow imports once."""

import gc
import multiprocessing
import os
import socket
import sys
import time
from functools import cache
from multiprocessing import forkserver
from pathlib import Path

import pytest

from moediff.cli.main import main

ROOT = Path(__file__).parents[2]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.002)


@cache
def _server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            "pytest",
            "sklearn.datasets",
            "deepspeed.runtime.zero.muon.muon_optimizer",
            "diffusers.models.autoencoders.autoencoder_kl",
            "diffusers.models.transformers.pixart_transformer_2d",
            "diffusers.models.unets.unet_2d_condition",
            "transformers.models.clip.modeling_clip",
            "transformers.models.t5.modeling_t5",
            "moediff.engine.loop",
            "moediff.inference.pipeline",
            "moediff.recipes.conditional_lora.recipe",
            "moediff.recipes.lcm_lora.recipe",
            "moediff.recipes.denoise.pixel",
            "moediff.recipes.setting_up",
            "moediff.recipes.training_data.data",
            "moediff.tools.probe.command",
        ]
    )
    forkserver.ensure_running()
    return context


def _as_rank(environment, log, function, arguments):
    gc.freeze()  # A collection would copy every page of the server.
    os.environ.update(environment)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(function(*arguments))


class Ranks:
    """`function(*arguments)` in `count` processes, whose output goes to `folder`. Leaving kills them."""

    def __init__(self, count, folder, function, *arguments):
        shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        self.logs = [folder / f"rank-{rank}.log" for rank in range(count)]
        self.processes = []
        for rank, log in enumerate(self.logs):
            # Each is the first on a host of its own, and so reports its errors at once.
            environment = shared | {"RANK": str(rank), "LOCAL_RANK": "0"}
            self.processes.append(
                _server().Process(target=_as_rank, args=(environment, log, function, arguments))
            )
            self.processes[-1].start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()

    def expect(self, *statuses, timeout=120):
        """Wait for these exit statuses, `None` for a rank that still runs. Returns all the output."""
        deadline = time.monotonic() + timeout
        while (found := tuple(process.exitcode for process in self.processes)) != statuses:
            is_wrong = any(got not in (None, want) for got, want in zip(found, statuses, strict=True))
            if is_wrong or time.monotonic() > deadline:
                tails = "\n".join(f"--- {log.name}\n{log.read_text()[-3000:]}" for log in self.logs)
                pytest.fail(f"Exit statuses {found}, not {statuses}.\n{tails}", pytrace=False)
            time.sleep(0.05)
        return "".join(log.read_text() for log in self.logs)


def _in_cluster(function, folder):
    from moediff.engine.cluster import join_cluster

    with join_cluster() as cluster:
        function(cluster, folder)


def run_on_ranks(function, ranks, folder, timeout):
    """Call `function(cluster, folder)` in `ranks` processes. A hang or an error on any of them fails."""
    with Ranks(ranks, folder, _in_cluster, function, folder) as started:
        started.expect(*[0] * ranks, timeout=timeout)


def _train_command(arguments, prepare):
    if prepare:
        prepare()
    return main(["train", *arguments])


def start_training(ranks, folder, arguments, prepare=None):
    """`moediff train` on each rank. `prepare` runs there first, to set up a fault."""
    return Ranks(ranks, folder, _train_command, arguments, prepare)
