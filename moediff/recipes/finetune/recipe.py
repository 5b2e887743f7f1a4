"""Fine-tuning: every weight of the base is trained, and checkpoints hold the whole model."""

from dataclasses import replace

import numpy as np

from moediff.data.stream import Example
from moediff.engine.job import TrainingJob
from moediff.recipes.from_base import FromBaseRecipe


class FinetuneRecipe(FromBaseRecipe):
    def make_job(self) -> TrainingJob:
        return replace(super().make_job(), flops_per_sample=self.network.training_flops())

    def draw_inputs(self, random: np.random.Generator) -> Example:
        """Unlike a frozen base, the model trains with its own dropout."""
        return self.network.draw(random)
