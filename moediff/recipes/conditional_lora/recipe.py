"""Each training image is also its own condition, so adapters learn to use what their encoders extract."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from moediff.adapters.conditional.model import owner_of
from moediff.checkpoint.reader import RangeReader, reader_of
from moediff.data.stream import Batch, Example
from moediff.engine.job import FrozenSource, TrainingJob
from moediff.engine.models import Models
from moediff.engine.recipe_outputs import Preview
from moediff.errors import UserError
from moediff.families.base.conditioning import Forward
from moediff.inference.conditional.adapter_setup import AdapterSetup, ConditionedModel
from moediff.inference.conditional.pretrained import checked_sum, emptied
from moediff.inference.conditional.weights import adapter_tensors, find_source
from moediff.recipes.conditional_lora.config import ConditionalLoraConfig
from moediff.recipes.conditional_lora.previews import Previews
from moediff.recipes.from_base import FromBaseRecipe
from moediff.recipes.start import Start

logger = logging.getLogger(__name__)

# These keys may change on resume: checksums cover the files, and `cfg` matters only in sampling.
FREE_KEY = re.compile(r".*\.(path|init_from|init_name|init_subset|cfg)")


class ConditionalLoraRecipe(FromBaseRecipe):
    config: ConditionalLoraConfig
    defining_sections = (*FromBaseRecipe.defining_sections, "adapters", "controlnet")

    def set_up(self, start: Start, notes: Sequence[str]) -> None:
        config = start.config
        if not any(adapter.optimize for adapter in config.controls.enabled.values()):
            name = next(iter(config.controls.enabled))
            raise UserError(
                f"Every adapter is frozen. Say which to train, as in adapters.{name}.optimize=true."
            )
        super().set_up(start, notes)
        if not self.data.has_images:
            raise UserError("The data hold latents, but adapters are conditioned on images. Give those.")
        self.setup = AdapterSetup(config.controls, self.network, self.data.vae)
        self.outline = self.setup.build_model()

        # The engine saves no frozen weights, so frozen adapters go into every checkpoint as constants.
        self.frozen_tensors: dict[str, Tensor] = {}
        adapters = dict(self.setup.controls.adapters)
        for name, adapter in self.setup.adapters.items():
            if not adapter.optimize:
                tensors = self._starting_tensors(name)
                origin = adapter.init_from or config.init_from
                checksum = checked_sum(f"adapters.{name}.checksum", adapter.checksum, tensors, origin)
                adapters[name] = adapter.model_copy(update={"checksum": checksum})
                self.frozen_tensors |= tensors
        self.constants = {**self.constants, **self.frozen_tensors}
        resolved = {"adapters": adapters, "controlnet": self.setup.controls.controlnet}
        self.config = self.config.model_copy(update=resolved)
        self.previews = Previews(self.config, self.setup, self.data, self.examples.held_out)

    def describe(self) -> list[str]:
        counts: dict[str, Counter[str]] = {name: Counter() for name in self.setup.adapters}
        for tensor, parameter in self.outline.named_parameters():
            if owner := owner_of(tensor):
                counts[owner[0]][owner[1].partition(".")[0]] += parameter.numel()
        adapters = [
            f"Adapter {name}: {adapter.mode}, {'trained' if adapter.optimize else 'frozen'}; parameters: "
            f"{count['base']:,} in layers, {count['mapper']:,} in the mapper, "
            f"{count['encoder']:,} in a tuned encoder"
            for (name, adapter), count in zip(self.setup.adapters.items(), counts.values(), strict=True)
        ]
        return [*super().describe(), *adapters, f"Previews: {self.previews.origin}"]

    def defines_run(self, key: str) -> bool:
        return super().defines_run(key) and not FREE_KEY.fullmatch(key)

    def build_model(self) -> Any:
        model = self.setup.build_model()
        return self.extra_losses.attached_to(model, model.base)

    def initial_weights(self) -> RangeReader:
        # Cached, and never called for trained adapters on resume.
        starting_tensors = cache(self._starting_tensors)

        def read(name: str, start: int, stop: int) -> Tensor:
            if (owner := owner_of(name)) is None:
                return self.base.read(name.removeprefix("base."), start, stop)
            tensors = self.frozen_tensors if name in self.frozen_tensors else starting_tensors(owner[0])
            return tensors[name].flatten()[start:stop]

        return read

    def make_job(self) -> TrainingJob:
        helpers = {
            name: FrozenSource(emptied(each), reader_of(each.state_dict()))
            for name, each in self.setup.helpers.items()
        }
        # The encoders and mappers read their own parameters, so those cannot be flattened.
        return replace(super().make_job(), frozen_models=helpers, saves_buffers=False, flattens_blocks=False)

    def draw(self, example: Example, random: np.random.Generator) -> Example:
        dropped = random.random(len(self.setup.adapters)) < self.config.condition_dropout
        return super().draw(example, random) | {"dropped_conditions": dropped}

    def preview(self, model: Any) -> Preview:
        conditioned = ConditionedModel(self.setup, model, Models.behind(model).frozen)
        return self.previews.draw(self.image_maker(model), conditioned)

    def conditioned(self, model: Any, batch: Batch) -> Forward:
        """The model, conditioned on the batch's images. In training, a dropped image is replaced by grey."""
        conditioned, features = ConditionedModel(self.setup, model, Models.behind(model).frozen), {}
        dropped = dict(zip(self.setup.adapters, batch["dropped_conditions"].T, strict=True))
        for name in self.setup.encoders:
            images = batch["data"]
            if name in dropped and model.training:
                images = images.masked_fill(dropped[name][:, None, None, None], 0)
            features[name] = conditioned.encode(name, images)
        return conditioned.given(features)

    def _starting_tensors(self, name: str) -> dict[str, Tensor]:
        is_frozen = not self.setup.adapters[name].optimize
        source = find_source(self.setup, name, self.config.init_from, required=is_frozen)
        if not is_frozen:
            logger.info("The adapter %s starts %s.", name, f"from {source.origin}" if source else "anew")
        return adapter_tensors(self.setup, self.outline, name, source, self.config.seed)
