"""The loss of the EMA weights on held-out samples, with the same noise every time."""

import torch
import torch.distributed as dist

from moediff.data.stream import collate
from moediff.engine.shared_errors import failing_together
from moediff.engine.trainer import Trainer


def validate(trainer: Trainer) -> dict[str, float]:
    """All ranks call this together. Routing groups are the same as in training, on any layout."""
    cluster, layout, job = trainer.cluster, trainer.layout, trainer.job
    count = trainer.config.validation.samples
    padded = -(-count // layout.global_batch) * layout.global_batch
    totals: dict[str, torch.Tensor] = {}
    with trainer.evaluating():
        for start in range(
            layout.first_example(cluster.rank), padded, layout.data_ranks * layout.micro_batch
        ):
            numbers = range(start, start + layout.micro_batch)
            with failing_together(cluster):  # The last batch is padded with samples that are not counted.
                batch = collate([job.held_out_example(number % count) for number in numbers])
            trainer.seed_globals(0, "held out pass", start)
            with failing_together(cluster):
                losses = job.held_out_losses(trainer.models, trainer.on_device(batch), trainer.routing())
                for name, values in losses.items():
                    totals[name] = totals.get(name, 0) + values[: max(count - start, 0)].sum()
    sums = torch.stack(list(totals.values())) / layout.sequence
    dist.all_reduce(sums)
    return {f"held_out/{name}": total / count for name, total in zip(totals, sums.tolist(), strict=True)}
