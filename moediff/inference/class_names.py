"""Finding a class by its name or its number."""

from collections.abc import Sequence
from difflib import get_close_matches

from moediff.errors import UserError, either


def find_label(text: str, names: Sequence[str], classes: int) -> int:
    """A whole name wins over a number, and a number over one of a name's synonyms.

    ImageNet's names list synonyms, as in "tench, Tinca tinca".
    """
    found = [label for label, name in enumerate(names) if name == text]
    if not found and text.isdecimal() and int(text) < classes:
        return int(text)
    synonyms = [[part.strip() for part in name.split(",")] for name in names]
    found = found or [label for label, parts in enumerate(synonyms) if text in parts]
    if len(found) > 1:
        choices = either(f"{label} ({names[label]})" for label in found)
        raise UserError(f"Several classes are named {text!r}. Give the number of one: {choices}.")
    if found:
        return found[0]
    cure = f"Give a number up to {classes - 1}"
    if similar := get_close_matches(text, {part for parts in synonyms for part in parts}):
        cure = f"Did you mean {either(map(repr, similar))}?"
    else:
        cure += f", or a name such as {synonyms[0][0]!r}." if names else ", as its classes have no names."
    raise UserError(f"The model has no class named {text!r}. {cure}")
