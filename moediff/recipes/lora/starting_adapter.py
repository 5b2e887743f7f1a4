"""The adapter that `init_from` names, which a LoRA run trains further."""

from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

from moediff.adapters.lora.settings import LoraSettings
from moediff.adapters.lora.stored import StoredAdapter
from moediff.adapters.lora.targets import Target
from moediff.checkpoint.reader import RangeReader, readable_checkpoints
from moediff.config.section import validate
from moediff.errors import UserError
from moediff.families.base.family import Family
from moediff.families.base.stored import StoredModel
from moediff.files import user_path
from moediff.inference.stored_adapter import open_adapter, warn_of_other_base
from moediff.recipes.inheriting import given_keys


class StartingAdapter:
    """A run that has a checkpoint never opens the adapter again, so its files may be deleted."""

    def __init__(self, config: Any, network: Family, base: StoredModel | None = None) -> None:
        """`base` is compared with the one that the adapter records, which reads all its weights."""
        self._config, self._network, self._base = config, network, base

    @cached_property
    def settings(self) -> LoraSettings:
        """The `lora` section, with the keys that the user has left out taken from the adapter."""
        config, given = self._config, given_keys(self._config, "lora")
        newest = next(readable_checkpoints(user_path(config.output_dir)), None)
        if newest and newest.run.config.get("recipe") == config.recipe:
            return validate(LoraSettings, newest.run.config["lora"] | given)
        return self._adapter.settings_for(self._network.build(), {"init": config.lora.init} | given)

    def weights(self, fresh: RangeReader, targets: Sequence[Target]) -> RangeReader:
        """`fresh` has the weights with which the run would begin without `init_from`."""
        continued = cache(lambda: self._adapter.weights(fresh, targets, self.settings))
        return lambda name, start, stop: (continued() if ".lora_" in name else fresh)(name, start, stop)

    @cached_property
    def _adapter(self) -> StoredAdapter:
        config = self._config
        try:
            adapter, notes = open_adapter(config.init_from, self._network, config.init_weights)
        except UserError as error:
            raise UserError(f"init_from: {error}") from error
        if (notes.sample or {}).get("solver") == "lcm" and config.recipe == "lora":
            raise UserError(
                f"init_from {adapter.origin} is a consistency model's adapter, and the denoising loss would "
                "undo its distillation.\nTo distil it further, set recipe=lcm_lora."
            )
        if self._base:
            warn_of_other_base(adapter, notes, self._base)
        return adapter
