"""Recipes that keep a trained model as their base: LCM, LoRA and conditional LoRA."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from moediff.data.stream import Example
from moediff.engine.job import TrainingJob
from moediff.errors import UserError
from moediff.families.base.stored import StoredModel
from moediff.recipes.denoise.recipe import DenoisingRecipe
from moediff.recipes.inheriting import Sections
from moediff.recipes.start import Start, start

logger = logging.getLogger(__name__)


class FromBaseRecipe(DenoisingRecipe):
    defining_sections: tuple[str, ...] = ("base", *DenoisingRecipe.defining_sections)
    cure_for_classes = "To get a new label table, train all weights with recipe=finetune."

    @classmethod
    def starting_point(cls, config: Any, trust_code: bool = False) -> Start:
        found = start(config, trust_code, cls.changed_defaults(config))
        assert found.stored is not None
        found.network.sample_shape  # noqa: B018  # This refuses a model that only its own recipe can call.
        cls.check_base(found.stored)
        return found

    @classmethod
    def changed_defaults(cls, config: Any) -> Sections:
        """The defaults that this recipe changes from the base's, by section. The user's keys still win."""
        return {}

    @classmethod
    def check_base(cls, base: StoredModel) -> None:
        """Refuse a base that does not suit the recipe."""
        if base.usage.sample.solver == "lcm":
            raise UserError(
                f"{base.origin} is a consistency model, and the denoising loss would undo its distillation.\n"
                "Adapt its teacher, and then distil that run."
            )

    @property
    def base(self) -> StoredModel:
        assert self.start.stored is not None
        return self.start.stored

    def fitted_to_data(self, start: Start) -> Start:
        """The base keeps its classes, so the data may not have more."""
        data, classes = self.data, start.network.num_classes
        if classes and start.stored:
            if data.source.num_classes > classes:
                raise UserError(
                    f"The base has {classes} classes, but the data have {data.source.num_classes}.\n"
                    f"{self.cure_for_classes}"
                )
            if data.source.num_classes < classes:
                logger.warning(
                    "The base has %d classes, and the data have %d, which train as its first ones. %s",
                    classes,
                    data.source.num_classes,
                    self.cure_for_classes,
                )
            if renamed := start.stored.renamed_class(data.class_names):
                logger.warning(
                    "The data name their classes otherwise than the base: %s. Its label table is kept. %s",
                    renamed,
                    self.cure_for_classes,
                )
        return start

    def set_up(self, start: Start, notes: Sequence[str]) -> None:
        super().set_up(start, notes)
        if names := self.class_names:  # The classes that the data lack keep the base's names.
            others = self.base.class_names or list(map(str, range(self.num_classes)))
            self.class_names = [*names, *others[len(names) : self.num_classes]]
        elif (names := self.base.class_names) and self.num_classes > len(names):
            self.class_names = [*names, *map(str, range(len(names), self.num_classes))]

    def make_job(self) -> TrainingJob:
        origin = Path(self.base.origin)
        return replace(
            super().make_job(),
            kernel=self.config.base.kernel,
            flops_per_sample=0,
            base_folder=origin if origin.is_absolute() else None,
            follows_routing_schedule=False,
            sums_all_losses=True,
        )

    def describe(self) -> list[str]:
        base = self.base
        return [*super().describe(), f"Base: {base.origin}, {base.weights} weights, checksum {base.checksum}"]

    def draw_inputs(self, random: np.random.Generator) -> Example:
        """A base runs without its own dropout."""
        return {}
