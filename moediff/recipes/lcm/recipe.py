"""LCM: the student is a whole copy of the teacher, and its EMA is the target."""

from dataclasses import replace

from moediff.engine.job import FrozenSource, TrainingJob
from moediff.engine.models import Models
from moediff.families.base.conditioning import Forward
from moediff.recipes.lcm.distillation import DistillationRecipe


class LcmRecipe(DistillationRecipe):
    def make_job(self) -> TrainingJob:
        teacher = FrozenSource(self.network.build(), self.base.read)
        return replace(super().make_job(), frozen_models={"teacher": teacher}, calls_average=True)

    def teacher(self, models: Models) -> Forward:
        return models.frozen["teacher"]

    def target(self, models: Models) -> Forward:
        assert models.average is not None
        return models.average
