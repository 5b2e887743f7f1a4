"""How long a step takes: the longest of its arithmetic, its traffic and its work on the host."""

from dataclasses import dataclass
from typing import NamedTuple

from moediff.distributed.cards import Card
from moediff.tools.plan.estimate import Setup
from moediff.tools.plan.traffic import Traffic
from moediff.tools.plan.workload import Workload, gradient_free_passes

# These two are assumptions: the share of a data sheet's figure that a step reaches.
ARITHMETIC_EFFICIENCY, LINK_EFFICIENCY = 0.5, 0.7

# These come from `moediff bench host`, as docs/3-scale/planning.md describes.
SECONDS_PER_OPERATION = 14e-6
SECONDS_PER_GATHERED_PARAMETER = 650e-6  # ZeRO-3's bookkeeping in one forward and backward pass.
RECOMPUTING_HOST_FACTOR = 1.8
FORWARD_SHARE = 0.35  # Of the host's work in a forward and backward pass.


@dataclass(frozen=True)
class Hardware:
    nodes: int
    gpus: int  # In each node.
    card_name: str
    card: Card
    network_gbits: float = 400  # Of each node.

    @property
    def ranks(self) -> int:
        return self.nodes * self.gpus

    @property
    def capacity(self) -> float:
        """One GPU's bytes."""
        return self.card.gib * 2**30


class StepTime(NamedTuple):
    """In seconds. The three overlap."""

    arithmetic: float
    traffic: float
    host: float

    @property
    def step(self) -> float:
        return max(self)

    @property
    def bound_by(self) -> str:
        return self._fields[self.index(self.step)]


def step_time(workload: Workload, setup: Setup, sent: Traffic, hardware: Hardware) -> StepTime:
    config, card = setup.config, hardware.card
    forward, flops = workload.flops(config)
    flops += forward * config.train.activation_checkpointing
    fp32_tflops = card.tf32_tflops if config.train.tf32 else card.fp32_tflops
    rate = 1e12 * ARITHMETIC_EFFICIENCY * (fp32_tflops if setup.precision == "fp32" else card.tflops)
    return StepTime(
        arithmetic=flops * setup.layout.global_batch / hardware.ranks / rate,
        traffic=_traffic_seconds(setup, sent, hardware),
        host=_host_seconds(workload, setup),
    )


def _traffic_seconds(setup: Setup, sent: Traffic, hardware: Hardware) -> float:
    gpus, split = hardware.gpus, setup.config.parallel.expert_parallel
    # A collective's ring leaves each node once, and each set of replicas has a ring of its own.
    leaving = sent.replicated + min(split, gpus) * sent.experts
    for size, exchanged in (split, sent.tokens), (setup.layout.sequence, sent.heads):
        if gpus % size:
            leaving += gpus * exchanged
    between_nodes = leaving * 8 / (1e9 * hardware.network_gbits) if hardware.nodes > 1 else 0
    return max(sum(sent) / (1e9 * hardware.card.link), between_nodes) / LINK_EFFICIENCY


def _host_seconds(workload: Workload, setup: Setup) -> float:
    config, split = setup.config, setup.config.parallel.expert_parallel
    model = SECONDS_PER_OPERATION * workload.operations(split)
    zero = (
        SECONDS_PER_GATHERED_PARAMETER
        * workload.gathered_parameters(split)
        * (config.parallel.zero_stage == 3)
    )
    trained_pass = zero + model * (RECOMPUTING_HOST_FACTOR if config.train.activation_checkpointing else 1)
    return setup.layout.accumulation * (
        trained_pass + FORWARD_SHARE * (model + zero) * gradient_free_passes(config)
    )
