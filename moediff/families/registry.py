"""Finding a family: by its name in a config, or by the class that a stored model names.

Each module `families/NAME.py` or `families/NAME/family.py` defines the family NAME, and is found by scanning
this folder.
"""

import inspect
import pkgutil
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from moediff.config.dotted import import_class, is_dotted, require_trust
from moediff.errors import UserError, either
from moediff.families.base import recipe_model
from moediff.families.base.built_in import BuiltInFamily
from moediff.families.base.family import Family


@cache
def built_in_families() -> dict[str, type[BuiltInFamily]]:
    families = {}
    for _, name, is_package in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if name not in ("base", "registry"):
            module = import_module(f"{__package__}.{name}" + ".family" * is_package)
            (families[name],) = (
                member
                for _, member in inspect.getmembers(module, inspect.isclass)
                if issubclass(member, BuiltInFamily) and member.__module__ == module.__name__
            )
    return families


def find_family(name: str) -> type[Family]:
    """The family that `model.family` names. A user's class is imported."""
    if is_dotted(name):
        found = import_class("model.family", name, Family)
        if missing := sorted(found.__abstractmethods__):
            raise UserError(f"{name} needs {' and '.join(missing)}.")
        return found
    if name not in built_in_families():
        choices = either([*built_in_families(), "a path such as my_module.MyFamily"])
        raise UserError(f"model.family should be {choices}, but is {name!r}.")
    return built_in_families()[name]


def family_name(network: Family) -> str:
    """The reverse of `find_family`."""
    names = {family: name for name, family in built_in_families().items()}
    return names.get(type(network), network.class_name)  # type: ignore[arg-type]


def built_in_network(class_name: str, architecture: Mapping[str, Any]) -> BuiltInFamily:
    """This imports no class of the user's, but building the result may."""
    homes = {name: family for family in built_in_families().values() for name in family.classes}
    if class_name not in homes:
        raise UserError(f"moediff does not know the model {class_name}, only {either(homes)}.")
    return homes[class_name](class_name, architecture)


def stored_network(
    class_name: str,
    architecture: Mapping[str, Any],
    origin: object,
    trust_code: bool,
    *folders: Path | str,
) -> Family:
    """The network that a file describes.

    The user's classes that it names are also looked for in `folders`.
    """
    network: Family
    if class_name.endswith(recipe_model.SUFFIX):
        network = recipe_model.RecipeModel(class_name, architecture)
    elif is_dotted(class_name):
        require_trust(origin, [class_name], trust_code, *folders)
        return find_family(class_name)(class_name, architecture)
    else:
        network = built_in_network(class_name, architecture)
    require_trust(origin, network.own_classes, trust_code, *folders)
    return network
