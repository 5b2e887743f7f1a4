"""From a YAML file and `key=value` overrides to a validated config, and back."""

import json
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from moediff.config.schema import ALTERNATIVES
from moediff.config.section import Section, SectionT, schema_keys, validate
from moediff.config.yaml_reading import check_references, filled_in, load_yaml
from moediff.errors import UserError
from moediff.files import MAX_NESTING, check_nesting, find_settings_file, read_settings_text, too_deep

# Keys with these names hold paths, also in sections whose names the user chooses.
PATH_NAMES = ("path", "subfolder", "init_from", "init_name")


def load_config(schema: type[SectionT], name: str, overrides: Sequence[str] = ()) -> SectionT:
    """Read the file, or bundled config, `name`. Overrides apply before `${a.b}` is resolved."""
    _, values = read_yaml(name)
    return validate(schema, resolve(schema, values, overrides))


def read_yaml(name: str) -> tuple[Path, dict[str, Any]]:
    """The path of the file or bundled config `name`, and its values before any `${a.b}` is resolved."""
    path = find_settings_file(name, "configs", ".yaml")
    return path, _parse(path)


def resolve(schema: type[Section], values: dict[str, Any], overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Apply the overrides, and then fill in each `${a.b}`."""
    with _explain_omegaconf_errors("The config"):
        check_references([values, overrides])
        config = OmegaConf.create(values)
        for override in overrides:
            _apply(config, override, schema)
        return filled_in(config)


def as_literal(values: Any) -> Any:
    """Escape `values`, so that `resolve` returns them unchanged."""
    if isinstance(values, dict):
        return {key: as_literal(value) for key, value in values.items()}
    if isinstance(values, list | tuple):
        return list(map(as_literal, values))
    if not isinstance(values, str):
        return values
    if re.fullmatch(r"\\*\?\?\?", values):  # OmegaConf's mark for a missing value.
        return f"\\{values}"
    return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", values)


def as_override(key: str, value: object) -> str:
    """A shell-quoted `key=value` that an error message can offer for pasting."""
    literal = as_literal(str(value) if isinstance(value, Path) else value)
    if isinstance(literal, str):  # Keys that hold text take it as it is.
        return shlex.quote(f"{key}={literal}")
    written = json.dumps(literal, ensure_ascii=False)
    text = "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in written)
    return shlex.quote(f"{key}={text}")


def dump_config(config: Section) -> str:
    """YAML that `load_config` reads back as the same config."""
    return OmegaConf.to_yaml(as_literal(config.model_dump(mode="json")))


@contextmanager
def _explain_omegaconf_errors(source: object) -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key or source}: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise too_deep(source) from None


def _space_hint(text: str) -> str:
    """A hint about no-break spaces, which come with text copied from the web.

    They are invisible, and YAML reads them as letters.
    """
    before, found, _ = text.partition("\N{NO-BREAK SPACE}")
    line = before.count("\n") + 1
    return f" Line {line} has a no-break space; replace it with a plain one." if found else ""


def _parse(path: Path) -> dict[str, Any]:
    text = read_settings_text(path)
    try:
        values = load_yaml(text, path)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        raise UserError(f"{path}{line} is not valid YAML: {error.problem}.{_space_hint(text)}") from None
    except UserError:
        raise
    except (yaml.YAMLError, ValueError) as error:  # A number with thousands of digits raises ValueError.
        raise UserError(f"{path} is not valid YAML: {str(error).splitlines()[0]}.") from None
    if not isinstance(values, dict):
        raise UserError(
            f"{path} should hold `key: value` lines, as the bundled configs do.{_space_hint(text)}"
        )
    check_nesting(values, path)  # With aliases, the values can nest deeper than the text does.
    return values


def _apply(config: DictConfig, override: str, schema: type[Section]) -> None:
    key, equals, text = override.partition("=")
    if not (key and equals):
        raise UserError(f"Cannot read the override {override!r}. Write key=value, such as train.steps=100.")
    if key.count(".") >= MAX_NESTING:
        raise too_deep(f"The override {key[:40]}…")
    for pair in ALTERNATIVES:
        if key in pair and text != "null":
            section, _, other = pair[1 - pair.index(key)].partition(".")
            if isinstance(config.get(section), DictConfig) and other in config[section].keys():  # noqa: SIM118
                del config[section][other]
    # Read as YAML, a path such as `007` or `a #1` would turn into another one.
    is_path = key.rpartition(".")[2] in PATH_NAMES and not text.startswith(("{", "["))
    if (is_path or schema_keys(schema).get(key) in (str, str | None)) and text != "null":
        OmegaConf.update(config, key, text)
        return
    try:
        OmegaConf.update(config, key, load_yaml(text, f"The override of {key}"))
    except UserError:
        raise
    except (yaml.YAMLError, ValueError, TypeError):
        raise UserError(
            f"Cannot apply the override {override[:200]!r}. Check its key, brackets and quotes."
        ) from None
