"""Reading YAML and `${a.b}` as OmegaConf does, but with size limits and without octal or base-60 numbers."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from unittest.mock import patch

import yaml
from omegaconf import DictConfig, ListConfig
from omegaconf._yaml import get_yaml_loader
from omegaconf.grammar_visitor import GrammarVisitor

from moediff.errors import UserError
from moediff.files import MAX_NESTING, MAX_SETTINGS_BYTES, too_deep

MAX_VALUES = 10_000
MAX_REFERENCES = 2_000
TOO_LARGE = (
    f"The config is too large once each ${{...}} is filled in. The limits are {MAX_REFERENCES:,} references, "
    f"{MAX_VALUES:,} values and 1 MiB of text."
)

_is_first_release = ContextVar("is_first_release", default=False)


@contextmanager
def as_first_release() -> Iterator[None]:
    """Read configs as the first release did, for the runs that it began."""
    token = _is_first_release.set(True)
    try:
        yield
    finally:
        _is_first_release.reset(token)


def reads_as_first_release() -> bool:
    return _is_first_release.get()


def load_yaml(text: str, origin: object) -> Any:
    depth = 0
    # Count the depth on events, since building nodes would recurse.
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_NESTING:
            raise too_deep(origin)
    loader = get_yaml_loader(max_yaml_expanded_nodes=2 * MAX_VALUES)  # Keys count as nodes too.
    if not reads_as_first_release():
        loader.add_constructor("tag:yaml.org,2002:int", _decimal)
        loader.add_constructor("tag:yaml.org,2002:float", _not_base_60)
    return yaml.load(text, loader)


def _decimal(loader: Any, node: yaml.ScalarNode) -> int | str:
    """YAML 1.1 reads 010 as 8, and 1:30 as 90."""
    if re.fullmatch(r"[-+]?0[0-9_]+", node.value):
        return int(node.value.replace("_", ""))
    return node.value if ":" in node.value else loader.construct_yaml_int(node)


def _not_base_60(loader: Any, node: yaml.ScalarNode) -> float | str:
    return node.value if ":" in node.value else loader.construct_yaml_float(node)


def check_references(values: object) -> None:
    """Count the `${a.b}` references before OmegaConf parses them, which is slow."""
    if len(re.findall(r"(?<!\\)\$\{", str(values))) > MAX_REFERENCES:
        raise UserError(TOO_LARGE)


def filled_in(config: DictConfig) -> dict[str, Any]:
    """Resolve `config` into plain values, within limits. OmegaConf sets none on what references expand to."""
    references = characters = values = 0
    visit = GrammarVisitor.visitInterpolation

    def is_over() -> bool:
        return references > MAX_REFERENCES or characters > MAX_SETTINGS_BYTES or values > MAX_VALUES

    def counted(visitor: GrammarVisitor, context: Any) -> Any:
        nonlocal references, characters
        result = visit(visitor, context)
        references, characters = references + 1, characters + len(str(result))
        if is_over():
            raise UserError(TOO_LARGE)
        return result

    def plain(value: Any, depth: int) -> Any:
        nonlocal values
        values += 1
        if is_over():
            raise UserError(TOO_LARGE)
        if depth > MAX_NESTING:
            raise too_deep("The config")
        if isinstance(value, DictConfig):
            return {key: plain(value[key], depth + 1) for key in value}
        return [plain(each, depth + 1) for each in value] if isinstance(value, ListConfig) else value

    try:
        with patch.object(GrammarVisitor, "visitInterpolation", counted):
            return plain(config, 0)
    except Exception:
        if is_over():  # OmegaConf has wrapped our error in one of its own.
            raise UserError(TOO_LARGE) from None
        raise
