"""A user's `moediff.Recipe` as a recipe of the engine."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from moediff.checkpoint.reader import RangeReader, reader_of
from moediff.config.section import validate
from moediff.data.stream import Batch, Example
from moediff.distributed.cluster import Cluster
from moediff.engine.loop import train
from moediff.engine.plan import plan_run
from moediff.engine.randomness import seed_globals
from moediff.engine.recipe import BatchResult, Models, Preview, Recipe
from moediff.errors import UserError, either
from moediff.families.base.family import Network
from moediff.families.base.stored import WeightsName
from moediff.models.dit_blocks import Block
from moediff.moe.config import BaseMoEConfig
from moediff.moe.context import RoutingContext
from moediff.recipes.own import base
from moediff.recipes.own.components import component_names
from moediff.recipes.own.config import CustomConfig
from moediff.recipes.own.examples import DatasetExamples
from moediff.recipes.own.outputs import NamedValues, as_preview, named_values
from moediff.recipes.own.routers import our_models, routed
from moediff.recipes.own.settings import settings_schema, users_class
from moediff.recipes.own.weights import SnapshotWriter, checksum, frozen_weights, take_weights
from moediff.recipes.own.zero_limits import require_same_layers, watch_outputs
from moediff.seeding import random_stream


def train_users_recipe(config: CustomConfig, cluster: Cluster) -> None:
    """The plan comes after the recipe here, since only its model can tell whether it has experts."""
    with cluster.together():
        recipe = CustomRecipe(config, cluster)
    train(recipe, plan_run(config, recipe.experts(), cluster.ranks), cluster)


class CustomRecipe(Recipe):
    config: CustomConfig
    examples: DatasetExamples
    changes_buffers = True

    def __init__(self, config: CustomConfig, cluster: Cluster) -> None:
        self.cluster, self.workers = cluster, config.data.workers
        seed_globals(random_stream(config.seed, "set-up"), on_gpu=cluster.device.type == "cuda")
        self.own = own = _instantiate(config, cluster.device)
        self.module = model = own.model()
        if not isinstance(model, nn.Module):
            raise UserError(f"model() returned a {type(model).__name__}, not a torch.nn.Module.")
        _into_training_mode(model)
        seed_globals(random_stream(0, "data set"))  # A random split stays the same under another seed.
        self.examples = DatasetExamples(own.dataset(), own.prepare, config)
        _refuse_idle_keys(config, own._used)
        if config.parallel.zero_stage == 3:
            watch_outputs(model)

        self.snapshots = SnapshotWriter(model) if config.snapshot.every and cluster.is_main else None
        frozen = checksum(frozen_weights(model))
        if config.frozen_checksum not in (None, frozen):
            raise UserError(
                f"The model's frozen weights have the checksum {frozen}, but frozen_checksum is "
                f"{config.frozen_checksum}.\nLoad the right weights, or remove that key to start another run."
            )
        self.config = config.model_copy(update={"frozen_checksum": frozen})
        self.initial = take_weights(model)
        self.names: list[str] | None = None  # Of what `losses` returns.
        self.trained_names: list[str] = []

        self.dits = our_models(model)
        if dit := next(iter(self.dits.values()), None):
            self.kernel, self.tokens_per_sample = dit.settings.kernel, dit.settings.tokens_per_sample

    def experts(self) -> BaseMoEConfig | None:
        found = {dit.settings.moe for dit in self.dits.values()} - {None}
        if len(found) > 1:
            raise UserError("The MoE models within one recipe's model need the same `moe` settings.")
        return next(iter(found), None)

    def describe(self) -> list[str]:
        parameters = list(self.module.parameters())
        trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
        total = sum(parameter.numel() for parameter in parameters)
        return [
            f"Recipe: {self.config.recipe}",
            f"Model: {type(self.module).__name__}, {total:,} parameters, of which {trained:,} are trained",
            f"Data: {type(self.examples.dataset).__name__}, {len(self.examples):,} samples",
        ]

    def defines_run(self, key: str) -> bool:
        return key == "frozen_checksum"

    def build_model(self) -> nn.Module:
        return self.module

    def may_gather_whole(self, block: nn.Module) -> bool:
        """Others' blocks may be called in any way, and are gathered layer by layer."""
        return isinstance(block, Block)

    def saved_network(self, model: Any) -> Network:
        """Only the recipe can build it, and no reader of checkpoints imports that."""
        return Network(f"{self.config.recipe}.model", {})

    def initial_weights(self) -> RangeReader:
        return reader_of(self.initial)

    def follow_step(self, step: int) -> None:
        self.own.step = step

    def forget_initial_weights(self) -> None:
        self.initial.clear()

    def write_snapshot(self, checkpoint: Path, weights: WeightsName, folder: Path) -> None:
        assert self.snapshots is not None
        self.snapshots.write(checkpoint, weights, folder)

    def losses(self, models: Models, batch: Batch, routing: RoutingContext) -> BatchResult:
        """The parts are logged as metrics, so that one may have a gradient in some steps only."""
        with routed(self.dits, routing) as reported:
            trained, logged = self._own_losses(models, batch)
        self._check_names(list(logged))
        if not trained:
            raise UserError(
                f"Nothing that losses() returned has a gradient, so nothing would train: {list(logged)}.\n"
                "A loss must not be detached, turned into a number, or named metric/…"
            )
        self.trained_names = list(trained)
        total = torch.stack(list(trained.values())).sum()
        if self.config.parallel.zero_stage > 0 and self.cluster.ranks > 1:
            require_same_layers(total, models.module, self.cluster)
        return BatchResult({"loss": total}, reported.router_statistics, logged | reported.metrics)

    def held_out_example(self, number: int) -> Example:
        return self.examples.held_out_example(number)

    def held_out_losses(self, models: Models, batch: Batch, routing: RoutingContext) -> dict[str, Tensor]:
        """Nothing has a gradient here, so `loss` is the sum of those that had one in the last step."""
        samples = len(next(iter(batch.values())))
        with routed(self.dits, routing):
            _, logged = self._own_losses(models, batch)
        total = torch.stack([logged[name] for name in self.trained_names if name in logged]).sum()
        return {name: value.expand(samples) for name, value in ({"loss": total} | logged).items()}

    def preview(self, models: Models, device: torch.device) -> Preview | None:
        return as_preview(self.own.preview(_Model(models)))

    def _own_losses(self, models: Models, batch: Batch) -> NamedValues:
        return named_values(self.own.losses(_Model(models), batch), self.cluster.device)

    def _check_names(self, names: list[str]) -> None:
        """One collective averages them all, so the ranks must agree."""
        others = self.cluster.gather(names) if self.names is None else [self.names]
        self.names = names
        if different := [other for other in others if other != names]:
            raise UserError(
                f"losses() returned {names} for one batch, and {different[0]} for another. "
                "It must always return the same names."
            )


