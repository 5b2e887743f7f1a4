"""A plan in words and tables."""

from collections.abc import Iterator, Sequence
from typing import Any

from moediff.config.timetable import Timetable
from moediff.console import markdown_table
from moediff.errors import UserError
from moediff.tools.plan.estimate import USABLE_SHARE, checkpoint_bytes
from moediff.tools.plan.from_config import read_config, workload_from_config
from moediff.tools.plan.layouts import alternatives, changed, nearest_workable
from moediff.tools.plan.options import Option, fastest_per_layout, fewest_gpus, option_for, recommended
from moediff.tools.plan.timing import Hardware
from moediff.tools.plan.workload import Workload

GIB = 2**30
MAX_RANKS = 2**20
KNOWN_SIZES = {"cifar10": 50_000, "cifar100": 50_000, "tiny_imagenet": 100_000, "digits": 1797}
MEMORY_COLUMNS = (
    "ZeRO",
    "EP",
    "State",
    "Gradients",
    "Activations",
    "Total",
    "Recomputing",
    "All-to-all",
    "Fits",
)
TIME_COLUMNS = (
    "",
    "Micro-batch",
    "Recomputes",
    "GiB",
    "ZeRO GiB sent",
    "Arithmetic",
    "Traffic",
    "Host",
    "Step",
)


def plan_report(
    name: str,
    overrides: Sequence[str],
    hardware: Hardware,
    samples: int | None = None,
    trust_code: bool = False,
) -> list[str]:
    """`samples` is the size of the data. A layout that training would refuse is reported, not raised."""
    if hardware.ranks > MAX_RANKS:
        raise UserError(
            f"--nodes × --gpus is {hardware.ranks:,}, and a plan takes at most {MAX_RANKS:,} GPUs."
        )
    asked = read_config(name, overrides, trust_code)
    workload = workload_from_config(asked, trust_code)
    config, problems, changes = nearest_workable(workload, asked, hardware.nodes, hardware.gpus)
    own = option_for(workload, config, hardware)
    others = list(fastest_per_layout(workload, config, hardware))
    samples = samples or KNOWN_SIZES.get(getattr(asked.data, "kind", "").removeprefix("captioned_"))
    steps = Timetable(config, samples or 0).steps or None

    network = f", {hardware.network_gbits:g} Gbit/s from each node" if hardware.nodes > 1 else ""
    gpus = f"{hardware.gpus} {hardware.card_name} of {hardware.card.gib:g} GiB"
    lines = [
        f"Model: {workload.network.describe()}",
        _parameters(workload),
        f"Cluster: {hardware.nodes} node(s) × {gpus}, {own.setup.precision}{network}",
        "",
    ]
    if problems:
        lines += ["This config is not a valid layout for this cluster.", *problems]
        lines += [f"The rest of this plan is for {' '.join(changes)}", ""]
    flops, layout = workload.flops(config)[1], own.setup.layout
    lines += [
        f"Batch: {layout.describe()}",
        f"FLOPs, forward and backward, without recomputing: {flops:.3g} a sample, "
        f"{flops * layout.global_batch:.3g} a step",
        _disk(workload, config, steps),
        *_left_out(config),
        "",
        "Estimates in GiB for one GPU, for every valid ZeRO stage and EP size (* is the config's):",
        *_memory_table(workload, config, hardware),
        "",
        "Estimates in ms for a step, for the config and at the best micro-batch of each layout that fits:",
        *_time_table(own, others, steps),
        "",
    ]
    if fewest := fewest_gpus(workload, config, hardware):
        count, option = fewest
        size = f"{option.memory.total / GIB:,.1f} GiB"
        lines += [f"Fewest GPUs: {count:,}, at {size} each, with {' '.join(option.overrides(asked))}", ""]
    if (best := recommended(own, others)) is None:
        return [
            *lines,
            "None fits. Use more GPUs, a smaller train.routing_group_size for smaller micro-batches,",
            "or at ZeRO-3 parallel.deepspeed_config=zero3_offload.",
        ]
    keys = dict(override.split("=") for override in (*changes, *best.overrides(asked)))
    return [
        *lines,
        f"Recommended, at about {1000 * best.time.step:,.0f} ms a step, bound by the {best.time.bound_by}:",
        " ".join(map("=".join, keys.items())),
    ]


