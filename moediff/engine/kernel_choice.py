"""What `model.kernel=auto` means in training and sampling: the fastest backend that gives correct results."""

import json
import logging
import statistics
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from moediff.distributed.cluster import Cluster
from moediff.distributed.device import hardware_name
from moediff.engine.job import TrainingJob
from moediff.engine.plan import DTYPES, RunPlan
from moediff.errors import UserError, explain_os_errors
from moediff.files import write_json
from moediff.kernels.approval import NEED_APPROVAL, record_faults, recorded_faults
from moediff.kernels.extension import UnavailableError
from moediff.kernels.selection import KernelModule, load_backend, select_backend
from moediff.kernels.self_check import fault_in_child
from moediff.kernels.timing import time_interleaved
from moediff.kernels.trial import Rotation, Routed, Trial, random_experts
from moediff.models.dit import DiT
from moediff.moe.experts import FeedForward
from moediff.moe.layer import moe_layers

logger = logging.getLogger(__name__)

RECORD_FILE = "kernel.json"
ROUNDS = 5
USUAL_TOKENS = 256  # The trials' tokens per sample for a user's model, whose inputs are not known yet.


class Verdict(NamedTuple):
    milliseconds: float | None  # On the slowest rank.
    fault: str | None


class Job(NamedTuple):
    """The model and the batch for which a backend is chosen."""

    model: nn.Module
    kernel: str  # As the user gave it.
    precision: str  # A key of DTYPES.
    samples: int  # In one pass on one rank.
    tokens: int  # The tokens of each sample that one rank holds.
    expert_parallel: int = 1
    has_backward: bool = True


def training_job(job: TrainingJob, plan: RunPlan) -> Job:
    samples = plan.layout.micro_batch
    tokens = (job.network.tokens_per_sample or USUAL_TOKENS) // plan.layout.sequence
    expert_parallel = job.config.parallel.expert_parallel
    return Job(job.build_model(), job.kernel, plan.precision, samples, tokens, expert_parallel)


def choose_kernel(job: Job, cluster: Cluster, record: Path) -> str:
    """All ranks call this together. The choice is kept in the file `record`, for a resume."""
    if not any(isinstance(module, KernelModule) for module in job.model.modules()):
        return "reference"  # A model of plain torch layers.
    dtype = DTYPES[job.precision]
    names = candidates(cluster, dtype) if job.kernel == "auto" else []
    if not names:
        with cluster.together():
            return select_backend(job.kernel, cluster.device, dtype).name

    name = _choose_among(names, job, cluster, record)
    if cluster.device.type == "cuda":
        # NCCL cannot use what torch keeps cached, and the run's peak memory must leave out the trials.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return name


def _choose_among(names: list[str], job: Job, cluster: Cluster, record: Path) -> str:
    trial = _trial(job, cluster.device)
    setting: dict[str, object] = {
        "hardware": sorted(set(cluster.gather(hardware_name(cluster.device)))),
        "precision": job.precision,
    }
    (recorded,) = cluster.gather([_recorded_backend(record, setting)] if cluster.is_main else None)[0]
    if recorded is not None:
        fault = _fault(recorded, trial, cluster) if recorded in names else "it is not a candidate here"
        if fault is None:
            logger.info("Keeping the backend that was chosen before. To choose again, delete %s.", record)
            return recorded
        logger.warning("This run cannot keep its backend %s: %s.", recorded, fault)

    verdicts = _compare(names, trial, cluster, job.has_backward)
    times = {
        name: verdict.milliseconds for name, verdict in verdicts.items() if verdict.milliseconds is not None
    }
    logger.info("Backends on this run's shapes:")
    for name, (milliseconds, fault) in verdicts.items():
        logger.info("  %-10s  %s", name, fault or f"{milliseconds:.2f} ms")
    if not times:
        raise UserError("No backend gives right results on this hardware; the log has each one's fault.")
    fastest = min(times, key=times.__getitem__)
    with cluster.together():
        if cluster.is_main:
            table = {name: verdict._asdict() for name, verdict in verdicts.items()}
            with explain_os_errors(f"create {record.parent}"):
                record.parent.mkdir(parents=True, exist_ok=True)
            write_json(record, {"format_version": 1, **setting, "backend": fastest, "trials": table})
    return fastest


