"""ProMoE-XL steps through the engine and through the plain loop, beside what `moediff plan` estimates."""

import gc
import time
import zlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from moediff.console import markdown_table
from moediff.data.stream import ExampleStream
from moediff.distributed.cards import CARDS, find_card
from moediff.distributed.device import free_memory, hardware_name, peak_memory
from moediff.engine.job import TrainingJob, job_of
from moediff.engine.kernel_choice import choose_kernel, training_job
from moediff.engine.plan import plan_run
from moediff.errors import is_out_of_memory
from moediff.recipes.registry import load_recipe_config
from moediff.recipes.setting_up import make_recipe
from moediff.tools.bench.check.context import Context
from moediff.tools.bench.host.thin import SYNTHETIC, THIN_MODEL, ready_trainer
from moediff.tools.bench.plain_loop import PlainLoop
from moediff.tools.plan.advice import advised, workload_of
from moediff.tools.plan.options import Option, option_for
from moediff.tools.plan.timing import Hardware

BATCHES = 64, 32, 16, 8  # Samples per GPU. The check takes the largest that `moediff plan` says fits.
WARMUP_STEPS, STEPS = 4, 10
LOSS_TOLERANCE = 0.01  # Between the first losses of two backends, in bf16.
GIB = 2**30


class Speed(NamedTuple):
    first_loss: float
    seconds: float  # Per step.
    peak_bytes: int


def time_step(context: Context) -> None:
    cluster, hardware = context.cluster, _hardware(context)
    for size in BATCHES if context.on_gpu else [4]:
        job = _job(context, size)
        if (planned := option_for(workload_of(job), job.config, hardware)).fits:
            break
    else:
        context.say(f"Not run: ProMoE-XL does not fit in {hardware.card.gib:.0f} GiB on these GPUs.")
        return
    plan = advised(job, plan_run(job.config, job.network.moe, cluster.ranks), cluster)
    kernel = choose_kernel(training_job(job, plan), cluster, context.scratch / "kernel.json")
    examples = range(cluster.rank * size, (cluster.rank + 1) * size)
    batch = ExampleStream(job.examples, 0).batch(examples)
    batch = {key: values.to(cluster.device) for key, values in batch.items()}
    read = partial(_random_weights, _sizes(job), cluster.device)

    def engine_step() -> Callable[[], Tensor]:
        trainer = ready_trainer(job, plan, cluster, kernel, read)
        return lambda: trainer.step(iter([batch])).scalars()["loss"]

    # The plain loop goes first, because DeepSpeed never gives all its memory back.
    speeds = {}
    try:
        speeds["plain DDP loop"] = _speed(partial(PlainLoop(job, read, cluster, "bf16").step, batch), context)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        context.say(f"The plain loop runs out of memory with {size} samples on each GPU.\n")
    split = job.config.parallel.expert_parallel
    speeds[f"moediff: ZeRO-3, EP {split}, {kernel}"] = ours = _speed(engine_step(), context)

    model = "ProMoE-XL" if context.on_gpu else "ProMoE-XL at width 16"
    context.say(
        f"{model}, bf16, {size} samples on each rank, {STEPS} steps after {WARMUP_STEPS} to warm up.\n"
    )
    context.say("\n".join([*_table(speeds, planned, job, context), ""]))
    if plain := speeds.get("plain DDP loop"):
        finding = f"{ours.first_loss:.4f}, and {plain.first_loss:.4f} in the plain loop"
        context.judge(
            "The first loss", abs(ours.first_loss / plain.first_loss - 1) <= LOSS_TOLERANCE, finding
        )


def _hardware(context: Context) -> Hardware:
    """A card that `plan` does not know counts as an H100 with its own memory."""
    cluster, name = context.cluster, hardware_name(context.cluster.device)
    capacity = min(cluster.gather(free_memory(cluster.device, cluster.ranks)))
    return Hardware(1, cluster.ranks, name, (find_card(name) or CARDS["h100"])._replace(gib=capacity / GIB))


def _job(context: Context, size: int) -> TrainingJob:
    overrides = [
        *(SYNTHETIC if context.on_gpu else (*SYNTHETIC, *THIN_MODEL)),
        *(f"train.global_batch_size={size * context.cluster.ranks}", f"train.routing_group_size={size}"),
        *("train.precision=bf16", f"parallel.expert_parallel={context.expert_parallel(4)}"),
    ]
    return job_of(make_recipe(load_recipe_config("promoe_xl", overrides, lambda note: None)))


def _sizes(job: TrainingJob) -> dict[str, int]:
    return {name: tensor.numel() for name, tensor in job.build_model().state_dict().items()}


def _random_weights(sizes: dict[str, int], device: torch.device, name: str, start: int, stop: int) -> Tensor:
    """Random weights. They are drawn on the device, as the host would take half a minute."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    return 0.02 * torch.randn(sizes[name], generator=generator, device=device)[start:stop]


def _speed(step: Callable[[], Tensor], context: Context) -> Speed:
    cluster = context.cluster
    gc.collect()
    if context.on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    first_loss = step() / cluster.ranks
    dist.all_reduce(first_loss)
    for steps in WARMUP_STEPS - 1, STEPS:
        start = time.perf_counter()
        [step() for _ in range(steps)][-1].item()
        if context.on_gpu:
            torch.cuda.synchronize()
    seconds = (time.perf_counter() - start) / STEPS
    peak = peak_memory(cluster.device).get("gpu", 0)
    return Speed(first_loss.item(), max(cluster.gather(seconds)), max(cluster.gather(peak)))


def _table(speeds: dict[str, Speed], planned: Option, job: TrainingJob, context: Context) -> list[str]:
    card, batch = find_card(hardware_name(context.cluster.device)), job.config.train.global_batch_size
    estimate = f"`plan`'s estimate{'' if card else ' for an H100'}, bound by the {planned.time.bound_by}"
    rows = [["", "ms a step", "images/s", "MFU", "Peak GiB"]]
    for name, (_, seconds, peak) in (
        speeds | {estimate: Speed(0, planned.time.step, planned.memory.total)}
    ).items():
        tflops = job.flops_per_sample * batch / context.cluster.ranks / seconds / 1e12
        mfu = f"{tflops / card.tflops:.1%}" if card else ""
        rows.append(
            [name, f"{1000 * seconds:.0f}", f"{batch / seconds:.1f}", mfu, f"{peak / GIB:.1f}" * bool(peak)]
        )
    return markdown_table(rows)
