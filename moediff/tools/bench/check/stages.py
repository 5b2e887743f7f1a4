"""The engine's updates at every ZeRO stage against those of one plain process in fp32."""

import torch
import torch.distributed as dist
from torch import Tensor

from moediff.data.stream import ExampleStream
from moediff.engine.job import TrainingJob
from moediff.kernels.selection import use_kernel
from moediff.tools.bench.check.context import Context
from moediff.tools.bench.host.thin import SAMPLES_PER_RANK, ThinRun, random_weights
from moediff.tools.bench.plain_loop import filled

STEPS = 4  # ZeRO-3 prefetches from its third step on.
EXPERTS = 12
SETTINGS = (
    *("model.depth=4", "model.hidden_size=64", "model.input_size=8"),
    f"train.routing_group_size={SAMPLES_PER_RANK}",
    *("optimizer.name=sgd", "optimizer.lr=0.5", "optimizer.max_grad_norm=0.5"),  # Adam hides wrong scales.
)
# In bf16, rounding would move tokens between experts, unless every expert takes every token.
EVERY_EXPERT = f"model.moe.experts_per_token={EXPERTS}"
# The largest error allowed in a tensor's update, relative to the size of that update.
TOLERANCES = {"fp32": 1e-4, "bf16": 8 * torch.finfo(torch.bfloat16).eps}
CASES = [
    *(("bf16", stage, False) for stage in range(4)),
    ("bf16", 3, True),
    ("fp32", 3, True),
]


def check_stages(context: Context) -> None:
    torch.backends.cudnn.allow_tf32 = False  # Otherwise the patch embedding would compute in TF32.
    split, wanted = context.expert_parallel(EXPERTS), {}
    for precision, stage, keeps_gathered in CASES:
        layout = f"parallel.zero_stage={stage}", f"parallel.expert_parallel={split}"
        overrides = *SETTINGS, *layout, f"parallel.keep_gathered={keeps_gathered}"
        routing = (EVERY_EXPERT,) if precision == "bf16" else ()
        run = ThinRun("promoe_s", "grouped_mm", precision, (*overrides, *routing))
        title = f"ZeRO-{stage}, EP {split}, {precision}{', weights kept gathered' * keeps_gathered}"
        with context.attempting(title):
            if precision not in wanted:
                wanted[precision] = _plain_updates(run.job(context.cluster.ranks), context.cluster.device)
            errors = _errors(run, context, wanted[precision])
            worst, limit = max(errors, key=errors.__getitem__), TOLERANCES[precision]
            finding = f"the worst update, of {worst}, is off by {errors[worst]:.2g} (limit {limit:.2g})"
            context.judge(title, errors[worst] <= limit, finding)


def _plain_updates(job: TrainingJob, device: torch.device) -> dict[str, Tensor]:
    """The baseline in plain PyTorch, which passes one routing group at a time."""
    config, batch = job.config, job.config.train.global_batch_size
    model = filled(job.build_model(), random_weights(job), device).train()
    use_kernel(model, "reference")
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    before = {name: weight.detach().clone() for name, weight in weights.items()}
    optimizer = torch.optim.SGD(weights.values(), config.optimizer.lr)
    stream = ExampleStream(job.examples, config.seed)
    for step in range(STEPS):
        optimizer.zero_grad()
        for first in range(step * batch, (step + 1) * batch, SAMPLES_PER_RANK):
            group = stream.batch(range(first, first + SAMPLES_PER_RANK))
            group = {key: values.to(device) for key, values in group.items()}
            losses = job.recipe.losses(model, group)
            (torch.stack(list(losses.values())).sum() * SAMPLES_PER_RANK / batch).backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), config.optimizer.max_grad_norm)
        optimizer.step()
    return {name: (weight.detach() - before[name]).flatten() for name, weight in weights.items()}


def _errors(run: ThinRun, context: Context, wanted: dict[str, Tensor]) -> dict[str, float]:
    trainer = run.trainer(context.cluster)
    shards, batches = trainer.model.stage.owned, map(trainer.on_device, trainer.batches())
    before = [shard.weights.clone() for shard in shards]
    for _ in range(STEPS):
        trainer.step(batches)
    updates = {name: torch.zeros_like(update) for name, update in wanted.items()}
    for shard, start in zip(shards, before, strict=True):
        updates[shard.name][shard.start : shard.stop] = shard.weights - start
    errors = {}
    for name, update in updates.items():
        dist.all_reduce(update)
        error = (update - wanted[name]).norm() / wanted[name].norm().clamp_min(torch.finfo().tiny)
        errors[name] = error.nan_to_num(torch.inf).item()
    return errors
