"""The one way to start from stored weights. Every recipe's `init_from` and `base` go through `start`.

The stored model brings its architecture, objective, encoders and sampling settings along, and the keys that
the config gives replace them.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from torch import Tensor

from moediff.checkpoint.reader import RangeReader, readable_checkpoints
from moediff.config.loading import as_override
from moediff.data.config import TextEncoderConfig
from moediff.errors import UserError
from moediff.families.base.family import Family
from moediff.families.base.stored import StoredModel, Usage, WeightsName
from moediff.files import user_path
from moediff.hub import is_pinned_as
from moediff.inference.loading import OpenOptions, described_model, open_model
from moediff.recipes.hub_commits import with_encoder_commits, with_model_commits
from moediff.recipes.inheriting import (
    Sections,
    given_keys,
    inherited_by_new_run,
    inherited_from_base,
    inherited_network,
    require_family,
    with_model,
    with_usage,
)
from moediff.recipes.training_data.captions import TextSettings
from moediff.recipes.training_data.data import TrainingData
from moediff.recipes.training_data.saved_captions import Saved

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    config: Any  # With every inherited key and default filled in.
    network: Family
    stored: StoredModel | None = None  # What the settings were inherited from.
    # Opens the model that has the initial weights. A resumed run never calls it.
    open_weights: Callable[[], StoredModel] | None = None
    sets_classes: bool = False  # Whether the user has given `model.num_classes`.
    chooses_vae: bool = False  # Whether the VAE is the user's choice, and not the stored model's.

    @property
    def constants(self) -> Mapping[str, Tensor]:
        """The stored model's null caption and prompts, unless the run has another text encoder."""
        if self.stored is None or hasattr(self.config, "base"):
            return self.stored.constants if self.stored else {}
        old, new = self.stored.usage.text_encoder, self.config.text_encoder
        is_same = old and new and is_pinned_as(new.path, old.path) and old.null_caption == new.null_caption
        return self.stored.constants if is_same else {}

    def open_data(self) -> TrainingData:
        config, text = self.config, None
        if self.network.condition == "text":
            default = TextEncoderConfig()
            inherited = Saved(self.constants, (self.stored and self.stored.usage.text_encoder) or default)
            run = user_path(config.output_dir)
            text = TextSettings(config.text_encoder or default, config.sample.prompts, inherited, run)
        vae = getattr(config, "vae", None)
        opened = partial(TrainingData, self.network, config.data, vae, text, chooses_vae=self.chooses_vae)
        return _as_the_run_began(opened, config) if config.data.buckets and text is None else opened()

    def with_classes(self, count: int) -> "Start":
        """Take the number of classes from the data. This is for a network whose weights are all trained."""
        if self.network.num_classes in (0, count):
            return self
        if self.sets_classes:
            raise UserError(
                f"model.num_classes is {self.network.num_classes}, but the data have {count} classes. "
                f"Set it to {count}, or leave it out."
            )
        if not self.config.model:  # The model is a recipe's own.
            return replace(self, network=self.network.with_arguments(num_classes=count))
        settings = self.network.settings.model_copy(update={"num_classes": count})
        network = self.network.from_settings(settings)
        return replace(self, config=with_model(self.config, network, settings), network=network)

    def initial_weights(self, class_names: Sequence[str] | None = None) -> RangeReader:
        config = self.config
        if hasattr(config, "base") and self.stored:
            return self.stored.read
        if self.open_weights is None:
            return self.network.initial_weights(config.seed)
        stored = self.open_weights()
        require_family(stored, type(self.network))
        logger.info("Starting from the %s weights of %s.", stored.weights, stored.origin)
        _warn_of_other_training(stored.usage, config)
        return self.network.warm_start(stored, config.seed, class_names)


