"""The ways to run a workload on a cluster, each with its estimates, and the best of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from moediff.config.layout import divisors, micro_batch_sizes
from moediff.engine.zero.deepspeed_file import read_deepspeed_file
from moediff.tools.plan.estimate import USABLE_SHARE, Estimate, Setup, estimate, with_gathering_settled
from moediff.tools.plan.layouts import alternatives, changed, layout_of, nearest_workable
from moediff.tools.plan.timing import Hardware, StepTime, step_time
from moediff.tools.plan.traffic import Traffic, traffic
from moediff.tools.plan.workload import Workload

NOISE = 1.05  # Estimates that differ by less than this factor count as equal.


class Option(NamedTuple):
    setup: Setup
    memory: Estimate
    sent: Traffic
    time: StepTime
    fits: bool

    def overrides(self, asked: Any) -> list[str]:
        """What turns the config `asked` into this option's."""
        config = self.setup.config
        keys = [
            f"parallel.zero_stage={config.parallel.zero_stage}",
            f"parallel.expert_parallel={config.parallel.expert_parallel}",
            f"train.micro_batch_size={self.setup.layout.micro_batch}",
            f"train.activation_checkpointing={str(config.train.activation_checkpointing).lower()}",
        ]
        if config.parallel.deepspeed_config != asked.parallel.deepspeed_config:
            keys.append("parallel.deepspeed_config=null")
        return keys


def option_for(workload: Workload, config: Any, hardware: Hardware) -> Option:
    setup = Setup(config, layout_of(workload, config, hardware.ranks), read_deepspeed_file(config))
    setup = with_gathering_settled(workload, setup, hardware.capacity)
    memory, sent = estimate(workload, setup), traffic(workload, setup)
    fits = memory.total <= USABLE_SHARE * hardware.capacity
    return Option(setup, memory, sent, step_time(workload, setup, sent, hardware), fits)


def fastest_per_layout(workload: Workload, config: Any, hardware: Hardware) -> Iterator[Option]:
    """For each ZeRO stage and EP size that can fit, the best micro-batch with or without recomputing."""
    layout = layout_of(workload, config, hardware.ranks)
    share = layout.micro_batch * layout.accumulation
    sizes = micro_batch_sizes(share, layout.data_ranks, layout.routing_group)[::-1]
    for alternative in alternatives(workload, config, hardware.ranks):
        fitting = []
        for recompute in False, True:
            configs = (
                changed(alternative, "train", micro_batch_size=size, activation_checkpointing=recompute)
                for size in sizes
            )
            options = (option_for(workload, each, hardware) for each in configs)
            fitting.append(next((option for option in options if option.fits), None))  # Larger is faster.
        if any(fitting):
            yield min(filter(None, fitting), key=lambda option: option.time.step)


def fewest_gpus(workload: Workload, config: Any, hardware: Hardware) -> tuple[int, Option] | None:
    """The smallest cluster of such GPUs on which the config's batch fits, with its best layout."""
    for ranks in divisors(config.train.global_batch_size * config.parallel.sequence_parallel):
        if ranks > hardware.gpus and ranks % hardware.gpus:
            continue
        smaller = replace(hardware, nodes=max(1, ranks // hardware.gpus), gpus=min(ranks, hardware.gpus))
        workable = nearest_workable(workload, config, smaller.nodes, smaller.gpus).config
        if workable.train.global_batch_size == config.train.global_batch_size and (
            options := list(fastest_per_layout(workload, workable, smaller))
        ):
            return ranks, min(options, key=lambda option: option.time.step)
    return None


def recommended(own: Option, others: Sequence[Option]) -> Option | None:
    """The config's `own` option unless another is faster. Among equals, the one that needs least memory."""
    fitting = [option for option in (own, *others) if option.fits]
    if not fitting:
        return None
    best = min(option.time.step for option in fitting)
    equals = [option for option in fitting if option.time.step <= NOISE * best]
    return own if equals[0] is own else min(equals, key=lambda option: option.memory.total)
