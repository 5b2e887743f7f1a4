"""Recipes that keep a trained model as their base: LCM, LoRA and conditional LoRA."""

import logging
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
        """The base keeps its classes, so the data must have as many."""
        data, classes = self.data, start.network.num_classes
        if classes and start.stored:
            if data.source.num_classes != classes:
                raise UserError(
                    f"The base has {classes} classes, but the data have {data.source.num_classes}."
                )
            if renamed := start.stored.renamed_class(data.class_names):
                logger.warning(
                    "The data name their classes otherwise than the base: %s. Its label table is kept.",
                    renamed,
                )
        return start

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
