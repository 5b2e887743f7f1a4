"""The images that a run samples for its score. Each depends only on its number and on the weights."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from moediff.data.stream import Batch, collate
from moediff.engine.models import Models
from moediff.errors import UserError
from moediff.inference.conditional.adapter_setup import ConditionedModel
from moediff.inference.conditional.generation import conditioned_images
from moediff.inference.generation import with_overrides
from moediff.recipes.conditional_lora.recipe import ConditionalLoraRecipe
from moediff.recipes.denoise.recipe import DenoisingRecipe
from moediff.recipes.training_data.previews import images_at_once
from moediff.tools.evaluation.data_images import fitted, fixed_sample

# The keys of `sample` that do not change these images.
UNUSED_KEYS = {"labels", "prompts", "num", "batch_size", "image_size", "weights"}
GUIDANCE_KEYS = {"guidance_interval", "guided_channels", "rescaled_patch"}


class RunSamples:
    """Labels cycle through the classes. Captions and adapters' images come from the training data."""

    def __init__(self, recipe: DenoisingRecipe) -> None:
        config, data = recipe.config, recipe.data
        self.recipe, self.data, self.seed = recipe, data, config.eval.seed
        maker = recipe.image_maker(_no_model)
        try:
            overrides = config.eval.model_dump(include={"solver", "steps", "guidance"})
            settings = with_overrides(maker.settings, overrides)
            # A base model may have more classes than the data.
            classes = range(data.source.num_classes if data.null_label else 0)
            self.maker = replace(maker, settings=settings, classes=classes)
        except UserError as error:
            raise UserError(f"With eval.solver, eval.steps and eval.guidance applied: {error}") from error
        self.shape = data.vae.image_shape(maker.shape) if data.vae else maker.shape
        most = images_at_once(self.shape) if data.captions else settings.batch_size
        self.batch_size = min(config.eval.batch_size or most, config.eval.samples)
        takes_data = data.captions or isinstance(recipe, ConditionalLoraRecipe)
        self.indices = fixed_sample(len(data), config.eval.samples) if takes_data else ()

    def settings(self) -> dict[str, Any]:
        """All that decides the images, apart from the weights.

        Keys of `sample` at their defaults are left out, so that scores stay comparable when one is added.
        """
        config, sample = self.recipe.config, self.maker.settings
        # Without a shift of its own, the sampler takes the one that the model is trained with.
        shift = sample.shift or getattr(config.objective, "shift", 1)
        sample = sample.model_copy(update={"shift": None if shift == 1 else shift})
        unused = UNUSED_KEYS | GUIDANCE_KEYS if sample.guidance == 1 else UNUSED_KEYS
        return {
            "samples": config.eval.samples,
            "seed": self.seed,
            "image_shape": list(self.shape),
            "conditions": self.data.fingerprint[:8] if self.indices else len(self.maker.classes),
            "weights": sample.weights if config.ema.enabled else "live",
            **sample.model_dump(mode="json", exclude=unused, exclude_defaults=True),
            "solver": sample.solver or config.objective.solvers[0],
            "steps": sample.steps,
            "guidance": sample.guidance,
        }

    def conditions(self, numbers: Sequence[int]) -> Batch | None:
        """What the data contribute to these samples, if anything. This runs no collective."""
        if not self.indices:
            return None
        examples = [self.data.read(self.indices[number % len(self.indices)], None, 0) for number in numbers]
        for example in examples:  # They may come from different buckets.
            if example.pop("std", None) is None:
                example["data"] = fitted(example["data"], self.shape)
            else:
                example["data"] = np.zeros(self.shape, np.float32)  # Only its size matters to a caption.
            if self.data.captions:
                example["original_size"] = np.array(self.shape[1:], np.float32)
                example["ratio"] = np.array([self.shape[1] / self.shape[2]], np.float32)
        return {name: values.to(self.maker.device) for name, values in collate(examples).items()}

    def images(self, models: Models, numbers: Sequence[int], conditions: Batch | None) -> np.ndarray:
        """uint8 [N, H, W, C]. All ranks call this together."""
        maker = replace(self.maker, model=models.handle)
        if conditions is None:
            return maker.numbered_images(self.seed, numbers)
        condition, noises = self.data.condition(conditions), maker.noises(self.seed, numbers)
        if not isinstance(self.recipe, ConditionalLoraRecipe):
            return maker.images_for(condition, noises)
        adapted = ConditionedModel(self.recipe.setup, models.handle, models.frozen)
        features = {name: adapted.encode(name, conditions["data"]) for name in self.recipe.setup.encoders}
        return conditioned_images(maker, adapted, condition, features, noises)


def _no_model(*_: Any, **__: Any) -> torch.Tensor:
    raise AssertionError("the settings are checked before the model exists")
