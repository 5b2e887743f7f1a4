"""The base of every config section, and validation errors in plain words."""

import difflib
import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeVar, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    create_model,
    model_validator,
)
from pydantic_core import ErrorDetails, InitErrorDetails

from moediff.config.limits import MAX_INTEGER
from moediff.errors import UserError, either

QUOTE = "'"
Fraction = Annotated[float, Field(ge=0, lt=1)]


def optional_key() -> Any:
    """The default None, for a key that the first release lacks. It is stored only if it is set, so that this
    release's exports still open there.
    """
    return Field(default=None, exclude_if=lambda value: value is None)


class Section(BaseModel):
    """An immutable group of settings that refuses keys it does not know."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_plain_values(cls, values: Any) -> Any:
        for name, field in cls.model_fields.items():
            value, fault = values.get(name) if isinstance(values, Mapping) else None, None
            # pydantic would read `steps: yes` as 1.
            if isinstance(value, bool) and not {bool, Any} & {field.annotation, *get_args(field.annotation)}:
                fault = f"it is not a switch, so it cannot be {str(value).lower()}"
            elif isinstance(value, int | float) and MAX_INTEGER < abs(value) < math.inf:
                fault = "no number may be larger than 2^128"
            if fault:
                problem = InitErrorDetails(type="value_error", loc=(name,), input=value, ctx={"error": fault})
                raise ValidationError.from_exception_data(cls.__name__, [problem])
        return values


SectionT = TypeVar("SectionT", bound=Section)


def section_defaults(defaults: Mapping[str, Any]) -> BeforeValidator:
    """A validator that fills in the keys that a user leaves out of a section from `defaults`."""
    return BeforeValidator(lambda values: {**defaults, **values} if isinstance(values, Mapping) else values)


def section_schema(name: str, section: type[Section]) -> Any:
    """A schema that has just this section, so that errors name its keys in full."""
    fields: dict[str, Any] = {name: (section, ...)}
    return create_model("Config", __base__=Section, **fields)


def validate(schema: type[SectionT], values: Mapping[str, Any]) -> SectionT:
    """Build `schema` from `values`, or raise one `UserError` with a line for each faulty key."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        keys = list(schema_keys(schema))
        problems: dict[str, list[ErrorDetails]] = {}
        for problem in error.errors():
            problems.setdefault(_dotted_key(problem, keys), []).append(problem)
        raise UserError("\n".join(_describe(key, found, keys) for key, found in problems.items())) from None


def schema_keys(schema: type[Section], prefix: str = "") -> dict[str, Any]:
    """The type of every dotted key in `schema`, sections included."""
    keys = {}
    for name, field in schema.model_fields.items():
        keys[prefix + name] = field.annotation
        for section in _sections_in(field.annotation):
            keys.update(schema_keys(section, f"{prefix}{name}."))
    return keys


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by dotted key."""
    flat = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        flat.update(flatten(value, f"{key}.") if isinstance(value, Mapping) else {key: value})
    return flat


def _sections_in(annotation: Any) -> Iterator[type[Section]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections_in(argument)


def _dotted_key(problem: ErrorDetails, keys: list[str]) -> str:
    """The dotted key of an error: pydantic's location, without the union members' names that it includes."""
    location = [str(part) for part in problem["loc"]]
    unknown = [location.pop()] if problem["type"] == "extra_forbidden" else []
    known: list[str] = []
    for part in location:
        if ".".join([*known, part]) in keys:
            known.append(part)
    return ".".join(known + unknown)


def _describe(key: str, problems: list[ErrorDetails], keys: list[str]) -> str:
    first = problems[0]
    match first["type"]:
        case "extra_forbidden":
            return _describe_unknown(key, first, keys)
        case "missing":
            return f"{key} is required."
        case "union_tag_not_found":
            return f"{key}.{first['ctx']['discriminator'].strip(QUOTE)} is required."
        case "union_tag_invalid":
            name, tags, tag = (first["ctx"][part] for part in ("discriminator", "expected_tags", "tag"))
            return f"{key}.{name.strip(QUOTE)} should be {either(tags.split(', '))}, but is {tag!r}."
        case "value_error":
            return f"{key}{': ' if key else ''}{first['ctx']['error']}."
        case "string_type" if isinstance(first["input"], int | float):
            return f"{key} should be text, but YAML reads it as {first['input']!r}. Put it in quotes."
        case "model_type" | "model_attributes_type":
            return f"{key} is a section and takes keys, not the value {first['input']!r}."
    wanted = dict.fromkeys(
        problem["msg"].removeprefix("Input should be ").split(", unable")[0] for problem in problems
    )
    return f"{key} should be {' or '.join(wanted)}, but is {first['input']!r}."


def _describe_unknown(key: str, problem: ErrorDetails, keys: list[str]) -> str:
    name = key.rpartition(".")[2]
    if "." in str(problem["loc"][-1]):
        return f"Unknown key {key}: in a file, nest the keys; dots are for the command line."
    if key in keys:  # It belongs to another member of a union, whose tag pydantic puts before it.
        return f"{key} does not apply to {problem['loc'][-2]}. Remove it."
    misplaced = [known for known in keys if known.rpartition(".")[2] == name]
    nearest = difflib.get_close_matches(key, misplaced or keys, n=1, cutoff=0)[0]
    return f"Unknown key {key}. Did you mean {nearest}?"
