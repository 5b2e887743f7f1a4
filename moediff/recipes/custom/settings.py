"""From a user's nested `Settings` class to config keys that are checked like our own."""

from collections.abc import Sequence
from typing import Any, get_type_hints

from pydantic import PydanticUserError, create_model

from moediff.config.dotted import import_class
from moediff.config.loading import resolve
from moediff.config.section import Section, validate
from moediff.errors import UserError, summary
from moediff.recipes.custom.base import Recipe
from moediff.recipes.custom.config import CustomConfig


def users_class(path: str) -> Any:
    found = import_class("recipe", path, Recipe)
    if missing := sorted(found.__abstractmethods__):
        raise UserError(f"{path} needs the method{'s' * (len(missing) > 1)} {' and '.join(missing)}.")
    return found


def load_custom_config(path: str, values: dict[str, Any], overrides: Sequence[str]) -> CustomConfig:
    """With the defaults of its settings spelt out."""
    settings = settings_schema(users_class(path))
    schema = create_model("CustomConfig", __base__=CustomConfig, settings=(settings, ...))
    checked = validate(
        schema, resolve(schema, values | {"settings": values.get("settings") or {}}, overrides)
    )
    return validate(CustomConfig, checked.model_dump(mode="json"))


def settings_schema(recipe: type) -> type[Section]:
    declared: Any = getattr(recipe, "Settings", object)
    fields: dict[str, Any]
    if hasattr(declared, "model_fields"):  # It is pydantic's.
        fields = {name: (field.annotation, field) for name, field in declared.model_fields.items()}
    else:
        fields = {
            name: (kind, getattr(declared, name, ...)) for name, kind in get_type_hints(declared).items()
        }
        if bare := [name for name in vars(declared) if not name.startswith("_") and name not in fields]:
            raise UserError(f"{recipe.__name__}.Settings.{bare[0]} needs a type, as in `width: int = 64`.")
    try:
        return create_model("Settings", __base__=Section, **fields)
    except PydanticUserError as error:
        raise UserError(
            f"{recipe.__name__}.Settings can hold only what YAML can: numbers, text, switches, lists and "
            f"mappings. {summary(error).partition('. ')[0]}."
        ) from error
