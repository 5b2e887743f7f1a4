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

from moediff.errors import UserError, either, summary_with_place

_SEARCHED: dict[Path, None] = {}  # The folders that `search_in` has been given, in order.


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
    for folder in map(Path.resolve, folders):
        _SEARCHED[folder] = None
        if str(folder) not in sys.path:
            sys.path.append(str(folder))


def code_folders() -> tuple[str, ...]:
    """The searched folders from which a module has been imported. Runs and exports record them."""
    homes: set[Path] = set()
    for name, module in list(sys.modules.items()):
        if "." not in name and name != "moediff" and (spec := getattr(module, "__spec__", None)):
            places = spec.submodule_search_locations or [spec.origin or ""]
            homes.update(Path(place).parent for place in places)
    return tuple(str(folder) for folder in _SEARCHED if folder in homes)


def require_trust(origin: object, classes: Sequence[str], trust_code: bool, *folders: Path | str) -> None:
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
    search_in(Path.cwd(), *map(Path, folders))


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
            f"Install it, or put it in {either(_SEARCHED) if _SEARCHED else 'a folder on PYTHONPATH'}."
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
