"""Which expert takes which patch, read off a model's routers through hooks.

Shapes: N samples, L noise levels, T patches a sample, E routed experts.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from moediff.console import progress_bar
from moediff.diffusion.objective import Objective
from moediff.diffusion.sampling import numbered_noises
from moediff.moe.layer import MoELayer, moe_layers
from moediff.moe.routers.routing import Routing
from moediff.recipes.denoise.recipe import HELD_OUT_LEVELS as LEVELS
from moediff.tools.report.samples import Samples

# The columns of `BlockRouting.patches` that follow the E routed experts'.
UNCONDITIONAL, NONE, SEVERAL = -3, -2, -1


@dataclass(frozen=True)
class BlockRouting:
    patches: np.ndarray  # [N, L, E + 3]: how many of a sample's patches each column stands for.
    # [shown samples, L, T, E + 1]: the gates, −∞ for a patch not taken. The unconditional expert is last.
    gates: np.ndarray


class Decision(NamedTuple):
    patches: np.ndarray  # [group, E + 3]
    gates: np.ndarray  # [group, T, E + 1]


@torch.no_grad()
def measure_routing(
    model: Any, objective: Objective, samples: Samples, tokens: int, group: int, shown: Sequence[int]
) -> dict[int, BlockRouting]:
    """The routing in each block. Every sample passes at every noise level, in whole routing groups.

    A group mixes all noise levels, as in training. With only one level in a group, a router that pools
    the group's tokens could not favour any level.
    """
    device, (count, channels, height, width) = model.device, samples.values.shape
    layers = _layers_by_block(model)
    times = torch.tensor([objective.time_at(level) for level in LEVELS], device=device)
    passes = list(product(range(count // group), range(len(LEVELS))))
    with _watching(layers, tokens) as decisions, progress_bar("routing") as bar:
        blocks = {
            block: BlockRouting(
                np.zeros((count, len(LEVELS), layer.experts.count + 3), dtype=np.int64),
                np.zeros((len(shown), len(LEVELS), tokens, layer.experts.count + 1), dtype=np.float32),
            )
            for block, layer in layers.items()
        }
        for group_number, turn in bar.track(passes, description=""):
            rows = np.arange(group) + group_number * group
            levels = (rows + turn) % len(LEVELS)
            noise = next(numbered_noises(1, rows.tolist(), (channels, height, width), device))
            x, t = objective.model_inputs(samples.values[rows].to(device), noise, times[levels])
            condition = {name: values[rows].to(device) for name, values in samples.condition.items()}
            samples.conditioning.predict(model, x, t, condition)
            for block, (patches, gates) in decisions.items():
                blocks[block].patches[rows, levels] = patches
                for place, index in enumerate(shown):
                    if index // group == group_number:
                        blocks[block].gates[place, levels[index % group]] = gates[index % group]
    return blocks


def _layers_by_block(model: Any) -> dict[int, MoELayer]:
    layers = enumerate(moe_layers(model))
    return {place if layer.block_index is None else layer.block_index: layer for place, layer in layers}


@contextmanager
def _watching(layers: Mapping[int, MoELayer], tokens: int) -> Iterator[dict[int, Decision]]:
    """Each block's decision in the latest forward pass."""
    decisions: dict[int, Decision] = {}

    def record(block: int, _router: Any, inputs: Any, routing: Routing) -> None:
        _, routed, _ = inputs
        decisions[block] = _decision(routing, routed, tokens)

    with ExitStack() as hooks:
        for block, layer in layers.items():
            hooks.enter_context(layer.router.register_forward_hook(partial(record, block)))
        yield decisions


def _decision(routing: Routing, routed: Tensor, tokens: int) -> Decision:
    """Of each sample's first `tokens`, its patches. A block may route text or padding after them."""
    choice = routing.choice
    gates = choice.gate.new_full((len(choice.gate), choice.num_experts + 1), -torch.inf)
    gates = gates.scatter_(1, choice.expert, choice.gate).unflatten(0, (len(routed), -1))[:, :tokens]
    gates[..., -1] = torch.where(routed, -torch.inf, 1.0)[:, None]  # This overwrites the empty slots.
    taken = ~gates.isneginf()
    takers = taken.sum(-1, keepdim=True)
    patches = torch.cat([taken, takers == 0, takers > 1], dim=-1).sum(1)
    return Decision(patches.cpu().numpy(), gates.cpu().numpy())
