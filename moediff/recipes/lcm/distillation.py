"""Consistency distillation (Song et al.; Luo et al.). Subclasses supply the teacher and the target.

The student's prediction of the clean sample must agree with the target's, one guided teacher step later.
"""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from moediff.data.stream import Batch, Example
from moediff.diffusion.config import SampleConfig
from moediff.diffusion.consistency import make_consistency
from moediff.diffusion.objective import Condition, guided
from moediff.engine.models import Models
from moediff.families.base.conditioning import Forward, Prediction
from moediff.families.base.stored import StoredModel
from moediff.recipes.denoise.recipe import HELD_OUT_LEVELS, joined
from moediff.recipes.from_base import FromBaseRecipe
from moediff.recipes.inheriting import Sections
from moediff.recipes.lcm.checks import check_settings, check_teacher
from moediff.recipes.start import Start

PREVIEW_STEPS = 4


class Guesses(NamedTuple):
    """The estimates of the clean samples, from the two ends of each sample's interval."""

    student: Tensor
    target: Tensor
    output: Prediction  # The student's.


class DistillationRecipe(FromBaseRecipe):
    def set_up(self, start: Start, notes: Sequence[str]) -> None:
        super().set_up(start, notes)
        config = self.config
        check_settings(self.config, self.base, self.data.conditioning.has_null)
        self.consistency = make_consistency(self.config.objective, config.lcm.grid_steps)
        self.guidance = SampleConfig(
            guidance=config.lcm.guidance, guided_channels=self.base.usage.sample.guided_channels
        )

    @classmethod
    def check_base(cls, base: StoredModel) -> None:
        check_teacher(base)

    @abstractmethod
    def teacher(self, models: Models) -> Forward:
        """The teacher, in eval mode and without gradients."""

    @abstractmethod
    def target(self, models: Models) -> Forward:
        """The target network, in eval mode and without gradients."""

    @classmethod
    def changed_defaults(cls, config: Any) -> Sections:
        grid_steps = config.lcm.grid_steps
        sample = {"solver": "lcm", "steps": min(PREVIEW_STEPS, grid_steps), "grid_steps": grid_steps}
        # The guidance is distilled into the student, so sampling needs none.
        unguided = {"guidance": 1, "guidance_interval": None}
        return {"sample": sample | unguided | {"shift": None, "eta": 0, "clip": False, "weights": "live"}}

    def defines_run(self, key: str) -> bool:
        return key.startswith("lcm.") or super().defines_run(key)

    def draw(self, example: Example, random: np.random.Generator) -> Example:
        return {"interval": np.array(random.integers(self.config.lcm.grid_steps))}

    def losses(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        """The routers' losses stay on as in pre-training, since distillation changes their inputs."""
        guesses = self.guesses(model, self.clean_samples(batch), batch)
        return joined({"consistency": self.distance(guesses).mean()}, guesses.output.losses)

    def held_out_losses(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        data, losses = self.clean_samples(batch), {}
        for level in HELD_OUT_LEVELS:
            interval = torch.full_like(batch["interval"], int(level * self.config.lcm.grid_steps))
            guesses = self.guesses(model, data, batch | {"interval": interval})
            losses[f"noise_{level}"] = self.distance(guesses)
        return {"loss": torch.stack(list(losses.values())).mean(0), **losses}

    def guesses(self, model: Any, data: Tensor, batch: Batch) -> Guesses:
        consistency, condition, models = self.consistency, self.condition(batch), Models.behind(model)

        def frozen_output(model: Forward, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
            return self.data.conditioning.predict(model, x, t, condition).sample.float()

        teacher = guided(
            partial(frozen_output, self.teacher(models)),
            condition,
            self.null(condition) if self.guidance.guidance != 1 else None,
            self.guidance,
            # In one batch, routers would pool the two halves in a way that depends on the micro-batch.
            in_one_batch=self.network.moe is None,
        )
        start, end = consistency.interval(batch["interval"])
        x, t = consistency.objective.model_inputs(data, batch["noise"], start)
        earlier = consistency.solver_step(teacher(x, t), x, start, end)
        target = frozen_output(self.target(models), earlier, consistency.timestep(end), condition)
        # The student runs last, so that a recomputation in backward finds the model as this pass left it.
        output = self.predict(model, x, t, batch | {"clean": data}, condition)
        return Guesses(
            consistency.origin(output.sample.float(), x, start),
            consistency.origin(target, earlier, end),
            output,
        )

    def null(self, condition: Condition) -> Condition:
        null = self.data.conditioning.null(condition)
        if "mask" in condition and self.config.lcm.null_mask == "caption":
            return null | {"mask": condition["mask"]}
        return null

    def distance(self, guesses: Guesses) -> Tensor:
        """The loss of each sample."""
        lcm, squares = self.config.lcm, (guesses.student - guesses.target).square()
        values = squares if lcm.loss == "l2" else (squares + lcm.huber_c**2).sqrt() - lcm.huber_c
        return values.mean((1, 2, 3))
