"""Validating the nested `Settings` class of a user's recipe, router or loss like our own config keys."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any, get_type_hints

from pydantic import PydanticUserError, create_model

from moediff.config.dotted import import_class
from moediff.config.section import Section, validate
from moediff.errors import UserError, summary


def settings_schema(owner: type) -> type[Section]:
    declared: Any = getattr(owner, "Settings", object)
    fields: dict[str, Any]
    if hasattr(declared, "model_fields"):  # It is pydantic's.
        fields = {name: (field.annotation, field) for name, field in declared.model_fields.items()}
    else:
        fields = {
            name: (kind, getattr(declared, name, ...)) for name, kind in get_type_hints(declared).items()
        }
        if bare := [name for name in vars(declared) if not name.startswith("_") and name not in fields]:
            raise UserError(f"{owner.__name__}.Settings.{bare[0]} needs a type, as in `width: int = 64`.")
    try:
        return create_model("Settings", __base__=Section, **fields)
    except PydanticUserError as error:
        raise UserError(
            f"{owner.__name__}.Settings can hold only what YAML can: numbers, text, switches, lists and "
            f"mappings. {summary(error).partition('. ')[0]}."
        ) from error


def checked_settings(key: str, owner: type, values: Mapping[str, Any]) -> Section:
    """`values` with the defaults of `owner.Settings`. Error messages name the config's dotted `key`."""
    schema, nested = settings_schema(owner), dict(values)
    if values and not schema.model_fields:
        raise UserError(f"{key} is given, but {owner.__name__} has no nested class Settings to declare it.")
    for name in reversed(key.split(".")):
        fields: dict[str, Any] = {name: (schema, ...)}
        schema, nested = create_model("Settings", __base__=Section, **fields), {name: nested}
    return attrgetter(key)(validate(schema, nested))


def settings_with_defaults(
    key: str, path: str, settings_key: str, values: Mapping[str, Any]
) -> dict[str, Any]:
    """The settings of the class that the config's `key` names, as plain values. This imports the class."""
    return checked_settings(settings_key, import_class(key, path), values).model_dump(mode="json")
