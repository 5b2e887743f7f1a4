"""LCM: all of a copy of the teacher is trained, and its EMA is the target."""

from collections.abc import Mapping

from moediff.engine.recipe import FrozenSource, Models
from moediff.families.base.conditioning import Forward
from moediff.recipes.lcm.distillation import DistillationRecipe


class LcmRecipe(DistillationRecipe):
    calls_average = True

    def frozen_models(self) -> Mapping[str, FrozenSource]:
        return {"teacher": FrozenSource(self.network.build(), self.base.read)}

    def teacher(self, models: Models) -> Forward:
        return models.frozen["teacher"]

    def target(self, models: Models) -> Forward:
        assert models.average is not None
        return models.average
