"""From a config file to its recipe. Schemas import at once, and recipes, which need torch, later."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from moediff.config.dotted import is_dotted, search_beside
from moediff.config.loading import read_yaml, resolve
from moediff.config.schema import RunConfig
from moediff.config.section import validate
from moediff.errors import UserError, either
from moediff.recipes.earlier_run import continuing
from moediff.recipes.pretrain.settings import load_run_config

# `recipe` → the package, whose `config` holds <stem>Config and whose `recipe` holds <stem>Recipe.
RECIPES = {
    "pretrain": ("pretrain", "Pretrain"),
    "pixart": ("pixart", "PixArt"),
    "pixel": ("pixel", "Pixel"),
    "lcm": ("lcm", "Lcm"),
    "lora": ("lora", "Lora"),
    "lcm_lora": ("lcm_lora", "LcmLora"),
    "conditional_lora": ("conditional_lora", "ConditionalLora"),
}


def recipe_name(name: str, overrides: Sequence[str] = ()) -> str:
    """Of the file, or bundled config, `name`."""
    chosen = [text.removeprefix("recipe=") for text in overrides if text.startswith("recipe=")]
    return chosen[-1] if chosen else str(read_yaml(name)[1].get("recipe", "pretrain"))


def load_recipe_config(
    name: str, overrides: Sequence[str], report: Callable[[str], object], is_for_training: bool = True
) -> Any:
    """`report` gets notes on how the file was read. Only training imports code that a config names."""
    recipe = recipe_name(name, overrides)
    if not is_for_training:
        if is_dotted(recipe):
            raise UserError(f"This command takes moediff's own recipes, and {name} is for {recipe}.")
        return _load(recipe, name, overrides, report)

    path, notes = read_yaml(name)[0], list[str]()
    if is_dotted(recipe):
        search_beside(path)

    def load(more: Sequence[str]) -> Any:
        notes.clear()  # The last reading is the one that counts.
        return _load(recipe, name, [*overrides, *more], notes.append)

    config = continuing(load, report)
    for note in notes:
        report(note)
    if is_dotted(config.optimizer.name) or is_dotted(config.optimizer.schedule):
        search_beside(path)
    return config


def _load(recipe: str, name: str, overrides: Sequence[str], report: Callable[[str], object]) -> RunConfig:
    if is_dotted(recipe):
        from moediff.recipes.own.settings import load_custom_config  # It imports torch.

        return load_custom_config(recipe, read_yaml(name)[1], overrides)
    if recipe == "pretrain":
        return load_run_config(name, overrides, report)
    schema = schema_class(recipe)
    return validate(schema, resolve(schema, read_yaml(name)[1], overrides))


def schema_class(recipe: str) -> Any:
    return _member(recipe, "config", "Config")


def recipe_class(recipe: str) -> Any:
    return _member(recipe, "recipe", "Recipe")


def _member(recipe: str, module: str, suffix: str) -> Any:
    if recipe not in RECIPES:
        raise UserError(
            f"recipe should be {either([*RECIPES, 'a path such as my_module.MyRecipe'])}, but is {recipe!r}."
        )
    package, stem = RECIPES[recipe]
    return getattr(import_module(f"moediff.recipes.{package}.{module}"), stem + suffix)
