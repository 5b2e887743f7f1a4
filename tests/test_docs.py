"""The configuration reference agrees with the schema, and the manual's links lead somewhere."""

import re
from collections import Counter
from pathlib import Path

import pytest

from docs.generate_reference import PAGE, TABLE, fill_in, walk
from moediff.config.section import Section, schema_keys
from moediff.recipes.own.config import OwnRecipeConfig
from moediff.recipes.registry import RECIPES, schema_class

ROOT = Path(__file__).parents[1]
SCHEMAS = {recipe: schema_class(recipe) for recipe in RECIPES} | {"your own": OwnRecipeConfig}


class Undescribed(Section):
    width: int = 1


def test_the_reference_is_what_the_generator_writes():
    page = PAGE.read_text()
    assert page == fill_in(page), "Run `make docs`."


@pytest.mark.parametrize("recipe", SCHEMAS)
def test_the_reference_describes_every_key_of_a_recipe(recipe):
    described = set()
    for table in TABLE.finditer(PAGE.read_text()):
        recipes = re.search(r"^Recipes: (.*)\.$", table[0], re.MULTILINE)[1].replace("`", "").split(", ")
        if recipes == ["all"] or recipe in recipes:
            rows = re.findall(r"^\| `(\S+)` \|.*\| [^|]+\. \|$", table[0], re.MULTILINE)
            described |= {key.replace(".NAME.", ".").replace("[]", "") for key in rows}
    keys = {key.replace("controlnet.encoder.", "adapters.encoder.") for key in schema_keys(SCHEMAS[recipe])}
    sections = {key.rpartition(".")[0] for key in keys}
    assert keys - sections - described == set()


def test_a_key_without_a_docstring_is_refused():
    with pytest.raises(ValueError, match=r"Undescribed\.width needs a docstring"):
        list(walk([Undescribed], "pretrain"))


def test_a_section_without_a_table_is_refused():
    with pytest.raises(ValueError, match="keys: VaeConfig"):
        fill_in(PAGE.read_text().replace("<!-- keys: VaeConfig -->", ""))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them: a repeated heading gets a number."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    counts = Counter(re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)
    return {f"{name}-{n}" if n else name for name, count in counts.items() for n in range(count)}


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda p: p.name
)
def test_relative_links_and_their_anchors_exist(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []
