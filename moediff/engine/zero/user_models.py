"""What ZeRO cannot follow in a user's model, and would train wrongly or crash on."""

import zlib
from dataclasses import fields, is_dataclass
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moediff.distributed.cluster import Cluster
from moediff.engine.zero.internals import gradient_order
from moediff.errors import UserError


class RankAgreement:
    """Checks, before each backward pass, that a user's code has done the same on all ranks."""

    def __init__(self, cluster: Cluster, zero_stage: int) -> None:
        self.cluster, self.pairs_gradients = cluster, zero_stage > 0 and cluster.ranks > 1
        self.names: list[str] | None = None

    def require(self, names: list[str], loss: Tensor, model: nn.Module) -> None:
        """`names` are those of the losses and metrics, which a single collective averages."""
        others = self.cluster.gather(names) if self.names is None else [self.names]
        self.names = names
        if different := [other for other in others if other != names]:
            raise UserError(
                f"losses() returned {names} for one batch, and {different[0]} for another. "
                "It must always return the same names."
            )
        if self.pairs_gradients:
            require_same_layers(loss, model, self.cluster)


def require_same_layers(loss: Tensor, model: nn.Module, cluster: Cluster) -> None:
    """From stage 1 up, DeepSpeed pairs the ranks' gradients by their order, whichever weights they are of.

    All ranks call this before the backward pass, in which gradients of unequal sizes could hang them.
    """
    order = gradient_order(loss, model)
    digest = zlib.crc32("\n".join(order).encode())
    extremes = torch.tensor([digest, -digest], device=cluster.device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    if extremes.sum() == 0:
        return
    first, *others = orders = cluster.gather(order)
    rank = orders.index(next(other for other in others if other != first))
    ours, theirs = next(
        pair for pair in zip_longest(first, orders[rank], fillvalue="no more") if pair[0] != pair[1]
    )
    raise UserError(
        f"The ranks ran different layers: where the backward pass reaches {ours} on rank 0, it reaches "
        f"{theirs} on rank {rank}. From ZeRO stage 1 up, their gradients would be mixed up.\n"
        "Set parallel.zero_stage=0, or run the same layers in the same order on all ranks."
    )


def watch_outputs(model: nn.Module) -> None:
    """Stage 3 gathers a module's weights for the backward pass through hooks on the tensors it returns."""
    for module in model.modules():
        has_weights = any(True for _ in module.parameters(recurse=False))
        if module is model or (has_weights and not type(module).__module__.startswith("torch.")):
            module.register_forward_hook(_refuse_hidden_tensors)


def _refuse_hidden_tensors(module: nn.Module, _inputs: Any, output: Any) -> None:
    if isinstance(output, Tensor | dict | list | tuple):
        return
    names = (
        [each.name for each in fields(output)] if is_dataclass(output) else getattr(output, "__dict__", ())
    )
    if any(getattr(getattr(output, name), "requires_grad", False) for name in names):
        raise UserError(
            f"{type(module).__name__} returns an object of the class {type(output).__name__}, "
            "in which ZeRO-3 cannot find the tensors.\n"
            "Return a tensor, a dict, a tuple or a NamedTuple, or set parallel.zero_stage=2."
        )
