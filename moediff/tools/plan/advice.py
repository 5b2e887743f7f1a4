"""Using the planner when a run starts: to decide `keep_gathered=auto`, and to suggest a faster layout."""

import os
from dataclasses import replace

from moediff.distributed.cards import find_card
from moediff.distributed.cluster import Cluster
from moediff.distributed.device import free_memory, hardware_name
from moediff.engine.job import TrainingJob
from moediff.engine.plan import RunPlan
from moediff.tools.plan.estimate import Setup, with_gathering_settled
from moediff.tools.plan.layouts import changed
from moediff.tools.plan.options import fastest_per_layout, option_for, recommended
from moediff.tools.plan.timing import Hardware
from moediff.tools.plan.workload import Workload, caption_tokens

CLEARLY_FASTER = 1.2


def advised(job: TrainingJob, plan: RunPlan, cluster: Cluster) -> RunPlan:
    """`plan` with `keep_gathered=auto` settled, and with a note on any clearly faster layout.

    All ranks call this together.
    """
    if not job.network.is_built_in:  # Its cost could only be found by running it.
        return plan
    config = changed(job.config, "train", precision=plan.precision)
    is_open = config.parallel.zero_stage == 3 and config.parallel.keep_gathered == "auto"
    card = find_card(hardware_name(cluster.device)) if cluster.is_main else None
    local_ranks = min(int(os.environ["LOCAL_SIZE"]), cluster.ranks)
    capacity = min(cluster.gather(free_memory(cluster.device, local_ranks)))
    if not (is_open or card):
        return plan

    workload = workload_of(job)
    setup = with_gathering_settled(workload, Setup(config, plan.layout, plan.deepspeed_file), capacity)
    notes: tuple[str, ...] = ()
    if card and cluster.ranks % local_ranks == 0:
        hardware = Hardware(
            cluster.ranks // local_ranks, local_ranks, card.name_part, card._replace(gib=capacity / 2**30)
        )
        own = option_for(workload, config, hardware)
        best = recommended(own, list(fastest_per_layout(workload, config, hardware)))
        if best and own.time.step > CLEARLY_FASTER * best.time.step:
            notes = (
                f"`moediff plan` estimates {1000 * own.time.step:.0f} ms for a step, and "
                f"{1000 * best.time.step:.0f} ms with {' '.join(best.overrides(config))}",
            )
    return replace(plan, keeps_gathered=setup.keeps_gathered, notes=notes)


def workload_of(job: TrainingJob) -> Workload:
    companions = [source.module.requires_grad_(False) for source in job.frozen_models.values()]
    average = job.build_model() if job.calls_average else None
    tokens = caption_tokens(job.config, job.network)
    return Workload(
        job.network, job.build_model(), job.network.costs(tokens, job.kernel), companions, average
    )
