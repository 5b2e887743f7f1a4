"""How a network is conditioned on a caption. Prompts are read as in diffusers' own pipelines."""

import gc
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moediff.data.config import TextEncoderConfig
from moediff.data.encoders.encodings import T5, TWO_CLIPS, Encoding
from moediff.data.encoders.null_caption import read_null_caption
from moediff.data.encoders.text import TextEncoder
from moediff.data.shapes import Shape
from moediff.diffusion.config import SampleConfig
from moediff.diffusion.objective import Condition
from moediff.errors import UserError
from moediff.families.base.conditioning import Forward, Prediction


class TextConditioning(ABC):
    """`constants` hold the encoded null caption and known prompts.

    The text encoder is loaded only for others.
    """

    has_null = True
    encoding: Encoding
    names: tuple[str, ...]  # The names of the tensors that the encoder makes from a caption.

    def __init__(
        self,
        architecture: Mapping[str, Any],
        config: TextEncoderConfig | None,
        constants: Mapping[str, Tensor] | None,
        downscale: int,
    ) -> None:
        """`downscale` is the VAE's factor, needed as micro-conditions and SDXL's time ids count pixels."""
        config, constants = config or TextEncoderConfig(), constants or {}
        self.architecture, self.config, self.downscale = architecture, config, downscale
        self.width = self.caption_width()
        self.constants = dict(constants)
        self.loaded: TextEncoder | None = None
        if "null_caption" in constants and config.max_length not in (None, len(constants["null_caption"])):
            self.constants = {}  # They were made for another length.
        # A stored model already has that file's content among its constants.
        if config.null_caption and not self.constants:
            self.read_null(config.null_caption)
        if "null_caption" in self.constants:
            self.config = config.model_copy(update={"max_length": len(self.constants["null_caption"])})

    @abstractmethod
    def caption_width(self) -> int: ...

    @abstractmethod
    def arguments(self, condition: Condition) -> dict[str, Any]:
        """The network's arguments other than the sample, the timestep and the caption."""

    def sizes(self, original: Tensor, ratio: Tensor, size: Sequence[int]) -> Condition:
        """The size conditions for images that were `original` [B, 2] and are cropped to `size`."""
        return {}

    def null_flags(self, features: Condition, dropped: Tensor) -> Condition:
        """For a network that must know which samples have no caption. `dropped` is boolean [B]."""
        return {}

    def tidy(self, prompt: str) -> str:
        return prompt

    def encoder(self, device: torch.device) -> TextEncoder:
        if self.loaded is None or self.loaded.device.type != device.type:
            if self.config.path is None:
                raise UserError(
                    "This needs a text encoder, and the model names none. "
                    "Set text_encoder.path, or give --text-encoder."
                )
            loaded = TextEncoder(self.encoding, self.config, device)
            if loaded.width != self.width:
                raise UserError(
                    f"The text encoder {self.config.path} makes features of width {loaded.width}, but the "
                    f"model reads {self.width}. Name its own encoder, or set model.caption_channels to match."
                )
            self.loaded = loaded
        return self.loaded

    def free_encoder(self) -> None:
        if self.loaded is not None:
            self.loaded = None
            gc.collect()  # Loading may leave cycles that hold the weights.
            torch.cuda.empty_cache()

    def prepare(self, prompts: Sequence[str], device: torch.device) -> dict[str, Tensor]:
        """Encode the null caption and `prompts`, and return them as constants, so that no encoder is needed
        later.
        """
        self._null(device)
        for prompt in prompts:
            self._keep(self._prefix(prompt), self._features(prompt, device))
        prefixes = ("null_", *map(self._prefix, prompts))
        return {name: values for name, values in self.constants.items() if name.startswith(prefixes)}

    def has_encoded(self, prompts: Sequence[str]) -> bool:
        """Whether `constants` hold the null caption and all `prompts`."""
        prefixes = ("null_", *map(self._prefix, prompts))
        return all(f"{prefix}caption" in self.constants for prefix in prefixes)

    def prompts(self, settings: SampleConfig) -> Sequence[str]:
        if not settings.prompts:
            raise UserError("This model is conditioned on captions. Give --prompt, or set sample.prompts.")
        return settings.prompts

    def encode(self, prompts: Sequence[str], shape: Shape, device: torch.device) -> Condition:
        rows = {prompt: self._features(prompt, device) for prompt in prompts}
        features = {
            name: torch.stack([rows[prompt][name].to(device) for prompt in prompts]) for name in self.names
        }
        size = [side * self.downscale for side in shape[1:]]
        sizes = torch.tensor([size] * len(prompts), dtype=torch.float32, device=device)
        return features | self.sizes(sizes, sizes[:, :1] / sizes[:, 1:], size)

    def null(self, condition: Condition) -> Condition:
        null = self._null(condition["caption"].device)
        return condition | {name: null[name].to(condition[name]).expand_as(condition[name]) for name in null}

    def predict(self, model: Forward, x: Tensor, t: Tensor, condition: Condition) -> Prediction:
        output = model(x, timestep=t, encoder_hidden_states=condition["caption"], **self.arguments(condition))
        return Prediction.of(output)

    def placeholder(self, caption_tokens: int, device: torch.device) -> Condition:
        """Zeros in the shape of one sample's condition, for tracing the network without its encoder."""
        zeros = partial(torch.zeros, device=device)
        features = {"caption": zeros(1, caption_tokens, self.width), "mask": zeros(1, caption_tokens)}
        return features | self.sizes(zeros(1, 2), zeros(1, 1), (1, 1))

    def _null(self, device: torch.device) -> Condition:
        if "null_caption" not in self.constants:
            if self.config.path is None and self.encoding is T5:
                raise UserError(
                    "There is no null caption. Set text_encoder.path to the T5 that makes it (--text-encoder "
                    "when sampling), or text_encoder.null_caption to a file that holds it."
                )
            empty = self._run("", device)
            # SDXL was trained with zeros in place of a dropped caption.
            is_zero = self.encoder(device).pipeline_settings.get("force_zeros_for_empty_prompt", True)
            if self.encoding is TWO_CLIPS and is_zero:
                empty = {name: torch.zeros_like(values) for name, values in empty.items()}
            self._keep("null_", empty)
        return {name: self.constants[f"null_{name}"] for name in self.names}

    def _features(self, prompt: str, device: torch.device) -> Condition:
        if (prefix := self._prefix(prompt)) + "caption" in self.constants:
            return {name: self.constants[prefix + name] for name in self.names}
        return self._run(self.tidy(prompt), device)

    def _run(self, text: str, device: torch.device) -> Condition:
        encoder = self.encoder(device)
        return {
            name: values[0] for name, values in widened(encoder(np.array([encoder.tokenize(text)]))).items()
        }

    def _keep(self, prefix: str, features: Condition) -> None:
        self.constants |= {prefix + name: values.cpu() for name, values in features.items()}

    def _prefix(self, prompt: str) -> str:
        return f"prompt_{hashlib.sha256(json.dumps(self.tidy(prompt)).encode()).hexdigest()[:16]}_"

    def read_null(self, path: str) -> None:
        if self.encoding is not T5:
            raise UserError("text_encoder.null_caption is for PixArt. Remove it.")
        null = read_null_caption(path)
        length, width = null["caption"].shape
        if width != self.width or self.config.max_length not in (None, length):
            raise UserError(
                f"{path} holds {length} tokens of width {width}, but the model reads width {self.width}, and "
                f"text_encoder.max_length is {self.config.max_length}. Give the null caption of this model."
            )
        self._keep("null_", null)


def widened(features: Condition) -> Condition:
    """The features in fp32, as networks take them."""
    return {
        name: values.float() if values.is_floating_point() else values for name, values in features.items()
    }
