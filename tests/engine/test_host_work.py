"""What a step asks of the host, as rank 0 of a large job. These counts are the same on every machine."""

import json
from functools import partial

import pytest

from moediff.engine.simulation import simulated_cluster
from moediff.engine.zero.deepspeed_file import read_deepspeed_file
from moediff.tools.bench.host.counts import DEEPSPEED, count_step
from moediff.tools.bench.host.thin import ThinRun, engine_step, first_batches
from moediff.tools.plan.advice import workload_of
from moediff.tools.plan.estimate import Setup
from moediff.tools.plan.traffic import traffic
from tests.support.ranks import Ranks

KEPT = "parallel.keep_gathered=true"
MOE_LAYERS = 14


def count(folder, preset, ranks, overrides):
    with simulated_cluster(ranks) as cluster:
        trainer = ThinRun(preset, "grouped_mm", "bf16", overrides).trainer(cluster)
        step = engine_step(trainer, first_batches(trainer))
        for _ in range(3):  # ZeRO-3 prefetches from its third step on.
            step()
        counts = vars(count_step(step))
    config, workload = trainer.config, workload_of(trainer.job)
    setup = Setup(config, trainer.layout, read_deepspeed_file(config), trainer.model.keeps_gathered)
    counts["planned operations"] = workload.operations(config.parallel.expert_parallel)
    counts["planned bytes"] = traffic(workload, setup).zero
    (folder / "counts.json").write_text(json.dumps(counts))


def counted(factory, preset, ranks, *overrides):
    folder = factory.mktemp("host")
    with Ranks(1, folder, count, folder, preset, ranks, overrides) as process:
        process.expect(0)
    return json.loads((folder / "counts.json").read_text())


@pytest.fixture(scope="module")
def counts_of(tmp_path_factory):
    return partial(counted, tmp_path_factory)


@pytest.fixture(scope="module")
def eight(counts_of):
    """ProMoE-XL as it is shipped: ZeRO-3 and EP 4."""
    return counts_of("promoe_xl", 8, KEPT)


def test_operations_and_collectives_stay_within_their_budgets(eight):
    assert eight["operations"] <= 14_000
    assert sum(eight["collectives"].values()) <= 185
    assert eight["collectives"]["all-to-all"] == 5 * MOE_LAYERS  # The counts, and two trips in each pass.


def test_our_only_wait_is_for_the_sizes_of_each_all_to_all(eight):
    assert eight["waits"] == {"moe/dispatch.py": MOE_LAYERS, DEEPSPEED: 3}


def test_64_ranks_cost_the_host_what_8_do(eight, counts_of):
    many = counts_of("promoe_xl", 64, KEPT)
    assert many["operations"] <= 1.05 * eight["operations"]
    assert many["collectives"] == eight["collectives"]


def test_the_plan_knows_the_operations(eight):
    assert eight["planned operations"] == pytest.approx(eight["operations"], rel=0.1)


@pytest.mark.thorough
def test_with_whole_experts_nothing_of_ours_waits(counts_of):
    assert set(counts_of("promoe_s", 8, KEPT, "parallel.expert_parallel=1")["waits"]) == {DEEPSPEED}


@pytest.mark.thorough
@pytest.mark.parametrize(
    "overrides",
    [
        ["parallel.zero_stage=0"],
        ["parallel.zero_stage=1", "train.micro_batch_size=2"],
        ["parallel.zero_stage=2", "train.micro_batch_size=2"],
        ["parallel.zero_stage=3", "train.micro_batch_size=2"],
        ["parallel.zero_stage=3", KEPT],
    ],
    ids=" ".join,
)
def test_the_plan_knows_zeros_traffic(counts_of, overrides):
    counts = counts_of("dit_s", 8, *overrides)
    sent = sum(size * (2 if kind == "all-reduce" else 1) for kind, size in counts["collective_bytes"].items())
    assert counts["planned bytes"] == pytest.approx(sent * 7 / 8, rel=0.05)
