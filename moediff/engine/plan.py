"""Everything about a run that can be decided, or refused, before the ranks connect."""

from dataclasses import dataclass

import torch

from moediff.config.layout import Layout, plan_layout
from moediff.config.schema import RunConfig
from moediff.distributed.device import uses_gpu
from moediff.engine.dashboards import check_installed
from moediff.engine.optim.optimizer_trial import check_optimizer
from moediff.engine.zero.deepspeed_file import DeepSpeedFile, read_deepspeed_file
from moediff.errors import UserError
from moediff.kernels.extension import cpu_compiler
from moediff.moe.config import BaseMoEConfig

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class RunPlan:
    layout: Layout
    deepspeed_file: DeepSpeedFile
    precision: str  # A key of DTYPES.
    keeps_gathered: bool  # `auto` counts as false until a memory estimate has found room.
    notes: tuple[str, ...] = ()  # For the log.


def plan_run(config: RunConfig, moe: BaseMoEConfig | None, ranks: int) -> RunPlan:
    layout = plan_layout(
        config,
        ranks,
        routed_experts=moe.num_experts if moe else 0,
        uses_routing_groups=moe is not None and moe.uses_routing_groups,
    )
    check_installed(config.log)
    check_optimizer(config)
    file = read_deepspeed_file(config)
    if config.train.compile and not uses_gpu() and not (compiler := cpu_compiler()).is_installed:
        raise UserError(f"train.compile needs a compiler, but {compiler.if_missing}.")
    precision = config.train.precision
    if precision == "auto":
        precision = "bf16" if uses_gpu() or file.bf16_weights or config.has_bf16_base else "fp32"
    return RunPlan(layout, file, precision, keeps_gathered=config.parallel.keep_gathered is True)
