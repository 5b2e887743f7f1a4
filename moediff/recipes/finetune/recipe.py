"""Fine-tuning: every weight of the base is trained, and checkpoints hold the whole model."""

from dataclasses import replace

import numpy as np

from moediff.checkpoint.reader import RangeReader
from moediff.data.stream import Example
from moediff.engine.job import TrainingJob
from moediff.recipes.from_base import FromBaseRecipe
from moediff.recipes.start import Start


class FinetuneRecipe(FromBaseRecipe):
    def fitted_to_data(self, start: Start) -> Start:
        """The label table is trained too, so the data decide the classes."""
        if start.network.num_classes in (0, count := self.data.source.num_classes):
            return start
        self.data.use_network(network := start.network.with_arguments(num_classes=count))
        return replace(start, network=network)

    def initial_weights(self) -> RangeReader:
        if not self.num_classes:
            return self.base.read
        return self.network.warm_start(self.base, self.config.seed, self.data.class_names)

    def make_job(self) -> TrainingJob:
        return replace(super().make_job(), flops_per_sample=self.network.training_flops())

    def draw_inputs(self, random: np.random.Generator) -> Example:
        """Unlike a frozen base, the model trains with its own dropout."""
        return self.network.draw(random)
