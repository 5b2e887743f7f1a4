"""Importing users' classes by dotted path.

Classes that a stored model names must pass `require_trust` first.
"""

import inspect
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic import AfterValidator

from moediff.errors import UserError, summary_with_place


class UntrustedCodeError(UserError):
    """A stored model names classes that the user has not agreed to import."""


def is_dotted(name: str) -> bool:
    return "." in name and all(part.isidentifier() for part in name.split("."))


def name_or_class(*names: str) -> AfterValidator:
    """A validator for a key that takes one of `names` or a class's dotted path. It imports nothing."""

    def check(name: str) -> str:
        if name in names or is_dotted(name):
            return name
        raise ValueError(f"it should be {', '.join(names)} or a path such as my_module.MyClass, not {name!r}")

    return AfterValidator(check)


def search_in(*folders: Path) -> None:
    """Add `folders` to the end of `sys.path`, so that a stray file there cannot shadow a library."""
    for folder in map(str, folders):
        if folder not in sys.path:
            sys.path.append(folder)


def require_trust(
    origin: object, classes: Sequence[str], trust_code: bool, *folders: Path | str | None
) -> None:
    """Refuse a stored model that names `classes`, unless the user trusts it.

    If so, the working folder and `folders` are searched for the classes.
    """
    if not classes:
        return
    if not trust_code:
        raise UntrustedCodeError(
            f"{origin} needs code from outside moediff, and importing that would run it: "
            f"{', '.join(dict.fromkeys(classes))}.\n"
            "If you trust it, add --trust-code (in Python, trust_code=True)."
        )
    search_in(Path.cwd(), *(Path(folder) for folder in folders if folder))


def import_class(key: str, path: str, base: type = object) -> Any:
    if not is_dotted(path):
        raise UserError(f"{key} should be a path such as my_module.MyClass, but is {path!r}.")
    module_name, _, name = path.rpartition(".")
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise UserError(f"{key}: {module_name} imports {error.name}, which is not installed.") from error
        raise UserError(
            f"{key} is {path}, but there is no module {error.name}.\n"
            "Put it in the working folder or beside the config, or install it."
        ) from error
    found = getattr(module, name, None)
    if not isinstance(found, type):
        raise UserError(f"{key} is {path}, but {module.__file__ or module_name} has no class {name}.")
    if not issubclass(found, base):
        raise UserError(
            f"{key} is {path}, which is not a subclass of {base.__module__.partition('.')[0]}'s "
            f"{base.__name__}."
        )
    return found


def instantiate(key: str, found: type, arguments: Mapping[str, Any], *first: Any) -> Any:
    """Construct `found`, and report a failure under `key`, where the config holds the `arguments`."""
    try:
        inspect.signature(found).bind(*first, **arguments)
    except TypeError as error:
        raise UserError(f"{key} do not suit {found.__name__}: {error}.") from error
    try:
        return found(*first, **arguments)
    except Exception as error:  # A value of the wrong kind may fail in any way.
        raise UserError(f"{found.__name__} refuses {key}. {summary_with_place(error)}.") from error


def named_arguments(found: type) -> set[str]:
    """The argument names of a class's constructor, and of the base classes that its `**kwargs` may reach."""
    constructors = (vars(kind)["__init__"] for kind in found.__mro__[:-1] if "__init__" in vars(kind))
    return {name for each in constructors for name in inspect.signature(each).parameters}
