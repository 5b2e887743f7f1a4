"""From a user's nested `Settings` class to config keys that are checked like our own."""

from collections.abc import Sequence
from typing import Any

from pydantic import create_model

from moediff.config.dotted import import_class
from moediff.config.loading import resolve
from moediff.config.own_settings import settings_schema
from moediff.config.section import validate
from moediff.errors import UserError
from moediff.recipes.own.base import Recipe
from moediff.recipes.own.config import CustomConfig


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
