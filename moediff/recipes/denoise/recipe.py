"""`moediff.DenoisingRecipe`: a network of any family learns to turn noise into the data's samples.

LCM and the adapters are subclasses of it, and so may a user's recipe be.
"""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from moediff.checkpoint.reader import RangeReader
from moediff.config.dotted import code_folders, is_dotted
from moediff.data.stream import Batch, Example
from moediff.diffusion.config import DdpmConfig
from moediff.diffusion.objective import Condition
from moediff.diffusion.sampling import make_objective
from moediff.distributed.randomness import seeded_globals
from moediff.engine.job import TrainingJob
from moediff.engine.recipe import Recipe
from moediff.engine.recipe_outputs import Preview
from moediff.errors import UserError
from moediff.families.base.conditioning import Forward, Prediction
from moediff.families.base.recipe_model import RecipeModel
from moediff.inference.generation import ImageMaker
from moediff.recipes.extra_losses import ConfiguredLosses
from moediff.recipes.methods import Methods
from moediff.recipes.start import Start, start
from moediff.recipes.training_data.examples import NoisedExamples
from moediff.recipes.training_data.previews import sample_preview
from moediff.seeding import random_stream

logger = logging.getLogger(__name__)

HELD_OUT_LEVELS = (0.1, 0.3, 0.5, 0.7, 0.9)
# Paths, kernels and precision may change on resume. Checksums make sure that the contents have not.
FREE_KEYS = (
    "model.kernel",
    "model.preset",
    "vae.path",
    "vae.subfolder",
    "text_encoder.path",
    "text_encoder.external",
    "text_encoder.null_caption",
    "base.path",
    "base.kernel",
    "base.dtype",
    "base.weights",
    "repa.teacher",
    "repa.feature_cache",
    "repa.stop_step",
    "tread.stop_step",
)


