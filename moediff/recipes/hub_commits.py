"""A run records the commit of each model that it takes from the Hub, and keeps it when the branch moves."""

import logging
import os
from contextlib import suppress
from typing import Any

from moediff.checkpoint.reader import readable_checkpoints
from moediff.errors import UserError
from moediff.files import user_path
from moediff.hub import is_hub_name, is_pinned_as, open_repository

logger = logging.getLogger(__name__)


def with_model_commits(config: Any) -> Any:
    """Give `init_from` and `base.path` the commits that the run began with."""
    if is_hub_name(source := config.init_from):
        if recorded := _recorded_config(config):
            source = _kept("init_from", source, recorded.get("init_from"))
        else:
            with suppress(UserError):  # It is reported when the model is opened, which `plan` may never do.
                source = open_repository(source).origin
        config = config.model_copy(update={"init_from": source})
    return _with_recorded_path(config, "base")


def with_encoder_commits(config: Any) -> Any:
    """Give a resumed run's encoders their commits. A new run records them as it loads the encoders."""
    return _with_recorded_path(_with_recorded_path(config, "vae"), "text_encoder")


def _recorded_config(config: Any) -> dict[str, Any]:
    newest = next(readable_checkpoints(user_path(config.output_dir)), None)
    return newest.run.config if newest else {}


def _with_recorded_path(config: Any, name: str) -> Any:
    section = getattr(config, name, None)
    if not (section and section.path) or os.path.lexists(user_path(section.path)):
        return config
    path = _kept(f"{name}.path", section.path, (_recorded_config(config).get(name) or {}).get("path"))
    if path == section.path:
        return config
    return config.model_copy(update={name: section.model_copy(update={"path": path})})


def _kept(key: str, given: str, recorded: str | None) -> str:
    if recorded is None or given == recorded or not is_pinned_as(given, recorded):
        return given
    logger.info("%s stays at %s, the commit that the run began with.", key, recorded)
    return recorded