def start(
    config: Any, trust_code: bool = False, changed_defaults: Sections | None = None, own: Family | None = None
) -> Start:
    """`changed_defaults` are the keys in which the recipe differs from its base, by section.

    `own` is the network of a user's recipe that builds its model itself.
    """
    config = with_model_commits(config)
    if hasattr(config, "base"):
        return _from_base(config, trust_code, changed_defaults or {})

    @cache
    def open_weights() -> StoredModel:
        return open_start("init_from", config.init_from, config.init_weights, trust_code)

    stored, is_resumed = None, False
    if hasattr(config, "objective") and not config.takes_weights_alone:
        stored, is_resumed = _source_of_settings(config, open_weights, trust_code)
    given, network = given_keys(config, "model"), own
    if config.init_from and stored is None and own is None and not given.keys() & {"preset", "hidden_size"}:
        logger.warning(
            "With a `model` section, init_from gives only the weights, and this section describes a DiT-XL. "
            "To inherit the keys that it leaves out, set recipe=denoise."
        )
    if network is None:
        network, settings = inherited_network(config, given, stored, is_resumed)
        config = with_model(config, network, settings)
    chooses_vae = not (stored and stored.usage.vae) or "path" in given_keys(config, "vae")
    if hasattr(config, "objective"):
        config = with_encoder_commits(with_usage(config, inherited_by_new_run(config, network, stored)))
    weights = open_weights if config.init_from else None
    return Start(config, network, stored, weights, "num_classes" in given, chooses_vae)


def open_start(key: str, source: str, weights: WeightsName | None, trust_code: bool) -> StoredModel:
    """`key` is where the config names the `source`."""
    try:
        return open_model(source, weights, OpenOptions(trust_code=trust_code))
    except UserError as error:
        raise UserError(f"{key}: {error}") from error


def _as_the_run_began(opened: Callable[..., TrainingData], config: Any) -> TrainingData:
    """Earlier releases gave a DiT one bucket despite `data.buckets`, and such a run must still resume."""
    newest = next(readable_checkpoints(user_path(config.output_dir)), None)
    if newest is None or not newest.run.config.get("data", {}).get("buckets"):
        return opened()
    with suppress(UserError):  # That run's cache has one bucket too, and is refused here.
        if (data := opened()).fingerprint == newest.run.data_fingerprint:
            return data
    with suppress(UserError):
        if (data := opened(one_size=True)).fingerprint == newest.run.data_fingerprint:
            logger.warning("This run began with one bucket, and keeps it. A new run would get several.")
            return data
    return opened()


def _source_of_settings(
    config: Any, open_weights: Callable[[], StoredModel], trust_code: bool
) -> tuple[StoredModel | None, bool]:
    """The model to inherit settings from, and whether that is the run's own checkpoint.

    A run that has a checkpoint no longer needs the model that it started from.
    """
    newest = next(readable_checkpoints(user_path(config.output_dir)), None)
    has_begun = newest is not None and newest.run.config.get("recipe") == config.recipe
    if not (has_begun and config.resumes_own_settings):
        try:
            return (open_weights() if config.init_from else None), False
        except UserError:
            if not has_begun:
                raise
    assert newest is not None
    return described_model(newest, None, trust_code), True


def _from_base(config: Any, trust_code: bool, changed_defaults: Sections) -> Start:
    base = open_start("base.path", config.base.path, config.base.weights, trust_code)
    if config.base.checksum not in (None, base.checksum):
        raise UserError(
            f"{base.origin} has the checksum {base.checksum}, but base.checksum is "
            f"{config.base.checksum}.\nGive the path of the right model."
        )
    inherited = inherited_from_base(config, base, changed_defaults)
    identity = {"path": base.origin, "weights": base.weights, "checksum": base.checksum}
    config = config.model_copy(update={"base": config.base.model_copy(update=identity)})
    return Start(with_encoder_commits(with_usage(config, inherited)), base.network, base)


def _warn_of_other_training(before: Usage, config: Any) -> None:
    if not hasattr(config, "objective"):
        return
    if (was := before.objective.kind) != (now := config.objective.kind):
        logger.warning("They were trained with objective.kind=%s, and must now learn %s.", was, now)
    elif before.objective != config.objective:
        logger.info("They were trained for another objective: %s", before.objective)
    if before.vae and getattr(config, "vae", None):
        for key in "scaling", "latents_mean", "latents_std":
            if (value := getattr(before.vae, key)) not in (None, getattr(config.vae, key)):
                hint = as_override(f"vae.{key}", value)
                logger.warning("They were trained on latents of another %s. To keep it, set %s", key, hint)
