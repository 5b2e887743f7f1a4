"""Fills the tables of configuration.md from the recipes' schemas. `make docs` runs it.

`<!-- keys: A B -->` on that page opens the table of the sections A and B, and of their subclasses.
A key's type, range and default are its field's, and its meaning is the docstring under the field or under
the one that it overrides. Where a run works the default out, the docstring ends in "Default: what it is."
"""

import ast
import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import AfterValidator
from pydantic.fields import FieldInfo

from moediff.config.optimizer import OWN_DEFAULTS
from moediff.config.section import Section
from moediff.data.config import KINDS, DataConfig, kinds_taking
from moediff.families.dit.family import EDM_TIME_SCALE
from moediff.families.unet.config import PUBLISHED_SECTIONS
from moediff.moe.config import OwnRouterConfig
from moediff.recipes.own.config import OwnRecipeConfig
from moediff.recipes.registry import RECIPES, schema_class

PAGE = Path(__file__).with_name("configuration.md")
TABLE = re.compile(r"(<!-- keys: (?P<sections>[\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)

OWN_RECIPE = "your own"
SCHEMAS: dict[str, type[Section]] = {name: schema_class(name) for name in RECIPES} | {
    OWN_RECIPE: OwnRecipeConfig
}
TYPE_NAMES: dict[Any, str] = {bool: "bool", int: "int", float: "float", str: "text", Any: "mapping"}


@dataclass(frozen=True)
class Entry:
    """A key as one recipe has it. In a union, there is one for each member that has the key."""

    key: str
    section: type[Section]
    recipe: str
    kind: str  # The member's tag, or empty.
    values: str
    default: str
    meaning: str


# Reading the schemas


def all_entries() -> list[Entry]:
    return [as_in_a_run(entry) for recipe, schema in SCHEMAS.items() for entry in walk([schema], recipe)]


def walk(
    members: Sequence[type[Section]], recipe: str, prefix: str = "", kind: str = "", unset: Any = None
) -> Iterator[Entry]:
    """The keys of a section, or of a union of them. `unset` is what a config without it gets."""
    tags = [tag_of(member) if len(members) > 1 else ("", "") for member in members]
    for member, (selector, tag) in zip(members, tags, strict=True):
        own_kind = tag or kind
        for name in sorted(member.model_fields, key=lambda name: name != selector):
            field = member.model_fields[name]
            key, values = prefix + name, describe_type(field.annotation, field.metadata)
            default = getattr(unset, name) if isinstance(unset, member) else default_of(field)
            if name == selector:
                values, default = listed(value for _, value in tags), getattr(unset, name, ...)
            inner = dict(sections_in(field.annotation))
            meaning, _, worked_out = docstring(member, name).partition(" Default: ")
            if meaning:
                shown = worked_out.removesuffix(".") or describe_value(default)
                yield Entry(key, member, recipe, own_kind, values, shown, meaning)
            elif not inner:
                raise ValueError(f"{member.__name__}.{name} needs a docstring under it.")
            if inner and key != "controlnet.encoder":  # The adapters' encoders have the same keys.
                yield from walk(list(inner), recipe, key + next(iter(inner.values())), own_kind, default)


def as_in_a_run(entry: Entry) -> Entry:
    """With what validators and recipes add to a field."""
    section, _, name = entry.key.partition(".")
    if entry.key == "recipe":
        return replace(
            entry, values=f"{listed(RECIPES)} or a class's path", default=describe_value("pretrain")
        )
    if (entry.recipe, entry.key) == ("pretrain", "objective.time_scale"):
        return replace(entry, default=describe_value(EDM_TIME_SCALE))
    if entry.section is DataConfig and (kinds := kinds_taking(name)):
        others = [kind for kind in KINDS if kind not in kinds]
        kinds = [kind for kind in kinds if "cache" not in kind]
        limit = f"Not for {listed(others)}." if len(others) < 3 else f"For {listed(kinds)}."
        return replace(entry, meaning=f"{entry.meaning} {limit}")
    if section == "optimizer":
        own = [
            f"`{each}`: {describe_value(keys[name])}" for each, keys in OWN_DEFAULTS.items() if name in keys
        ]
        return replace(entry, default="<br>".join([entry.default, *own]))
    if entry.recipe == "pixel":
        published = [
            f"{describe_value(sections[section][name])} with `{objective}`"
            for objective, sections in PUBLISHED_SECTIONS.items()
            if name in sections.get(section, {})
        ]
        return replace(entry, default=", ".join(published) or entry.default)
    return entry


def sections_in(annotation: Any, joint: str = ".") -> Iterator[tuple[type[Section], str]]:
    """Each with what comes between the key that holds it and its own keys."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation, joint
    joints: dict[Any, str] = {dict: ".NAME.", tuple: "[]."}
    for argument in get_args(annotation):
        yield from sections_in(argument, joints.get(get_origin(annotation), joint))


def tag_of(member: type[Section]) -> tuple[str, str]:
    """The key that selects this member of a union, and its value. Both are empty if it has several."""
    for name, field in member.model_fields.items():
        if get_origin(field.annotation) is Literal and len(choices := get_args(field.annotation)) == 1:
            return name, choices[0]
    return ("router", OWN_RECIPE) if member is OwnRouterConfig else ("", "")


def default_of(field: FieldInfo) -> Any:
    return ... if field.is_required() else field.get_default(call_default_factory=True)


def docstring(section: type[Section], name: str) -> str:
    parents: list[type] = [parent for parent in section.__mro__ if issubclass(parent, Section)]
    return next((found[name] for found in map(own_docstrings, parents) if name in found), "")


@cache
def own_docstrings(section: type) -> dict[str, str]:
    """From the source, since Python does not keep them."""
    (definition,) = ast.parse(inspect.getsource(section)).body
    assert isinstance(definition, ast.ClassDef)
    found: dict[str, str] = {}
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                found[name] = " ".join(text.split())
    return found


# Types and values in words


def describe_type(annotation: Any, constraints: Sequence[Any] = ()) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        inner = FieldInfo.from_annotation(annotation)
        return describe_type(inner.annotation, [*constraints, *inner.metadata])
    if origin in (Union, UnionType):
        choices = (describe_type(each, constraints) for each in arguments if each is not NoneType)
        return " or ".join(dict.fromkeys(choices))
    if origin is Literal:
        return listed(arguments)
    if origin is tuple:
        if arguments[-1] is ...:
            return f"list of {describe_type(arguments[0])}"
        return f"[{', '.join(map(describe_type, arguments))}]"
    if origin is dict:
        return "mapping" if arguments[1] is Any else f"mapping to {describe_type(arguments[1])}"
    if issubclass(annotation, Section):
        return "section"
    for constraint in constraints:
        if isinstance(constraint, AfterValidator):  # It is `name_or_class`.
            return f"{listed(inspect.getclosurevars(constraint.func).nonlocals['names'])} or a class's path"
    return TYPE_NAMES[annotation] + describe_limits(constraints)


def describe_limits(constraints: Sequence[Any]) -> str:
    signs = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤", "multiple_of": "divisible by", "pattern": "matching"}
    limits = [
        f" {sign} {describe_value(getattr(constraint, name))}"
        for name, sign in signs.items()
        for constraint in constraints
        if hasattr(constraint, name)
    ]
    return ",".join(limits)


def describe_value(value: Any) -> str:
    if value is ...:
        return "required"
    if value in (None, "", (), {}):
        return "none"
    match value:
        case bool():
            return str(value).lower()
        case int() | float():
            return f"{value:.15g}".replace("e-0", "e-")
        case tuple():
            return f"[{', '.join(map(describe_value, value))}]"
        case Section():
            return ", ".join(f"`{name}: {getattr(value, name)}`" for name in sorted(value.model_fields_set))
    return f"`{value}`"


def listed(names: Iterable[str]) -> str:
    return ", ".join(name if name == OWN_RECIPE else f"`{name}`" for name in dict.fromkeys(names) if name)


# Writing the tables


def grouped(entries: Iterable[Entry], by: Callable[[Entry], str]) -> dict[str, list[Entry]]:
    groups: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        groups[by(entry)].append(entry)
    return groups


def scope(some: Sequence[Entry], among: Sequence[Entry]) -> str:
    """The recipes or the kinds that set `some` apart, or both if neither is enough."""
    own, every = ({(entry.recipe, entry.kind) for entry in entries} for entries in (some, among))
    if own == every:
        return ""
    recipes, kinds = [entry.recipe for entry in some], [entry.kind for entry in some]
    if own == {(recipe, kind) for recipe, kind in every if recipe in recipes}:
        return listed(recipes)
    if own == {(recipe, kind) for recipe, kind in every if kind in kinds}:
        return listed(kinds)
    return f"{listed(recipes)} with {listed(kinds)}"


def cell(entries: Sequence[Entry], text_of: Callable[[Entry], str], *, has_usual: bool = True) -> str:
    """A line for each variant. With `has_usual`, one that most entries share comes first, unlabelled."""
    variants = grouped(entries, text_of)
    lines: list[str] = []
    for text, some in variants.items():
        if len(variants) == 1 or (has_usual and 2 * len(some) > len(entries)):
            lines.insert(0, text)
        else:
            lines.append(f"{scope(some, entries)}: {text}")
    return "<br>".join(lines)


def table(entries: Sequence[Entry]) -> str:
    keys = grouped(entries, lambda entry: entry.key)
    columns = {
        "Key": [f"`{key}`" for key in keys],
        "Only for": [scope(same, entries) for same in keys.values()],
        "Takes": [cell(same, lambda entry: entry.values) for same in keys.values()],
        "Default": [cell(same, lambda entry: entry.default) for same in keys.values()],
        "Meaning": [cell(same, lambda entry: entry.meaning, has_usual=False) for same in keys.values()],
    }
    rows = zip(*([title, "---", *cells] for title, cells in columns.items() if any(cells)), strict=True)
    recipes = [entry.recipe for entry in entries]
    heading = f"Recipes: {'all' if set(recipes) == set(SCHEMAS) else listed(recipes)}."
    return "\n".join([heading, "", *(f"| {' | '.join(row)} |" for row in rows), ""])


def fill_in(page: str) -> str:
    entries = all_entries()
    placed: set[Entry] = set()

    def fill(match: re.Match[str]) -> str:
        names = match["sections"].split()
        own = [entry for entry in entries if any(each.__name__ in names for each in entry.section.__mro__)]
        if not own:
            raise ValueError(f"No recipe has the section {match['sections']}. Remove its table.")
        placed.update(own)
        return f"{match[1]}\n{table(own)}\n{match[3]}"

    page = TABLE.sub(fill, page)
    if missing := " ".join(sorted({entry.section.__name__ for entry in entries if entry not in placed})):
        raise ValueError(
            f"{PAGE.name} needs a table: add the lines <!-- keys: {missing} --> and <!-- end -->."
        )
    return page


if __name__ == "__main__":
    PAGE.write_text(fill_in(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
