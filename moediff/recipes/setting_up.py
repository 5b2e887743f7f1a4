"""From a config to its recipe, ready for the engine."""

from collections.abc import Sequence
from typing import Any

from moediff.engine.recipe import Recipe
from moediff.recipes.denoise.recipe import DenoisingRecipe
from moediff.recipes.own.job import set_up
from moediff.recipes.registry import recipe_class
from moediff.recipes.start import Start


def starting_point(config: Any, trust_code: bool = False) -> Start | None:
    """What is known before the data are opened. A recipe with its own model and data has none."""
    found = recipe_class(config.recipe)
    return found.starting_point(config, trust_code) if issubclass(found, DenoisingRecipe) else None


def make_recipe(
    config: Any,
    notes: Sequence[str] = (),
    trust_code: bool = False,
    start: Start | None = None,
    is_main: bool = True,
) -> Any:
    """`notes` on how the config was read go to the run's log. A known `start` is not opened again."""
    found: type[Recipe] = recipe_class(config.recipe)
    if issubclass(found, DenoisingRecipe):
        return found.from_start(start or found.starting_point(config, trust_code), notes)
    return set_up(found, config, notes, trust_code, writes_snapshots=is_main)
