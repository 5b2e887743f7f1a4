"""A UNet as an encoder (Xiang et al.): add a little noise, and average-pool a decoder block's output."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moediff.diffusion.config import DdpmConfig, EdmConfig
from moediff.diffusion.edm import Edm
from moediff.diffusion.sampling import make_objective
from moediff.errors import UserError

EDM_LEVELS = 18  # EDM's noise levels are those of a sampling schedule with this many steps, lowest first.


class Tap(NamedTuple):
    """Where features are taken: a noise level and a decoder block, both counted from 1."""

    level: int
    block: int


# DDAE's choices for CIFAR-10.
PUBLISHED_TAP = {"ddpm": Tap(11, 6), "edm": Tap(4, 7)}
GRID_LEVELS = {"ddpm": (1, 11, 21), "edm": (3, 4, 5)}


def decoder_blocks(model: Any) -> list[tuple[nn.Module, int]]:
    """The last module of each block on the way up, and its width. Resamplers do not count."""
    return [
        (last, resnet.out_channels)
        for level in model.up_blocks
        for resnet, last in zip(level.resnets, getattr(level, "attentions", level.resnets), strict=True)
    ]


class _AllTappedError(Exception):
    """Ends a forward pass whose remaining blocks are not needed."""


class Encoder:
    def __init__(
        self, model: Any, objective: DdpmConfig | EdmConfig, levels: Sequence[int], blocks: Sequence[int]
    ) -> None:
        self.model, self.config, self.objective = model, objective, make_objective(objective)
        available = decoder_blocks(model)
        if isinstance(objective, EdmConfig):
            times = Edm(objective).sigmas(EDM_LEVELS)[-2::-1]
        else:
            times = list(map(float, range(objective.num_train_timesteps)))
        for option, chosen, count in ("level", levels, len(times)), ("block", blocks, len(available)):
            if max(chosen) > count:
                raise UserError(f"There is no {option} {max(chosen)}. Give a --{option} from 1 to {count}.")
        levels, blocks = sorted(set(levels)), sorted(set(blocks))
        self.times = [times[level - 1] for level in levels]
        self.blocks = [available[block - 1][0] for block in blocks]
        self.taps = [Tap(level, block) for level in levels for block in blocks]
        self.widths = [available[tap.block - 1][1] for tap in self.taps]

    def narrowed_to(self, tap: Tap) -> "Encoder":
        return Encoder(self.model, self.config, [tap.level], [tap.block])

    @torch.no_grad()
    def __call__(self, data: Tensor, noise: Tensor) -> list[Tensor]:
        """[B, width] for each of the `taps`, from one pass for each level."""
        features = []

        def tap(block: nn.Module, _: Any, output: Tensor) -> None:
            features.append(output.mean((2, 3)))
            if block is self.blocks[-1]:
                raise _AllTappedError

        with ExitStack() as stack:
            for block in self.blocks:
                stack.enter_context(block.register_forward_hook(tap))
            for time in self.times:
                with suppress(_AllTappedError):
                    self.model(*self.objective.model_inputs(data, noise, data.new_full((len(data),), time)))
        return features
