"""The lines with which a run's log begins and ends."""

import logging

from torch import Tensor

from moediff.distributed.cluster import Cluster
from moediff.distributed.device import hardware_name, peak_memory
from moediff.engine.job import TrainingJob
from moediff.engine.optim.muon import Muon
from moediff.engine.plan import RunPlan
from moediff.engine.trainer import Trainer
from moediff.engine.zero import internals

logger = logging.getLogger(__name__)


def report_setup(job: TrainingJob, plan: RunPlan, cluster: Cluster, kernel: str) -> None:
    layout, parallel, hardware = plan.layout, job.config.parallel, hardware_name(cluster.device)
    compiled = ", compiled" if job.config.train.compile else ""
    keeps_gathered = plan.keeps_gathered and parallel.zero_stage == 3
    lines = [
        *job.describe(),
        f"Ranks: {cluster.ranks} × {hardware}, ZeRO-{parallel.zero_stage}, EP {parallel.expert_parallel}, "
        f"{plan.precision}, backend {kernel}{compiled}",
        f"Batch: {layout.describe()}",
        *(["Gathered weights are kept from forward to backward."] if keeps_gathered else []),
        *plan.notes,
    ]
    for line in lines:
        logger.info(line)


def state_bytes(trainer: Trainer) -> int:
    """The storage behind this rank's weights, fp32 masters, optimizer state and EMA."""
    model = trainer.model
    tensors = [
        *map(internals.local_weights, model.module.parameters()),
        *(shard.master for shard in model.stage.held),
        *(values for state in model.optimizer.state.values() for values in state.values()),
        *(model.optimizer.updates.values() if isinstance(model.optimizer, Muon) else ()),
        *trainer.ema.values,
        *(
            internals.local_weights(each.parameter)
            for other in trainer.companions
            for each in other.placements
        ),
    ]
    storages = (tensor.untyped_storage() for tensor in tensors if isinstance(tensor, Tensor))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def report_memory(trainer: Trainer) -> None:
    """All ranks call this together."""
    peaks = {f"{place} peak": size for place, size in peak_memory(trainer.cluster.device).items()}
    sizes = {"weights, optimizer and EMA": state_bytes(trainer), **peaks}
    ranks = trainer.cluster.gather(sizes)
    largest = (f"{name} {max(rank[name] for rank in ranks) / 2**20:,.0f} MiB" for name in sizes)
    logger.info("Memory on the fullest rank: %s", "; ".join(largest))