def candidates(cluster: Cluster, dtype: torch.dtype) -> list[str]:
    """The backends to compare. On a CPU there are none, as its default is always used."""
    if cluster.device.type == "cpu":
        return []
    approved = [name for name in NEED_APPROVAL if is_approved_everywhere(name, cluster, dtype)]
    return ["reference", "grouped_mm", "megablocks", *approved]


def is_approved_everywhere(name: str, cluster: Cluster, dtype: torch.dtype) -> bool:
    """Hosts need not share a home folder, so one rank's record counts for all GPUs of the same model."""
    if absent := cluster.gather(_why_unavailable(name, cluster.device)):
        logger.info("Not trying %s: %s.", name, absent[0])
        return False
    card = hardware_name(cluster.device)
    cards, own = cluster.gather(card), recorded_faults(card, dtype)
    faults = dict(cluster.gather([card, own[name]] if name in own else None))
    if unchecked := sorted(set(cards) - faults.keys()):
        logger.info("Checking %s on the %s. This is done once, and can take minutes.", name, unchecked[0])
        is_checker = card in unchecked and cards.index(card) == cluster.rank
        faults |= cluster.gather([card, _check(name, card, cluster.device, dtype)] if is_checker else None)
    for failed_card in filter(faults.get, faults):
        logger.warning(
            "Not trying %s, which failed its check on the %s: %s. "
            "`moediff bench check --parts kernels` checks it again.",
            *(name, failed_card, faults[failed_card]),
        )
    return not any(faults.values())


def _why_unavailable(name: str, device: torch.device) -> str | None:
    try:
        load_backend(name, device)  # Loading runs no kernel.
    except UnavailableError as error:
        return str(error)
    return None


def _check(name: str, card: str, device: torch.device, dtype: torch.dtype) -> str | None:
    fault = fault_in_child(name, device, dtype)
    try:
        record_faults(card, dtype, recorded_faults(card, dtype) | {name: fault})
    except UserError as error:
        logger.warning("%s The next start will check %s again.", error, name)
    return fault


def _trial(job: Job, device: torch.device) -> Trial:
    model, samples, length = job.model, job.samples, job.tokens
    mlps = list(dict.fromkeys(module.shape for module in model.modules() if isinstance(module, FeedForward)))
    routed = None
    if layers := moe_layers(model):
        config, ranks = layers[0].config, job.expert_parallel
        count, tokens = config.num_experts // ranks, samples * length
        expert = random_experts(tokens, count, config.experts_per_token, layers[0].router.experts_choose)
        routed = Routed(
            layers[0].experts.shape, count, expert, layers[0].unconditional is not None, exchanges=ranks > 1
        )
    size = (routed.shape if routed else mlps[0]).hidden_size
    has_rms_norm, rotations = False, []
    if dit := next((module.settings for module in model.modules() if isinstance(module, DiT)), None):
        has_rms_norm, has_gains = dit.norm == "rms_norm", dit.qk_norm == "rms"
        if has_gains or dit.rope:
            rotations = [Rotation(dit.num_heads, dit.head_width, has_gains, dit.rope)]
    shape, dtype = (samples, length, size), DTYPES[job.precision]
    return Trial(shape, mlps, routed, device, dtype, has_rms_norm, rotations)


def _fault(name: str, trial: Trial, cluster: Cluster) -> str | None:
    """The first fault that any rank finds."""
    fault = _why_unavailable(name, cluster.device) or trial.fault(load_backend(name, cluster.device))
    return next(iter(cluster.gather(fault)), None)


def _compare(names: list[str], trial: Trial, cluster: Cluster, has_backward: bool) -> dict[str, Verdict]:
    faults = {name: _fault(name, trial, cluster) for name in names}
    timed = trial.run if has_backward else torch.no_grad()(trial.forward)
    runs = {name: partial(timed, load_backend(name, cluster.device)) for name in names if not faults[name]}
    times = time_interleaved(runs, ROUNDS, cluster.device)
    ranks = cluster.gather({name: statistics.median(values) for name, values in times.items()})
    return {
        name: Verdict(None if fault else max(rank[name] for rank in ranks), fault)
        for name, fault in faults.items()
    }


def _recorded_backend(path: Path, setting: dict[str, object]) -> str | None:
    try:
        record = json.loads(path.read_bytes())
        if all(record[key] == value for key, value in setting.items()):
            return str(record["backend"])
        logger.info("The hardware or the precision has changed, so the backend is chosen again.")
    except FileNotFoundError:
        pass
    except (OSError, ValueError, KeyError, TypeError):
        logger.warning("%s cannot be read, so the backend is chosen again.", path)
    return None