def _left_out(config: Any) -> list[str]:
    effects = {
        "repa": "repa, whose teacher and projector add memory and time",
        "tread": "tread, which saves memory and time until its stop_step",
        "extra_losses": "extra_losses",
    }
    unplanned = [effect for key, effect in effects.items() if getattr(config, key, None)]
    if config.optimizer.name == "muon":
        unplanned.append("the time and the traffic of muon's matrices")
    return [f"This plan leaves out {'; and '.join(unplanned)}."] if unplanned else []


def _parameters(workload: Workload) -> str:
    line = f"Parameters: {sum(each.numel() for each in workload.model.parameters()):,} in all"
    if workload.has_adapters:
        return f"{line}, {workload.trained(1).whole:,} trained"
    if active := workload.costs.active_parameters():
        line += f", {active:,} active for a token"
    return line + (", and as many in the teacher and in the target" if workload.companions else "")


def _disk(workload: Workload, config: Any, steps: int | None) -> str:
    """One more checkpoint than `keep` is counted, since the oldest is deleted after a new one is complete."""
    size, saves = checkpoint_bytes(workload, config) / GIB, config.checkpoint
    count = saves.keep + 1 + (steps // saves.keep_every if steps and saves.keep_every else 0)
    line = f"Disk: {size:,.2f} GiB for a checkpoint, and {count * size:,.2f} GiB for {count:,} at once"
    return line + (", without those of checkpoint.keep_every" if saves.keep_every and not steps else "")


def _memory_table(workload: Workload, config: Any, hardware: Hardware) -> Iterator[str]:
    rows: list[tuple[str, ...]] = [("", *MEMORY_COLUMNS)]
    for other in alternatives(workload, config, hardware.ranks):
        plain, recomputing = (
            option_for(workload, changed(other, "train", activation_checkpointing=recompute), hardware)
            for recompute in (False, True)
        )
        memory, sent = plain.memory, (recomputing if config.train.activation_checkpointing else plain).sent
        sizes = memory.state, memory.gradients, memory.activations, memory.total, recomputing.memory.total
        verdict = "yes" if plain.fits else "if recomputing" if recomputing.fits else "no"
        if hardware.gpus % other.parallel.expert_parallel or hardware.gpus % plain.setup.layout.sequence:
            verdict += "; all-to-all crosses nodes"
        if memory.offloaded:
            verdict += f"; {memory.offloaded / GIB:,.2f} more on the host"
        rows.append(
            (
                "*" if other.parallel == config.parallel else "",
                str(other.parallel.zero_stage),
                str(other.parallel.expert_parallel),
                *(f"{size / GIB:,.2f}" for size in (*sizes, sent.all_to_all)),
                verdict,
            )
        )

    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for *cells, verdict in rows:
        yield "  ".join([*map(str.rjust, cells, widths), verdict])
    usable = USABLE_SHARE * hardware.card.gib
    yield ""
    yield "State is weights, optimizer and EMA. Gradients include ZeRO's buckets and gathered weights."
    yield "Recomputing is the total with train.activation_checkpointing=true. All-to-all is sent in a step."
    yield f"A layout fits if it needs at most {USABLE_SHARE:.0%} of the GPU: {usable:,.1f} GiB."


def _time_table(own: Option, others: Sequence[Option], steps: int | None) -> Iterator[str]:
    rows = [[*TIME_COLUMNS, "Hours" if steps else "Hours per million samples"]]
    for option in own, *others:
        config, layout, time = option.setup.config, option.setup.layout, option.time
        name = f"ZeRO-{config.parallel.zero_stage}, EP {config.parallel.expert_parallel}"
        hours = time.step / 3600 * (steps or 1e6 / layout.global_batch)
        rows.append(
            [
                f"The config: {name}{'' if own.fits else ', too large'}" if option is own else name,
                str(layout.micro_batch),
                "yes" if config.train.activation_checkpointing else "no",
                *(f"{size / GIB:,.2f}" for size in (option.memory.total, option.sent.zero)),
                *(f"{1000 * seconds:,.0f}" for seconds in (*time, time.step)),
                f"{hours:,.2f}" if hours < 1 else f"{hours:,.1f}",
            ]
        )
    yield from markdown_table(rows)
    yield ""
    yield "A step takes the longest of arithmetic, traffic and host time. Loading data is not counted."
    yield (
        f"Hours are for {steps:,} steps." if steps else "The run is in epochs. For its hours, give --samples."
    )
