"""From a config file to its recipe. Recipes need torch, so they are imported later than their schemas."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, cast

from pydantic import create_model

from moediff.config.dotted import import_class, is_dotted, require_trust, search_in
from moediff.config.loading import read_yaml, resolve
from moediff.config.own_settings import settings_schema
from moediff.config.schema import RunConfig
from moediff.config.section import flatten, validate
from moediff.convert.upstream.promoe_yaml import is_promoe_yaml
from moediff.data.config import KINDS
from moediff.errors import UserError, either
from moediff.recipes.denoise.config import OwnDenoiseConfig
from moediff.recipes.denoise.upstream_yaml import load_run_config
from moediff.recipes.earlier_run import continuing, with_inherited_settings, with_named_base
from moediff.recipes.own.config import OwnRecipeConfig

# By the config's `recipe`: its schema and its class, within this package.
RECIPES = {
    "pretrain": ("denoise.presets.PretrainConfig", "denoise.recipe.DenoisingRecipe"),
    "pixart": ("denoise.presets.PixArtConfig", "denoise.recipe.DenoisingRecipe"),
    "pixel": ("denoise.presets.PixelConfig", "denoise.pixel.PixelRecipe"),
    "denoise": ("denoise.config.DenoiseConfig", "denoise.recipe.DenoisingRecipe"),
    "finetune": ("finetune.config.FinetuneConfig", "finetune.recipe.FinetuneRecipe"),
    "lcm": ("lcm.config.LcmConfig", "lcm.recipe.LcmRecipe"),
    "lora": ("lora.config.LoraConfig", "lora.recipe.LoraRecipe"),
    "lcm_lora": ("lcm_lora.config.LcmLoraConfig", "lcm_lora.recipe.LcmLoraRecipe"),
    "conditional_lora": (
        "conditional_lora.config.ConditionalLoraConfig",
        "conditional_lora.recipe.ConditionalLoraRecipe",
    ),
}


def recipe_name(name: str, overrides: Sequence[str] = ()) -> str:
    """The recipe of the file, or bundled config, `name`."""
    values = read_yaml(name)[1]
    chosen = [text.removeprefix("recipe=") for text in overrides if text.startswith("recipe=")]
    recipe = chosen[-1] if chosen else str(values.get("recipe", "pretrain"))
    if recipe == "pretrain" and "init_from" in {*values, *(text.partition("=")[0] for text in overrides)}:
        resolved = resolve(schema_class(recipe), values, overrides)
        if resolved["init_from"] and resolved.get("model") is None and not is_promoe_yaml(values):
            return "denoise"  # The stored model says which family it is.
    return recipe


def load_recipe_config(
    name: str,
    overrides: Sequence[str],
    report: Callable[[str], object],
    is_for_training: bool = True,
    trust_code: bool = False,
) -> Any:
    """`report` gets notes on how the file was read.

    Training imports the classes that a config names. Any other command does so only with `trust_code`.
    """
    recipe, path, notes = recipe_name(name, overrides), read_yaml(name)[0], list[str]()
    is_trusted = is_for_training or trust_code
    overrides = [*overrides, *_kind_for_new_path(read_yaml(name)[1], overrides)]
    if is_dotted(recipe):
        written = resolve(RunConfig, read_yaml(name)[1], overrides).get("code_folders")
        folders = map(str, written) if isinstance(written, list) else ()
        require_trust(name, [recipe], is_trusted, path.parent, *folders)

    def load(more: Sequence[str]) -> Any:
        notes.clear()  # The last reading is the one that counts.
        return _load(recipe, name, [*overrides, *more], notes.append, trust_code)

    config = continuing(load, report) if is_for_training else load([])
    for note in notes:
        report(note)
    if is_for_training and (is_dotted(config.optimizer.name) or is_dotted(config.optimizer.schedule)):
        search_in(Path.cwd(), path.resolve().parent)
    allow_own_classes(config, path, is_trusted)
    return config


def _kind_for_new_path(values: Mapping[str, Any], overrides: Sequence[str]) -> list[str]:
    """A file's `data.kind` is that of its own `data.path`. It gives way if it cannot read an override's."""
    given = dict(text.partition("=")[::2] for text in overrides)
    data = values.get("data")
    if "data.path" not in given or given.keys() & {"data", "data.kind"} or not isinstance(data, dict):
        return []
    if str(kind := data.get("kind")) not in KINDS.keys() - {"auto", "synthetic"}:
        return []
    if data.get("parts") or "data.parts" in given:  # Then the path itself need not show the kind.
        return []
    from moediff.data.detection import is_of_another_kind  # It imports torch.

    has_other_captions = any(
        data.get(key) or f"data.{key}" in given for key in ("prompt", "caption_from_name")
    )
    return (
        ["data.kind=auto"]
        if is_of_another_kind(given["data.path"], str(kind), not has_other_captions)
        else []
    )


def allow_own_classes(config: Any, path: Path, is_trusted: bool) -> None:
    """Make the user's classes that the config at `path` names importable, or refuse the config."""
    require_trust(path, list(_own_classes(config)), is_trusted, path.parent, *config.code_folders)