class DenoisingRecipe(Recipe):
    """A user's subclass may override `losses`, and `model` together with `sample_shape`.

    It may use `objective`, `num_classes`, `clean_samples` and `predict`. The other members are internal.
    """

    # For a subclass that overrides `model`: the shape of its samples, and whether it takes labels.
    sample_shape: ClassVar[tuple[int, int, int]]
    takes_labels: ClassVar[bool] = True
    num_classes: int

    defining_sections: tuple[str, ...] = (
        "model",
        "objective",
        "vae",
        "text_encoder",
        "extra_losses",
        "repa",
        "tread",
        "frozen_checksum",
    )

    def set_up(self, start: Start, notes: Sequence[str]) -> None:
        """`notes` say how the config was read. They go to the run's log, which was not open at that time."""
        self.notes, self.data = notes, start.open_data()
        self.start = start = self.fitted_to_data(start)
        self.network, config, data = start.network, start.config, self.data
        if config.data.image_size:
            self.network = self.network.at_size(*data.source.model.shape[1:])
        self.num_classes = self.network.num_classes
        own = self.network if self._has_own_model() and isinstance(self.network, RecipeModel) else None
        if own:
            own.recipe, own.is_in_training = self, True
        self.check_config(config)

        held_out = data.pick_held_out(min(config.validation.samples, len(data) // 10))
        self._has_predicted = False
        self.extra_losses = ConfiguredLosses(config.extra_losses, self.network, config.seed)
        self.methods = Methods(config, self.network, data, self.extra_losses)
        changes = {
            **data.resolved,
            **self.methods.sections,
            "validation": config.validation.model_copy(update={"samples": len(held_out)}),
            "extra_losses": self.extra_losses.sections,
        }
        if own:
            changes["frozen_checksum"] = own.frozen_checksum()
        if self.network.own_classes or config.extra_losses or is_dotted(config.recipe):
            changes["code_folders"] = code_folders()
        if getattr(config, "vae", None) and data.vae is None:  # Synthetic latents cannot be decoded.
            changes["log"] = config.log.model_copy(update={"preview_every": 0})
        self.config = config.model_copy(update=changes)
        self.objective = make_objective(config.objective)
        self.examples = NoisedExamples(
            data, held_out, self._dropout(config), self.draw, config.train.global_batch_size
        )
        self.class_names, self.constants = data.class_names, data.constants

    # What a user's subclass may override or call

    def model(self) -> nn.Module:
        """By default, the model that the config's `model` section describes, with no weights in memory."""
        return self.network.build()

    def dataset(self) -> NoisedExamples:
        return self.examples

    def losses(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        """`batch` has `noise`, `time` and the condition, such as `label`."""
        clean, noise, time = self.clean_samples(batch), batch["noise"], batch["time"]
        x, t = self.objective.model_inputs(clean, noise, time)
        output = self.predict(model, x, t, batch | {"clean": clean})
        errors = self.objective.errors(output.sample, clean, noise, time)
        return joined({name: error.mean() for name, error in errors.items()}, output.losses)

    def clean_samples(self, batch: Batch) -> Tensor:
        """The batch's images in [-1, 1], or their latents if the config has a `vae`."""
        return self.data.clean_samples(batch)

    def predict(
        self, model: Any, x: Tensor, t: Tensor, batch: Batch, condition: Condition | None = None
    ) -> Prediction:
        """The model's output under the batch's condition, with its routers' losses and any extra ones."""
        condition = self.condition(batch) if condition is None else condition
        collecting: Any = nullcontext({})
        forward = self.conditioned(model, batch)
        is_trained = model.training and torch.is_grad_enabled()
        self._has_predicted |= is_trained
        if self.methods.tread and is_trained:
            forward = partial(forward, route=self.methods.route(batch, self.step))
        if self.extra_losses and is_trained:
            clean = batch["clean"] if "clean" in batch else self.clean_samples(batch)
            seen = self.methods.for_extra_losses(batch, self.step) | condition
            collecting = model.extra_losses.collecting(seen | {"clean": clean, "noisy": x, "timestep": t})
        with collecting as extra:
            output = self.data.conditioning.predict(forward, x, t, condition)
        return Prediction(output.sample, joined(output.losses, extra))

    def preview(self, model: Any) -> Preview | None:
        return sample_preview(self.data, self.image_maker(model), self.config.seed)

    # Setting up

    @classmethod
    def starting_point(cls, config: Any, trust_code: bool = False) -> Start:
        """Everything that is known before the data are opened, so that a bad layout is refused at once."""
        if cls.dataset is not DenoisingRecipe.dataset or cls.prepare is not Recipe.prepare:
            raise UserError(
                f"{config.recipe} is a DenoisingRecipe, whose data come from the config's `data`. "
                "For a dataset() or prepare() of your own, subclass moediff.Recipe."
            )
        if not cls._has_own_model():
            return start(config, trust_code)
        if config.model or not hasattr(cls, "sample_shape"):
            raise UserError(
                f"{config.recipe} has its own model(). Give it a sample_shape, such as (3, 32, 32), "
                "and leave the config's `model` out."
            )
        condition = "label" if cls.takes_labels else "none"
        inputs = {"sample_shape": list(cls.sample_shape), "condition": condition, "num_classes": 1000}
        return start(config, trust_code, own=RecipeModel.of_config(config.model_dump(mode="json"), **inputs))

    @classmethod
    def from_config(cls, config: Any, trust_code: bool = False) -> Self:
        return cls.from_start(cls.starting_point(config, trust_code))

    @classmethod
    def from_start(cls, start: Start, notes: Sequence[str] = ()) -> Self:
        """A user's `__init__` takes no arguments, as in any recipe, and runs before the data are opened."""
        with seeded_globals(random_stream(start.config.seed, "set-up")):
            recipe = cls._moediff_create(start.config.model_dump(include={"settings", "pipeline"}))
        recipe.set_up(start, notes)
        return recipe

    @classmethod
    def _has_own_model(cls) -> bool:
        return cls.model is not DenoisingRecipe.model

    def fitted_to_data(self, start: Start) -> Start:
        start = start.with_classes(self.data.source.num_classes)
        self.data.use_network(start.network)
        return start

    def check_config(self, config: Any) -> None:
        has_null = self.data.conditioning.has_null
        if getattr(config, "prompt_dropout", None) and not has_null:
            origin = self.start.stored.origin if self.start.stored else "The model"
            raise UserError(f"{origin} has no null condition, so prompt_dropout must be 0.")
        moe, is_distilled = self.network.moe, config.sample.solver == "lcm"  # A student needs no guidance.
        if moe and moe.has_unconditional_expert and has_null and not (is_distilled or self._dropout(config)):
            logger.warning(
                "prompt_dropout is 0, so the unconditional expert, which classifier-free guidance uses, "
                "goes untrained. Set prompt_dropout=0.1 to train it."
            )
        if config.sample.clip and getattr(config, "vae", None):
            logger.warning(
                "sample.clip cuts the VAE's latents off at ±1, which spoils the samples. Remove it."
            )
        self.data.require_whole_slices(config.parallel.sequence_parallel)
        config.sample.require_fit(config.objective, self.network.sample_shape[0], has_null)

    def _dropout(self, config: Any) -> float:
        given = getattr(config, "prompt_dropout", None)
        return self.network.condition_dropout if given is None else given

    @cached_property
    def _moediff_job(self) -> TrainingJob:
        return self.make_job()

    def make_job(self) -> TrainingJob:
        config, network = self.config, self.network
        return TrainingJob(
            recipe=self,
            config=config,
            network=network,
            examples=self.dataset(),
            held_out_example=self.held_out_example,
            build_model=self.build_model,
            initial_weights=lambda: self.extra_losses.with_weights(self.initial_weights()),
            frozen_weights=partial(network.initial_weights, config.seed) if self._has_own_model() else None,
            describe=self.describe,
            defines_run=self.defines_run,
            sample_losses=self.held_out_losses,
            check_losses=self._require_prediction,
            workers=config.data.workers,
            kernel=network.kernel,
            flops_per_sample=network.training_flops(),
            compute_until=self.methods.compute_until if self.methods.sections else None,
            class_names=self.class_names,
            constants=self.constants,
            flattens_blocks=network.is_built_in,
            previews_average=config.sample.weights == "ema",
            runs_users_code=is_dotted(config.recipe) or not network.is_built_in,
        )

    def _require_prediction(self) -> None:
        asked = [*self.methods.sections, *(["extra_losses"] if self.config.extra_losses else [])]
        if asked and not self._has_predicted:
            raise UserError(
                f"The losses() of {self.config.recipe} does not call self.predict(), so {asked[0]} would "
                "have no effect.\nCall the model as self.predict(model, x, t, batch), or remove that section."
            )

    def build_model(self) -> Any:
        model = self.network.build()
        return self.extra_losses.attached_to(model, model)

    def initial_weights(self) -> RangeReader:
        return replace(self.start, config=self.config).initial_weights(self.class_names)

    def defines_run(self, key: str) -> bool:
        return key.partition(".")[0] in self.defining_sections and key not in FREE_KEYS

    def describe(self) -> list[str]:
        samples = self.config.validation.samples
        held_out = f", of which {samples:,} are held out" if samples else ""
        parameters = sum(parameter.numel() for parameter in self.network.build().parameters())
        return [
            *self.notes,
            f"Model: {self.network.describe()}, {parameters:,} parameters",
            f"Data: {self.data.describe()}{held_out}",
            *self.methods.describe(),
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

    # Examples and their conditions

    def draw(self, example: Example, random: np.random.Generator) -> Example:
        """Random inputs for one example, such as its timestep, to add to it.

        The example has `noise` already.
        """
        drawn = {"time": np.array(self.objective.draw_time(random), dtype=np.float32)}
        objective, noise = self.config.objective, example["noise"]
        if isinstance(objective, DdpmConfig) and objective.noise_offset:
            offsets = random.standard_normal((len(noise), 1, 1), dtype=np.float32)
            drawn["noise"] = noise + objective.noise_offset * offsets
        return drawn | self.draw_inputs(random) | self.methods.draw(example, random)

    def draw_inputs(self, random: np.random.Generator) -> Example:
        return self.network.draw(random)

    def condition(self, batch: Batch) -> Condition:
        drawn = {name: batch[name] for name in self.network.drawn_inputs if name in batch}
        return self.data.condition(batch) | drawn

    def conditioned(self, model: Any, batch: Batch) -> Forward:
        """A function that is called like the family's model. Conditional adapters add their inputs here."""
        return model

    def held_out_example(self, number: int) -> Example:
        return self.examples.held_out_example(number)

    def held_out_losses(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        clean, noise, condition = self.clean_samples(batch), batch["noise"], self.condition(batch)
        forward, losses = self.conditioned(model, batch), {}
        for level in HELD_OUT_LEVELS:
            time = torch.full_like(batch["time"], self.objective.time_at(level))
            x, t = self.objective.model_inputs(clean, noise, time)
            output = self.data.conditioning.predict(forward, x, t, condition)
            losses[f"noise_{level}"] = self.objective.errors(output.sample, clean, noise, time)["mse"]
        return {"loss": torch.stack(list(losses.values())).mean(0), **losses}

    def image_maker(self, model: Forward) -> ImageMaker:
        data, settings = self.data, self.config.sample.model_copy(update={"labels": "cycle"})
        shape = self.network.shape_for(settings.image_size, data.source.model.downscale, "sample.image_size")
        return ImageMaker(
            model, data.conditioning, shape, data.vae, self.config.objective, settings, self.device
        )


def joined(losses: dict[str, Tensor], more: dict[str, Tensor]) -> dict[str, Tensor]:
    if taken := losses.keys() & more.keys():
        raise UserError(f"Two losses are called {min(taken)}. Rename yours.")
    return losses | more
