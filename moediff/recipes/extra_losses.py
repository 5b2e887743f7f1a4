"""From a config's `extra_losses` to modules on the model."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from torch import Tensor, nn

from moediff.checkpoint.reader import RangeReader
from moediff.config.dotted import import_class, instantiate
from moediff.config.own_settings import checked_settings
from moediff.distributed.randomness import seeded_globals
from moediff.engine.recipe_outputs import TAKEN_NAMES
from moediff.errors import UserError
from moediff.families.base.family import Family
from moediff.models.extra_losses import PREFIX, Attachment, ExtraLoss, ExtraLosses
from moediff.models.modules import take_weights
from moediff.recipes.config import ExtraLossConfig
from moediff.seeding import random_stream


class ConfiguredLosses:
    """Builds each extra loss once, under a seed that depends on the run's seed and on the loss's name."""

    def __init__(self, sections: Mapping[str, ExtraLossConfig], network: Family, seed: int) -> None:
        self.network, self.sections = network, dict(sections)  # The sections get their defaults written out.
        self.seed = seed
        self._attachments: dict[str, Attachment] = {}
        self._weights: dict[str, Tensor] = {}
        for name, section in sections.items():
            if name in ("loss", *TAKEN_NAMES) or hasattr(ExtraLosses, name):
                raise UserError(f"extra_losses.{name} has a name that is taken. Rename it.")
            found = import_class(f"extra_losses.{name}.name", section.name, ExtraLoss)
            settings = checked_settings(f"extra_losses.{name}.settings", found, section.settings)
            _check_blocks(name, section, network)
            size = network.hidden_size
            build = partial(instantiate, f"the hidden_size {size}", found, {}, size, settings)
            self.add(name, build, section.blocks, section.weight)
            self.sections[name] = section.model_copy(update={"settings": settings.model_dump(mode="json")})

    def __bool__(self) -> bool:
        return bool(self._attachments)

    def add(self, name: str, build: Callable[[], ExtraLoss], blocks: Sequence[int], weight: float) -> None:
        if name in self._attachments:
            raise UserError(f"extra_losses.{name} has a name that is taken. Rename it.")
        with seeded_globals(random_stream(self.seed, "extra loss", name)):
            loss = build()
        self._weights |= {f"{PREFIX}{name}.{key}": values for key, values in take_weights(loss).items()}
        self._attachments[name] = Attachment(loss, blocks, weight)

    def attached_to(self, model: nn.Module, denoiser: nn.Module) -> nn.Module:
        """`denoiser` is the family's model: `model` itself, or the base inside its adapters."""
        if self._attachments:
            read = partial(self.network.hidden_state, denoiser)
            ExtraLosses(copy.deepcopy(self._attachments)).attach(model, self.network.blocks(denoiser), read)
        return model

    def with_weights(self, read: RangeReader) -> RangeReader:
        def read_any(name: str, start: int, stop: int) -> Tensor:
            return (
                self._weights[name].flatten()[start:stop]
                if name in self._weights
                else read(name, start, stop)
            )

        return read_any


def _check_blocks(name: str, section: ExtraLossConfig, network: Family) -> None:
    count = len(network.blocks(network.build()))
    if strays := [index for index in section.blocks if index >= count]:
        raise UserError(
            f"extra_losses.{name}.blocks has {strays[0]}, but the model has {count} block(s), counted from 0."
            + "\nA model of your own names its blocks' classes in `_no_split_modules`." * (count == 0)
        )
