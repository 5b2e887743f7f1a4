"""Consistency distillation (Song et al.; Luo et al.), wherever its teacher and its target come from.

A student's guess at the clean sample must agree with its target's guess, one guided teacher step later.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from moediff.data.stream import Batch, Example
from moediff.diffusion.config import SampleConfig
from moediff.diffusion.consistency import make_consistency
from moediff.diffusion.objective import Condition, guided
from moediff.engine.recipe import BatchResult, Models
from moediff.families.base.conditioning import Forward, Prediction
from moediff.families.base.stored import StoredModel
from moediff.moe.context import RoutingContext
from moediff.recipes.denoising import HELD_OUT_LEVELS
from moediff.recipes.from_base import FromBaseRecipe
from moediff.recipes.lcm.checks import check_settings, check_teacher
from moediff.recipes.lcm.config import DistillationConfig

PREVIEW_STEPS = 4


class Guesses(NamedTuple):
    """At the clean samples, from the two ends of each one's interval."""

    student: Tensor
    target: Tensor
    output: Prediction  # The student's.


class DistillationRecipe(FromBaseRecipe):
    def __init__(self, config: DistillationConfig, notes: Sequence[str] = ()) -> None:
        super().__init__(config, notes)
        check_settings(self.config, self.base, self.task.conditioning.has_null)
        self.consistency = make_consistency(self.config.objective, config.lcm.grid_steps)
        self.guidance = SampleConfig(
            guidance=config.lcm.guidance, guided_channels=self.base.usage.sample.guided_channels
        )

    def check_base(self, base: StoredModel) -> None:
        check_teacher(base)

    @abstractmethod
    def teacher(self, models: Models) -> Forward:
        """Runs in eval mode, without gradients."""

    @abstractmethod
    def target(self, models: Models) -> Forward:
        """Likewise."""

    def changed_defaults(self, config: Any) -> Mapping[str, Mapping[str, Any]]:
        grid_steps = config.lcm.grid_steps
        sample = {"solver": "lcm", "steps": min(PREVIEW_STEPS, grid_steps), "grid_steps": grid_steps}
        # The guidance is in the student's weights.
        return {"sample": sample | {"guidance": 1, "shift": None, "eta": 0, "clip": False, "weights": "live"}}

    def defines_run(self, key: str) -> bool:
        return key.startswith("lcm.") or super().defines_run(key)

    def draw(self, example: Example, random: np.random.Generator) -> Example:
        return {"interval": np.array(random.integers(self.config.lcm.grid_steps))}

    def losses(self, models: Models, batch: Batch, routing: RoutingContext) -> BatchResult:
        """The routers' own losses go on as in pre-training: the student's tokens change under them."""
        guesses = self.guesses(models, self.task.clean_samples(batch), batch, routing)
        output = guesses.output
        return BatchResult(
            {"consistency": self.distance(guesses).mean()} | output.losses,
            output.statistics if self.saves_buffers else {},
            output.metrics,
        )

    def held_out_losses(self, models: Models, batch: Batch, routing: RoutingContext) -> dict[str, Tensor]:
        data, losses = self.task.clean_samples(batch), {}
        for level in HELD_OUT_LEVELS:
            interval = torch.full_like(batch["interval"], int(level * self.config.lcm.grid_steps))
            guesses = self.guesses(models, data, batch | {"interval": interval}, routing)
            losses[f"noise_{level}"] = self.distance(guesses)
        return {"loss": torch.stack(list(losses.values())).mean(0), **losses}

    def guesses(self, models: Models, data: Tensor, batch: Batch, routing: RoutingContext) -> Guesses:
        consistency, condition = self.consistency, self.condition(batch)
        routing = replace(routing, step=None)  # The teacher's capacity schedule is over.

        def predict(model: Forward, x: Tensor, t: Tensor, condition: Condition) -> Prediction:
            output = self.task.conditioning.predict(model, x, t, condition, routing)
            return output._replace(sample=output.sample.float())

        teacher = guided(
            lambda x, t, condition: predict(self.teacher(models), x, t, condition).sample,
            condition,
            self.null(condition) if self.guidance.guidance != 1 else None,
            self.guidance,
            # Routers would pool the two halves in a way that depends on the micro-batch.
            in_one_batch=self.network.moe is None,
        )
        start, end = consistency.interval(batch["interval"])
        x, t = consistency.objective.model_inputs(data, batch["noise"], start)
        earlier = consistency.solver_step(teacher(x, t), x, start, end)
        target = predict(self.target(models), earlier, consistency.timestep(end), condition).sample
        # Last, so that a recomputation in backward finds the model as this pass left it.
        output = predict(models, x, t, condition)
        return Guesses(
            consistency.origin(output.sample, x, start), consistency.origin(target, earlier, end), output
        )

    def null(self, condition: Condition) -> Condition:
        null = self.task.conditioning.null(condition)
        if "mask" in condition and self.config.lcm.null_mask == "caption":
            return null | {"mask": condition["mask"]}
        return null

    def distance(self, guesses: Guesses) -> Tensor:
        """For each sample."""
        lcm, squares = self.config.lcm, (guesses.student - guesses.target).square()
        values = squares if lcm.loss == "l2" else (squares + lcm.huber_c**2).sqrt() - lcm.huber_c
        return values.mean((1, 2, 3))