class _Model:
    """Calls go through DeepSpeed, whose engine has a `config` and other attributes of its own."""

    def __init__(self, models: Models) -> None:
        self.__models = models

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.__models(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__models.module, name)


def _into_training_mode(model: nn.Module) -> None:
    """`from_pretrained` gives a model in eval mode. A frozen part that was put there on purpose stays."""
    kept = list(_frozen_in_eval_mode(model))
    model.train()
    for module in kept:
        module.eval()


def _frozen_in_eval_mode(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost module in eval mode decides, such as the base model within peft's wrappers."""
    if module.training:
        for child in module.children():
            yield from _frozen_in_eval_mode(child)
    elif {parameter.requires_grad for parameter in module.parameters()} == {False}:
        yield module


def _refuse_idle_keys(config: CustomConfig, used: set[str]) -> None:
    if (config.data.name or config.data.arguments) and "data" not in used:
        raise UserError(
            f"data.name and data.arguments would have no effect, as {config.recipe} has its own dataset().\n"
            "Remove them, or call super().dataset() there."
        )
    unasked = {name for name in config.pipeline.components if f"pipeline.components.{name}" not in used}
    known = component_names(config.pipeline) if unasked else []  # Those may yet be asked for in a preview.
    if idle := unasked.difference(known):
        raise UserError(
            f"pipeline.components.{min(idle)} would have no effect: the pipeline has no such component"
            f"{f', only {either(known)}' if known else ''}.\n"
            "Correct the name, or ask for it in the recipe's __init__(), model() or dataset()."
        )


def _instantiate(config: CustomConfig, device: torch.device) -> base.Recipe:
    """The attributes are there before `__init__` runs, so that it needs no arguments and no `super()`."""
    found = users_class(config.recipe)
    recipe = found.__new__(found)
    recipe.settings = validate(settings_schema(found), config.settings)
    recipe.device, recipe.step, recipe._config, recipe._used = device, 0, config, set()
    recipe.__init__()
    return recipe
