"""From the nested `Settings` class of a user's recipe, router or loss to keys that are checked like ours."""

from typing import Any, get_type_hints

from pydantic import PydanticUserError, create_model

from moediff.config.section import Section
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
