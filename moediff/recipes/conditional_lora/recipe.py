"""Each training image is also the condition, so adapters learn to use what their encoders keep of it."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from moediff.adapters.conditional.model import AdaptedModel, owner_of
from moediff.checkpoint.reader import RangeReader, reader_of
from moediff.data.stream import Batch, Example
from moediff.engine.recipe import BatchResult, FrozenSource, Models, Preview
from moediff.errors import UserError
from moediff.inference.conditional.pretrained import checked_sum, emptied
from moediff.inference.conditional.steering import Steered, Steering
from moediff.inference.conditional.weights import adapter_tensors, find_source
from moediff.moe.context import RoutingContext
from moediff.recipes.conditional_lora.config import ConditionalLoraConfig
from moediff.recipes.conditional_lora.previews import Previews
from moediff.recipes.from_base import FromBaseRecipe

logger = logging.getLogger(__name__)

# Checksums stand for what these point to. `cfg` matters only in sampling.
FREE_KEY = re.compile(r".*\.(path|init_from|init_name|init_subset|cfg)")


class ConditionalLoraRecipe(FromBaseRecipe):
    config: ConditionalLoraConfig
    defining_sections = (*FromBaseRecipe.defining_sections, "adapters", "controlnet")
    saves_buffers = False
    flattens_blocks = False  # Its encoders and mappers read their own parameters.

    def __init__(self, config: ConditionalLoraConfig, notes: Sequence[str] = ()) -> None:
        if not any(adapter.optimize for adapter in config.controls.enabled.values()):
            name = next(iter(config.controls.enabled))
            raise UserError(
                f"Every adapter is frozen. Say which to train, as in adapters.{name}.optimize=true."
            )
        super().__init__(config, notes)
        if not self.task.has_images:
            raise UserError("The data hold latents, but adapters are conditioned on images. Give those.")
        self.steering = Steering(config.controls, self.network, self.task.vae)
        self.outline = self.build_model()

        # The engine saves no frozen weights. As constants, frozen adapters are in every checkpoint anyway.
        self.frozen_tensors: dict[str, Tensor] = {}
        adapters = dict(self.steering.controls.adapters)
        for name, adapter in self.steering.adapters.items():
            if not adapter.optimize:
                tensors = self._starting_tensors(name)
                origin = adapter.init_from or config.init_from
                checksum = checked_sum(f"adapters.{name}.checksum", adapter.checksum, tensors, origin)
                adapters[name] = adapter.model_copy(update={"checksum": checksum})
                self.frozen_tensors |= tensors
        self.constants = {**self.constants, **self.frozen_tensors}
        resolved = {"adapters": adapters, "controlnet": self.steering.controls.controlnet}
        self.config = self.config.model_copy(update=resolved)
        self.previews = Previews(self.config, self.steering, self.task, self.examples.held_out)

    def describe(self) -> list[str]:
        counts: dict[str, Counter[str]] = {name: Counter() for name in self.steering.adapters}
        for tensor, parameter in self.outline.named_parameters():
            if owner := owner_of(tensor):
                counts[owner[0]][owner[1].partition(".")[0]] += parameter.numel()
        adapters = [
            f"Adapter {name}: {adapter.mode}, {'trained' if adapter.optimize else 'frozen'}; parameters: "
            f"{count['base']:,} in layers, {count['mapper']:,} in the mapper, "
            f"{count['encoder']:,} in a tuned encoder"
            for (name, adapter), count in zip(self.steering.adapters.items(), counts.values(), strict=True)
        ]
        return [*super().describe(), *adapters, f"Previews: {self.previews.origin}"]

    def defines_run(self, key: str) -> bool:
        return super().defines_run(key) and not FREE_KEY.fullmatch(key)

    def build_model(self) -> AdaptedModel:
        return self.steering.build_model()

    def initial_weights(self) -> RangeReader:
        starting_tensors = cache(self._starting_tensors)  # A resumed run does not ask for trained adapters.

        def read(name: str, start: int, stop: int) -> Tensor:
            if (owner := owner_of(name)) is None:
                return self.base.read(name.removeprefix("base."), start, stop)
            tensors = self.frozen_tensors if name in self.frozen_tensors else starting_tensors(owner[0])
            return tensors[name].flatten()[start:stop]

        return read

    def frozen_models(self) -> Mapping[str, FrozenSource]:
        return {
            name: FrozenSource(emptied(each), reader_of(each.state_dict()))
            for name, each in self.steering.helpers.items()
        }

    def draw(self, example: Example, random: np.random.Generator) -> Example:
        dropped = random.random(len(self.steering.adapters)) < self.config.condition_dropout
        return super().draw(example, random) | {"dropped_conditions": dropped}

    def losses(self, models: Models, batch: Batch, routing: RoutingContext) -> BatchResult:
        dropped = dict(zip(self.steering.adapters, batch["dropped_conditions"].T, strict=True))
        return super().losses(self._shown(models, batch["data"], dropped), batch, routing)

    def held_out_losses(self, models: Models, batch: Batch, routing: RoutingContext) -> dict[str, Tensor]:
        return super().held_out_losses(self._shown(models, batch["data"], {}), batch, routing)

    def preview(self, models: Models, device: torch.device) -> Preview:
        return self.previews.draw(
            self.image_maker(models, device), Steered(self.steering, models, models.frozen)
        )

    def _shown(self, models: Models, images: Tensor, dropped: Mapping[str, Tensor]) -> Models:
        """`models`, with every call conditioned on `images`, or on grey where an adapter's is dropped."""
        steered, features = Steered(self.steering, models, models.frozen), {}
        for name in self.steering.encoders:
            seen = images.masked_fill(dropped[name][:, None, None, None], 0) if name in dropped else images
            features[name] = steered.encode(name, seen)
        return replace(models, trained=steered.given(features))

    def _starting_tensors(self, name: str) -> dict[str, Tensor]:
        is_frozen = not self.steering.adapters[name].optimize
        source = find_source(self.steering, name, self.config.init_from, required=is_frozen)
        if not is_frozen:
            logger.info("The adapter %s starts %s.", name, f"from {source.origin}" if source else "anew")
        return adapter_tensors(self.steering, self.outline, name, source, self.config.seed)
