"""The recipe that the others build on: a network learns to turn noise into a task's samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from moediff.data.stream import Batch, Example
from moediff.diffusion.config import DdpmConfig
from moediff.diffusion.objective import Condition
from moediff.diffusion.sampling import make_objective
from moediff.engine.recipe import BatchResult, Models, Preview, Recipe
from moediff.families.base.conditioning import Forward
from moediff.families.base.family import Network
from moediff.families.dit.cost import training_flops_per_sample
from moediff.files import user_path
from moediff.inference.generation import ImageMaker
from moediff.moe.context import RoutingContext
from moediff.recipes.examples import NoisedExamples
from moediff.recipes.tasks.task import Task

HELD_OUT_LEVELS = (0.1, 0.3, 0.5, 0.7, 0.9)

# Where a thing lies, or how fast it is computed, is no part of a run.
FREE_KEYS = (
    "model.kernel",
    "model.preset",
    "vae.path",
    "vae.subfolder",
    "text_encoder.path",
    "text_encoder.null_caption",
    "base.path",
    "base.kernel",
    "base.weights",  # The checksum tells.
)


class DenoisingRecipe(Recipe):
    """Its config has the sections `data`, `objective` and `sample`."""

    config: Any
    examples: NoisedExamples
    flattens_blocks = True
    defining_sections: tuple[str, ...] = ("model", "objective", "vae", "text_encoder")

    def __init__(
        self, config: Any, network: Network, task: Task, drop_probability: float, notes: Sequence[str]
    ) -> None:
        """`notes` on how the config was read go to the run's log, which was not open then.

        A recipe that starts from a stored model has set `base` to it.
        """
        task.prepare(user_path(config.output_dir), getattr(self, "base", None))
        held_out = task.pick_held_out(min(config.validation.samples, len(task) // 10))
        changes = task.resolved | {
            "validation": config.validation.model_copy(update={"samples": len(held_out)})
        }
        if getattr(config, "vae", None) and task.vae is None:  # Synthetic latents make no images.
            changes["log"] = config.log.model_copy(update={"preview_every": 0})
        self.config = config.model_copy(update=changes)
        self.network, self.task, self.notes = network, task, notes
        self.objective = make_objective(config.objective)
        self.examples = NoisedExamples(
            task, held_out, drop_probability, self.draw, config.train.global_batch_size
        )
        self.workers, self.class_names, self.constants = config.data.workers, task.class_names, task.constants
        self.previews_average = config.sample.weights == "ema"
        if dit := network.dit:
            self.tokens_per_sample = dit.tokens_per_sample
            self.flops_per_sample = training_flops_per_sample(dit)

    def describe(self) -> list[str]:
        samples = self.config.validation.samples
        held_out = f", of which {samples:,} are held out" if samples else ""
        parameters = sum(parameter.numel() for parameter in self.network.build().parameters())
        return [
            *self.notes,
            f"Model: {self.network.describe()}, {parameters:,} parameters",
            f"Data: {self.task.describe()}{held_out}",
            *self._describe_repeats(),
        ]

    def _describe_repeats(self) -> list[str]:
        batch, bucketing = self.config.train.global_batch_size, self.examples.bucketing
        counts = np.unique(bucketing.buckets, return_counts=True)[1] if bucketing else [len(self.examples)]
        if not (thin := [int(count) for count in counts if count < batch]):
            return []
        if bucketing is None:
            return [f"The data are smaller than a batch of {batch:,}, so each batch repeats samples."]
        return [
            f"{len(thin)} bucket(s) with {sum(thin):,} sample(s) in all are smaller than a batch of "
            f"{batch:,}, so their batches repeat samples. data.min_bucket_size leaves such buckets out."
        ]

    def defines_run(self, key: str) -> bool:
        return key.partition(".")[0] in self.defining_sections and key not in FREE_KEYS

    def build_model(self) -> nn.Module:
        return self.network.build()

    def saved_network(self, model: Any) -> Network:
        return self.network

    def draw(self, example: Example, random: np.random.Generator) -> Example:
        """The arrays to add to an example, or to replace in it. It has its `noise` already."""
        drawn = {"time": np.array(self.objective.draw_time(random), dtype=np.float32)}
        objective, noise = self.config.objective, example["noise"]
        if isinstance(objective, DdpmConfig) and objective.noise_offset:
            offsets = random.standard_normal((len(noise), 1, 1), dtype=np.float32)
            drawn["noise"] = noise + objective.noise_offset * offsets
        return drawn

    def condition(self, batch: Batch) -> Condition:
        return self.task.condition(batch)

    def losses(self, models: Models, batch: Batch, routing: RoutingContext) -> BatchResult:
        data, noise, time = self.task.clean_samples(batch), batch["noise"], batch["time"]
        x, t = self.objective.model_inputs(data, noise, time)
        output = self.task.conditioning.predict(models, x, t, self.condition(batch), routing)
        errors = self.objective.errors(output.sample, data, noise, time)
        return BatchResult(
            {name: error.mean() for name, error in errors.items()} | output.losses,
            output.statistics if self.saves_buffers else {},  # A frozen base keeps its thresholds.
            output.metrics,
        )

    def held_out_example(self, number: int) -> Example:
        return self.examples.held_out_example(number)

    def held_out_losses(self, models: Models, batch: Batch, routing: RoutingContext) -> dict[str, Tensor]:
        data, noise, condition, losses = (
            self.task.clean_samples(batch),
            batch["noise"],
            self.condition(batch),
            {},
        )
        for level in HELD_OUT_LEVELS:
            time = torch.full_like(batch["time"], self.objective.time_at(level))
            x, t = self.objective.model_inputs(data, noise, time)
            output = self.task.conditioning.predict(models, x, t, condition, routing)
            losses[f"noise_{level}"] = self.objective.errors(output.sample, data, noise, time)["mse"]
        return {"loss": torch.stack(list(losses.values())).mean(0), **losses}

    def image_maker(self, model: Forward, device: torch.device) -> ImageMaker:
        task, settings = self.task, self.config.sample.model_copy(update={"labels": "cycle"})
        return ImageMaker(
            model,
            task.conditioning,
            self.network.sample_shape,
            task.vae,
            self.config.objective,
            settings,
            device,
        )

    def preview(self, models: Models, device: torch.device) -> Preview | None:
        return self.task.preview(self.image_maker(models, device), self.config.seed)
