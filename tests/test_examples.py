"""The code in examples/ is for users to copy, so it may use only moediff's public interface."""

import ast
from pathlib import Path

import pytest

import moediff

EXAMPLES = Path(__file__).parents[1] / "examples"
ALLOWED = {"moediff", *(f"moediff.{name}" for name in moediff.__all__)}
NOT_INSTALLED = ("demos", "tests")  # A copy outside the checkout could not import these.


def private_names(source):
    """The modules and names of this project that `source` uses, other than the public ones."""
    nodes, used, aliases = list(ast.walk(ast.parse(source))), set(), {"moediff"}
    for node in nodes:
        if isinstance(node, ast.Import):
            used |= {each.name for each in node.names}
            aliases |= {each.asname for each in node.names if each.name == "moediff"}
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            used |= {f"{node.module}.{each.name}" for each in node.names}
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in aliases:
            used.add(f"moediff.{node.attr}")
    return {name for name in used - ALLOWED if name.partition(".")[0] in ("moediff", *NOT_INSTALLED)}


@pytest.mark.parametrize(
    "file", sorted(EXAMPLES.rglob("*.py")), ids=lambda file: str(file.relative_to(EXAMPLES))
)
def test_an_example_uses_only_public_names(file):
    assert private_names(file.read_text()) == set()


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("import moediff, torch.nn\nfrom moediff import load_model\nmoediff.Recipe", set()),
        ("import moediff.engine.loop", {"moediff.engine.loop"}),
        ("from moediff import engine", {"moediff.engine"}),
        ("def late():\n    from moediff.errors import either", {"moediff.errors.either"}),
        ("import moediff as md\nmd.engine.loop", {"moediff.engine"}),
        ("from demos.digits import draw", {"demos.digits.draw"}),
    ],
)
def test_each_way_to_reach_an_internal_name_is_noticed(source, found):
    assert private_names(source) == found
