"""Setting up a recipe whose model and data are the user's own."""

from collections.abc import Sequence

from moediff.config.dotted import code_folders
from moediff.distributed.device import uses_gpu
from moediff.distributed.randomness import seed_globals
from moediff.engine.job import TrainingJob
from moediff.engine.recipe import Recipe
from moediff.errors import UserError, either
from moediff.families.base.recipe_model import RecipeModel
from moediff.inference.components import component_names
from moediff.models.modules import require_module
from moediff.recipes.own.config import OwnRecipeConfig
from moediff.recipes.own.dataset import DatasetExamples
from moediff.recipes.own.snapshots import SnapshotWriter
from moediff.recipes.start import start
from moediff.seeding import random_stream


def set_up(
    recipe_class: type[Recipe],
    config: OwnRecipeConfig,
    notes: Sequence[str] = (),
    trust_code: bool = False,
    writes_snapshots: bool = True,
) -> Recipe:
    """Only the rank that `writes_snapshots` keeps the frozen weights, which snapshots need."""
    values = config.model_dump(mode="json")
    seed_globals(random_stream(config.seed, "set-up"), on_gpu=uses_gpu())
    recipe = recipe_class._moediff_create(values)
    model = require_module(recipe.model())
    seed_globals(random_stream(0, "data set"))  # A random split stays the same under another seed.
    examples = DatasetExamples(recipe.dataset(), recipe.prepare, config)
    _refuse_unused_keys(config, recipe._used)

    snapshots = SnapshotWriter(model) if config.snapshot.every and writes_snapshots else None
    network = RecipeModel.of_config(values)
    initial = network.take_over(model)
    config = config.model_copy(
        update={"frozen_checksum": network.frozen_checksum(), "code_folders": code_folders()}
    )
    begun = start(config, trust_code, own=network)
    total, trained = (
        sum(weight.numel() for weight in model.parameters() if weight.requires_grad or counts_frozen)
        for counts_frozen in (True, False)
    )
    description = [
        *notes,
        f"Recipe: {config.recipe}",
        f"Model: {type(model).__name__}, {total:,} parameters, of which {trained:,} are trained",
        f"Data: {type(examples.dataset).__name__}, {len(examples):,} samples",
    ]
    recipe._moediff_job = job = TrainingJob(
        recipe=recipe,
        config=begun.config,
        network=network,
        examples=examples,
        held_out_example=examples.held_out_example,
        build_model=lambda: model,  # The same instance, as the recipe may have kept parts of it.
        initial_weights=begun.initial_weights,
        frozen_weights=lambda: network.initial_weights(config.seed),
        describe=lambda: description,
        defines_run=lambda key: key == "frozen_checksum",
        forget_initial_weights=initial.clear,
        workers=config.data.workers,
        kernel=network.kernel,
        runs_users_code=True,
    )
    if snapshots:
        job.write_snapshot = snapshots.write
    return recipe


def _refuse_unused_keys(config: OwnRecipeConfig, used: set[str]) -> None:
    if (config.data.name or config.data.arguments) and "data" not in used:
        raise UserError(
            f"data.name and data.arguments would have no effect, as {config.recipe} has its own dataset().\n"
            "Remove them, or call super().dataset() there."
        )
    unasked = {name for name in config.pipeline.components if f"pipeline.components.{name}" not in used}
    known = component_names(config.pipeline) if unasked else []  # A preview may still ask for these.
    if unused := unasked.difference(known):
        raise UserError(
            f"pipeline.components.{min(unused)} would have no effect: the pipeline has no such component"
            f"{f', only {either(known)}' if known else ''}.\n"
            "Correct the name, or ask for it in the recipe's __init__(), model() or dataset()."
        )
