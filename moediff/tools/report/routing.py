"""Which expert takes which patch, read off a model's routers through hooks.

Shapes: N samples, L noise levels, T patches a sample, E routed experts.
"""

from collections.abc import Iterator, Sequence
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
from moediff.moe.layer import MoELayer
from moediff.moe.routers.routing import Routing
from moediff.recipes.denoise.recipe import HELD_OUT_LEVELS as LEVELS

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
    model: Any, objective: Objective, samples: Tensor, labels: Tensor, group: int, shown: Sequence[int]
) -> dict[int, BlockRouting]:
    """The routing in each block. Every sample passes at every noise level, in whole routing groups.

    A group mixes all noise levels, as in training. With only one level in a group, a router that pools
    the group's tokens could not favour any level.
    """
    device, count, config = model.device, len(samples), model.settings
    times = torch.tensor([objective.time_at(level) for level in LEVELS], device=device)
    experts, passes = config.moe.num_experts, list(product(range(count // group), range(len(LEVELS))))
    with _watching(model) as decisions, progress_bar("routing") as bar:
        blocks = {
            block: BlockRouting(
                np.zeros((count, len(LEVELS), experts + 3), dtype=np.int64),
                np.zeros((len(shown), len(LEVELS), config.tokens_per_sample, experts + 1), dtype=np.float32),
            )
            for block in _layers_by_block(model)
        }
        for group_number, turn in bar.track(passes, description=""):
            rows = np.arange(group) + group_number * group
            levels = (rows + turn) % len(LEVELS)
            noise = next(numbered_noises(1, rows.tolist(), config.sample_shape, device))
            x, t = objective.model_inputs(samples[rows].to(device), noise, times[levels])
            model(x, t, labels[rows].to(device))
            for block, (patches, gates) in decisions.items():
                blocks[block].patches[rows, levels] = patches
                for place, index in enumerate(shown):
                    if index // group == group_number:
                        blocks[block].gates[place, levels[index % group]] = gates[index % group]
    return blocks


def _layers_by_block(model: Any) -> dict[int, MoELayer]:
    return {index: block.mlp for index, block in enumerate(model.blocks) if isinstance(block.mlp, MoELayer)}


@contextmanager
def _watching(model: Any) -> Iterator[dict[int, Decision]]:
    """Each block's decision in the latest forward pass."""
    decisions: dict[int, Decision] = {}

    def record(block: int, _router: Any, inputs: Any, routing: Routing) -> None:
        _, routed, _ = inputs
        decisions[block] = _decision(routing, routed)

    with ExitStack() as hooks:
        for block, layer in _layers_by_block(model).items():
            hooks.enter_context(layer.router.register_forward_hook(partial(record, block)))
        yield decisions


def _decision(routing: Routing, routed: Tensor) -> Decision:
    choice = routing.choice
    gates = choice.gate.new_full((len(choice.gate), choice.num_experts + 1), -torch.inf)
    gates = gates.scatter_(1, choice.expert, choice.gate).unflatten(0, (len(routed), -1))
    gates[..., -1] = torch.where(routed, -torch.inf, 1.0)[:, None]  # This overwrites the empty slots.
    taken = ~gates.isneginf()
    takers = taken.sum(-1, keepdim=True)
    patches = torch.cat([taken, takers == 0, takers > 1], dim=-1).sum(1)
    return Decision(patches.cpu().numpy(), gates.cpu().numpy())