def _own_classes(config: Any) -> Iterator[str]:
    model = flatten(config.model_dump(mode="json").get("model") or {})
    names = [config.recipe, *(value for key, value in model.items() if "settings" not in key)]
    yield from (name for name in names if isinstance(name, str) and is_dotted(name))
    yield from (loss.name for loss in getattr(config, "extra_losses", {}).values())


def _load(
    recipe: str, name: str, overrides: Sequence[str], report: Callable[[str], object], trust_code: bool
) -> RunConfig:
    if recipe == "pretrain":
        return load_run_config(name, overrides, report)
    values = read_yaml(name)[1]
    if is_dotted(recipe):
        return _load_users(recipe, values, overrides, trust_code)
    schema = schema_class(recipe)
    values = resolve(schema, values, overrides) | {"recipe": recipe}
    return validate(schema, with_named_base(values) if "base" in schema.model_fields else values)


def _load_users(
    path: str, values: Mapping[str, Any], overrides: Sequence[str], trust_code: bool
) -> RunConfig:
    """The config of a user's recipe, with the defaults of its `Settings` written out."""
    from moediff.recipes.denoise.recipe import DenoisingRecipe  # It imports torch.

    found = recipe_class(path)
    schema: Any = OwnDenoiseConfig if issubclass(found, DenoisingRecipe) else OwnRecipeConfig
    fields: dict[str, Any] = {"settings": (settings_schema(found), ...)}
    with_settings = cast(type[RunConfig], create_model(schema.__name__, __base__=schema, **fields))
    resolved = resolve(with_settings, {**values, "settings": values.get("settings") or {}}, overrides)
    checked = validate(with_settings, resolved := with_inherited_settings(resolved, trust_code))
    return validate(schema, resolved | {"settings": checked.model_dump(mode="json")["settings"]})


def schema_class(recipe: str) -> Any:
    return _member(recipe, 0)


def recipe_class(recipe: str) -> Any:
    if not is_dotted(recipe):
        return _member(recipe, 1)
    from moediff.engine.recipe import Recipe  # It imports torch.

    found = import_class("recipe", recipe, Recipe)
    if missing := sorted(found.__abstractmethods__):
        raise UserError(f"{recipe} needs the method{'s' * (len(missing) > 1)} {' and '.join(missing)}.")
    return found


def _member(recipe: str, column: int) -> Any:
    if recipe not in RECIPES:
        raise UserError(
            f"recipe should be {either([*RECIPES, 'a path such as my_module.MyRecipe'])}, but is {recipe!r}."
        )
    module, _, name = RECIPES[recipe][column].rpartition(".")
    return getattr(import_module(f"moediff.recipes.{module}"), name)
