"""What `model.kernel=auto` means for a run: the fastest back end that is right on every rank."""

import json
import logging
import statistics
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from moediff.distributed.cluster import Cluster
from moediff.distributed.device import hardware_name
from moediff.engine.plan import DTYPES, RunPlan
from moediff.engine.recipe import Recipe
from moediff.errors import UserError
from moediff.files import write_json
from moediff.kernels.approval import NEED_APPROVAL, approved
from moediff.kernels.extension import UnavailableError
from moediff.kernels.selection import KernelModule, load_backend, select_backend
from moediff.kernels.timing import time_interleaved
from moediff.kernels.trial import Routed, Trial, random_experts
from moediff.moe.experts import FeedForward
from moediff.moe.layer import moe_layers

logger = logging.getLogger(__name__)

RECORD_FILE = "kernel.json"
ROUNDS = 5


class Verdict(NamedTuple):
    milliseconds: float | None  # On the slowest rank.
    fault: str | None


def choose_kernel(recipe: Recipe, plan: RunPlan, cluster: Cluster, run: Path) -> str:
    """All ranks call this together."""
    if not any(isinstance(module, KernelModule) for module in recipe.build_model().modules()):
        return "reference"  # A model of plain torch layers.
    names = candidates(cluster) if recipe.kernel == "auto" else []
    if not names:
        with cluster.together():
            return select_backend(recipe.kernel, cluster.device, DTYPES[plan.precision]).name

    name = _weigh_up(names, _trial(recipe, plan, cluster.device), plan, cluster, run)
    if (
        cluster.device.type == "cuda"
    ):  # NCCL cannot use what torch keeps cached, and the peak is the run's to report.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return name


def _weigh_up(names: list[str], trial: Trial, plan: RunPlan, cluster: Cluster, run: Path) -> str:
    setting: dict[str, object] = {
        "hardware": sorted(set(cluster.gather(hardware_name(cluster.device)))),
        "precision": plan.precision,
    }
    (recorded,) = cluster.gather([_recorded_backend(run, setting)] if cluster.is_main else None)[0]
    if recorded is not None:
        fault = _fault(recorded, trial, cluster) if recorded in names else "it is no candidate here"
        if fault is None:
            logger.info(
                "Keeping the back end that this run chose before. To choose anew, delete %s.",
                run / RECORD_FILE,
            )
            return recorded
        logger.warning("This run cannot keep its back end %s: %s.", recorded, fault)

    verdicts = _compare(names, trial, cluster)
    times = {
        name: verdict.milliseconds for name, verdict in verdicts.items() if verdict.milliseconds is not None
    }
    logger.info("Back ends on this run's shapes:")
    for name, (milliseconds, fault) in verdicts.items():
        logger.info("  %-10s  %s", name, fault or f"{milliseconds:.2f} ms")
    if not times:
        raise UserError("No back end gives right results on this hardware; the log has each one's fault.")
    fastest = min(times, key=times.__getitem__)
    with cluster.together():
        if cluster.is_main:
            table = {name: verdict._asdict() for name, verdict in verdicts.items()}
            record = {"format_version": 1, **setting, "backend": fastest, "trials": table}
            write_json(run / RECORD_FILE, record)
    return fastest


def candidates(cluster: Cluster) -> list[str]:
    """None on a CPU, where there is nothing to weigh up."""
    if cluster.device.type == "cpu":
        return []
    return ["reference", "grouped_mm", "megablocks", *approved_everywhere(cluster)]


def approved_everywhere(cluster: Cluster) -> list[str]:
    """Hosts need not share a home folder: one host's record speaks for all cards of its kind."""
    card = hardware_name(cluster.device)
    passed: dict[str, set[str]] = {}
    for other_card, names in cluster.gather([card, approved(card)]):
        passed.setdefault(other_card, set()).update(names)
    names = [name for name in NEED_APPROVAL if all(name in own for own in passed.values())]
    if unchecked := [name for name in NEED_APPROVAL if name not in names]:
        logger.info(
            "Not trying %s until `moediff bench check` passes on this kind of card.", " or ".join(unchecked)
        )
    return names


def _trial(recipe: Recipe, plan: RunPlan, device: torch.device) -> Trial:
    model, samples = recipe.build_model(), plan.layout.micro_batch
    length = recipe.tokens_per_sample // plan.layout.sequence
    mlps = list(dict.fromkeys(module.shape for module in model.modules() if isinstance(module, FeedForward)))
    routed = None
    if layers := moe_layers(model):
        config, ranks = layers[0].config, recipe.config.parallel.expert_parallel
        count, tokens = config.num_experts // ranks, samples * length
        expert = random_experts(tokens, count, config.experts_per_token, config.experts_choose)
        routed = Routed(
            layers[0].experts.shape, count, expert, layers[0].unconditional is not None, exchanges=ranks > 1
        )
    size = (routed.shape if routed else mlps[0]).hidden_size
    return Trial((samples, length, size), mlps, routed, device, DTYPES[plan.precision])


def _fault(name: str, trial: Trial, cluster: Cluster) -> str | None:
    """The first fault that any rank finds."""
    try:
        fault = trial.fault(load_backend(name, cluster.device))
    except UnavailableError as error:
        fault = str(error)
    return next(iter(cluster.gather(fault)), None)


def _compare(names: list[str], trial: Trial, cluster: Cluster) -> dict[str, Verdict]:
    faults = {name: _fault(name, trial, cluster) for name in names}
    runs = {
        name: partial(trial.run, load_backend(name, cluster.device)) for name in names if not faults[name]
    }
    times = time_interleaved(runs, ROUNDS, cluster.device)
    ranks = cluster.gather({name: statistics.median(values) for name, values in times.items()})
    return {
        name: Verdict(None if fault else max(rank[name] for rank in ranks), fault)
        for name, fault in faults.items()
    }


def _recorded_backend(run: Path, setting: dict[str, object]) -> str | None:
    path = run / RECORD_FILE
    try:
        record = json.loads(path.read_bytes())
        if all(record[key] == value for key, value in setting.items()):
            return str(record["backend"])
        logger.info("The hardware or the precision has changed, so the back end is chosen anew.")
    except FileNotFoundError:
        pass
    except (OSError, ValueError, KeyError, TypeError):
        logger.warning("%s cannot be read, so the back end is chosen anew.", path)
    return None
