"""From a sample's caption to the features that a text-to-image network is conditioned on."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from moediff.data.config import DataConfig, TextEncoderConfig
from moediff.data.encoders.encodings import T5
from moediff.data.encoders.text import TextEncoder
from moediff.data.formats.cache import CacheSource
from moediff.data.source import Sample, Source, fit_length
from moediff.data.stream import Batch, Example
from moediff.diffusion.objective import Condition
from moediff.distributed.device import default_device
from moediff.errors import UserError
from moediff.families.base.family import Family
from moediff.families.base.text_conditioning import TextConditioning, widened
from moediff.files import located
from moediff.hub import is_pinned_as
from moediff.recipes.training_data.saved_captions import Saved, saved_by_run, take_null_file


class TextSettings(NamedTuple):
    encoder: TextEncoderConfig = TextEncoderConfig()
    prompts: Sequence[str] = ()  # For previews.
    inherited: Saved = Saved()  # From the stored model that the run starts from.
    run: Path | None = None  # The run folder, whose checkpoints hold the features of a resumed run.


def caption_width(network: Family, data: DataConfig) -> int:
    conditioning = cast(TextConditioning, network.conditioning())
    if data.stored_captions and not data.is_cache and conditioning.encoding is not T5:
        raise UserError(f"A {network.class_name} cannot read T5's features. Set data.stored_captions=false.")
    return conditioning.width


class CaptionInputs:
    """`constants` are the features of the null caption and of the prompts.

    Each comes from the run's own checkpoint, or else from the stored model, or else from the cache. The text
    encoder is loaded only for the rest, and for captions that come as text.
    """

    def __init__(
        self, network: Family, source: Source, first: Sample, fingerprint: str, settings: TextSettings
    ) -> None:
        """`first` is any sample of the source, and `fingerprint` is that of the run's data."""
        self.device, self.prompts, caption = default_device(), settings.prompts, first.captions[0]
        self.are_text = isinstance(caption, str)  # Otherwise the source gives stored features.
        cache = source if isinstance(source, CacheSource) else None
        config = cache.text_encoder(settings.encoder) if cache else settings.encoder

        blank = cast(TextConditioning, network.conditioning())
        own = saved_by_run(settings.run, fingerprint) if settings.run else Saved()
        own = own.suiting(blank, config.max_length)
        length = len(own.constants["null_caption"]) if own.constants else config.max_length
        inherited = settings.inherited.suiting(blank, length)
        constants = {**(cache.constants if cache else {}), **inherited.constants, **own.constants}
        if not (config.max_length or constants or isinstance(caption, str)):
            config = config.model_copy(update={"max_length": len(caption["caption"])})

        downscale = source.model.downscale
        self.conditioning = cast(TextConditioning, network.conditioning(config, constants, downscale))
        take_null_file(self.conditioning, inherited, own)
        if cache and config.path != own.config.path:
            self._compare_encoder(cache, settings.encoder)
        self.constants: Mapping[str, Tensor] = self.conditioning.prepare(self.prompts, self.device)
        self.length = len(self.constants["null_caption"])
        filled: dict[str, object] = {"max_length": self.length}
        if self.conditioning.loaded or self.are_text:
            filled["path"] = self.encoder().path
        if config.external:
            filled["external"] = located(config.external)
        if self.are_text:
            filled["fingerprint"] = self.encoder().fingerprint
        else:
            self.conditioning.free_encoder()
        self.config = config.model_copy(update=filled)

    def encoder(self) -> TextEncoder:
        return self.conditioning.encoder(self.device)

    def describe(self) -> str:
        return f"{'captions' if self.are_text else 'stored caption features'} of {self.length} tokens"

    def arrays(self, sample: Sample, bucket_ratio: float, is_dropped: bool) -> Example:
        """What an example needs for `condition`. Loader processes tokenize, and the rank encodes."""
        arrays = {
            "original_size": np.array(sample.original_size, dtype=np.float32),
            "ratio": np.array([bucket_ratio], dtype=np.float32),
            "dropped": np.array(is_dropped),
        }
        if isinstance(caption := sample.captions[0], str):
            return arrays | {"tokens": self.encoder().tokenize(caption)}
        return arrays | fit_length(caption, self.length)

    def condition(self, batch: Batch) -> Condition:
        conditioning, dropped = self.conditioning, batch["dropped"]
        if self.are_text:
            features = self.encoder()(batch["tokens"].cpu().numpy())
        else:
            features = {name: batch[name] for name in conditioning.names}
        features = widened(features)
        null = conditioning.null(features)
        features = {
            name: torch.where(dropped.view(-1, *[1] * (values.dim() - 1)), null[name], values)
            for name, values in features.items()
        }
        features |= conditioning.null_flags(features, dropped)
        size = [side * (conditioning.downscale if "std" in batch else 1) for side in batch["data"].shape[2:]]
        return features | conditioning.sizes(batch["original_size"], batch["ratio"], size)

    def _compare_encoder(self, cache: CacheSource, given: TextEncoderConfig) -> None:
        """If the config names another path and no fingerprint, only the weights can show if they match."""
        made = cache.plan.encoder
        if (
            not (made and made.fingerprint)
            or given.fingerprint
            or is_pinned_as(given.path or made.path, made.path)
        ):
            return
        try:
            self.encoder()  # Loading checks its weights against the cache's fingerprint.
        except UserError as error:
            raise UserError(
                f"{error}\nThe cache {cache.folder} was made with {made.path}. If that is the model's "
                "encoder, set text_encoder.path to it. If not, make a new cache with `moediff cache`."
            ) from error
