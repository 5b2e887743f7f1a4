"""What recipes share that start from a stored model, whose sections lie under the user's keys."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from moediff.config.schema import RunConfig
from moediff.config.section import validate
from moediff.errors import UserError
from moediff.families.base.stored import StoredModel, Usage, WeightsName
from moediff.inference.loading import open_model


def open_start(key: str, source: str, weights: WeightsName | None) -> StoredModel:
    """`key` is where the config names the `source`."""
    try:
        return open_model(source, weights)
    except UserError as error:
        raise UserError(f"{key}: {error}") from error


def given_keys(config: RunConfig, section: str) -> dict[str, Any]:
    """Those that the user has written, and no default."""
    given = getattr(config, section)
    if isinstance(given, BaseModel):
        return given.model_dump(exclude_unset=True)
    if not isinstance(given, Mapping | None):
        raise UserError(f"{section} is a section and takes keys, not the value {given!r}.")
    return dict(given or {})


def under_given_keys(inherited: Mapping[str, Mapping[str, Any] | None], config: RunConfig) -> Usage:
    """A section that is `None` stays absent, unless the user has written in it."""
    sections = {}
    for name, section in inherited.items():
        given = given_keys(config, name)
        sections[name] = None if section is None and not given else {**(section or {}), **given}
    return validate(Usage, sections)
