"""Finding the first NaN or infinity in a step."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from moediff.data.stream import Batch
from moediff.engine.trainer import StepResult, Trainer


def diagnose_step(trainer: Trainer, batches: list[Batch]) -> tuple[StepResult, str]:
    """Take a step while watching every module, which is slow. Also say where it first went wrong."""
    clock, findings = count(), []

    def check(place: str, values: Any) -> None:
        # All ranks run the same modules, so the clock orders findings across ranks too.
        moment = next(clock)
        if not all(tensor.isfinite().all() for tensor in _float_tensors(values)):
            findings.append((moment, f"{place} on rank {trainer.cluster.rank}"))

    def watch(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        check(f"the output of {name}", output)
        for tensor in _float_tensors(output):
            if tensor.requires_grad:
                tensor.register_hook(partial(check, f"the gradient that reaches {name}"))

    check("the batch", batches)
    with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):  # Compiled blocks skip new hooks.
        for name, module in trainer.model.module.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(watch, name or "the model")))
        result = trainer.step(iter(batches))
    firsts = trainer.cluster.gather(findings[0] if findings else None)
    return result, min(firsts)[1] if firsts else "a weight's gradient"


def _float_tensors(values: Any) -> Iterator[Tensor]:
    if isinstance(values, Tensor) and values.is_floating_point():
        yield values
    elif isinstance(values, dict | list | tuple):
        for value in values.values() if isinstance(values, dict) else values:
            yield from _float_tensors(value)
