"""Recipes that start from a trained model, which brings its architecture, objective and encoders along."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from moediff.checkpoint.reader import RangeReader
from moediff.data.config import DataConfig
from moediff.data.stream import Batch
from moediff.engine.recipe import BatchResult, Models
from moediff.errors import UserError
from moediff.families.base.stored import StoredModel, Usage
from moediff.moe.config import BaseMoEConfig
from moediff.moe.context import RoutingContext
from moediff.recipes.base_config import FromBaseConfig
from moediff.recipes.denoising import DenoisingRecipe
from moediff.recipes.stored_start import given_keys, open_start, under_given_keys
from moediff.recipes.tasks.classes import ClassTask
from moediff.recipes.tasks.task import Task

logger = logging.getLogger(__name__)


class FromBaseRecipe(DenoisingRecipe):
    defining_sections: tuple[str, ...] = ("base", "objective", "vae", "text_encoder")

    def __init__(self, config: FromBaseConfig, notes: Sequence[str] = ()) -> None:
        self.base, config = with_base(config, self.changed_defaults(config))
        base = self.base
        self.check_base(base)
        task = _open_task(config, base)
        if config.prompt_dropout and not task.conditioning.has_null:
            raise UserError(f"{base.origin} has no null condition, so prompt_dropout must be 0.")
        config.sample.require_fit(config.objective, base.network.sample_shape[0], task.conditioning.has_null)
        super().__init__(config, base.network, task, config.prompt_dropout, notes)
        self.kernel, self.flops_per_sample = config.base.kernel, 0
        self.base_folder = Path(base.origin) if Path(base.origin).is_absolute() else None

    def check_base(self, base: StoredModel) -> None:
        """Refuse a base that does not suit the recipe, before the data are opened."""
        if base.usage.sample.solver == "lcm":
            raise UserError(
                f"{base.origin} is a consistency model, and the denoising loss would undo its distillation.\n"
                "Adapt its teacher, and then distil that run."
            )

    def changed_defaults(self, config: Any) -> Mapping[str, Mapping[str, Any]]:
        """By section, the keys in which the result differs from a base that has them. The user's win."""
        return {}

    @classmethod
    def experts_of(cls, config: FromBaseConfig) -> BaseMoEConfig | None:
        return _open(config).network.moe

    def describe(self) -> list[str]:
        base = self.base
        return [*super().describe(), f"Base: {base.origin}, {base.weights} weights, checksum {base.checksum}"]

    def initial_weights(self) -> RangeReader:
        return self.base.read

    def losses(self, models: Models, batch: Batch, routing: RoutingContext) -> BatchResult:
        # The base has been through its capacity schedule, which this run's step count would start again.
        return super().losses(models, batch, replace(routing, step=None))


def with_base(
    config: FromBaseConfig, defaults: Mapping[str, Mapping[str, Any]] | None = None
) -> tuple[StoredModel, Any]:
    """The base, and `config` with its identity and with the sections that it brings along."""
    base = _open(config)
    if config.base.checksum not in (None, base.checksum):
        raise UserError(
            f"{base.origin} has the checksum {base.checksum}, but base.checksum is "
            f"{config.base.checksum}.\nGive the path of the right model."
        )
    usage = _usage(base, defaults or {}, config)
    identity = {"path": base.origin, "weights": base.weights, "checksum": base.checksum}
    return base, config.model_copy(update={"base": config.base.model_copy(update=identity), **dict(usage)})


def _open(config: FromBaseConfig) -> StoredModel:
    return open_start("base.path", config.base.path, config.base.weights)


def _usage(base: StoredModel, defaults: Mapping[str, Mapping[str, Any]], config: FromBaseConfig) -> Usage:
    """The base is not retrained for another encoder or objective, so those may move but not change."""
    inherited = base.usage.model_dump()
    if base.lacks_vae and config.vae:
        inherited["vae"] = {}
    for name, section in inherited.items():
        if section is not None:
            section |= {key: value for key, value in defaults.get(name, {}).items() if key in section}
        elif given_keys(config, name):
            raise UserError(f"The base has no {name}, so that section does not apply. Remove it.")
    if "path" in given_keys(config, "vae"):
        inherited["vae"]["subfolder"] = None
    trained_for = base.usage.objective.kind
    if (kind := given_keys(config, "objective").get("kind", trained_for)) != trained_for:
        raise UserError(f"objective.kind is {kind}, but the base was trained for {trained_for}.")
    return under_given_keys(inherited, config)


def _open_task(config: FromBaseConfig, base: StoredModel) -> Task:
    network, reads_text = base.network, base.network.family.condition == "text"
    if reads_text == isinstance(config.data, DataConfig):
        needs = "captions" if reads_text else "no captions"
        raise UserError(
            f"The base is a {network.class_name} and reads {needs}, "
            f"so data.kind={config.data.kind} does not suit it."
        )
    if not isinstance(config.data, DataConfig):
        from moediff.recipes.tasks.text import TextTask  # transformers is slow to import.

        return TextTask(
            network, config.data, config.vae, config.text_encoder, base.constants, config.sample.prompts
        )
    task = ClassTask(network, config.data, config.vae)
    if (dit := network.dit) and task.source.num_classes != dit.num_classes:
        raise UserError(
            f"The base has {dit.num_classes} classes, but the data have {task.source.num_classes}."
        )
    if dit and (renamed := base.renamed_class(task.class_names)):
        logger.warning(
            "The data name their classes otherwise than the base: %s. Its label table is kept.", renamed
        )
    return task
