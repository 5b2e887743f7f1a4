"""How PixArt, Stable Diffusion and SDXL are told a caption. Prompts are read as in the stock pipelines."""

import gc
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moediff.data.source import Shape
from moediff.data.text.config import TextEncoderConfig
from moediff.data.text.encoder import EncoderKind, TextEncoder
from moediff.data.text.null_caption import read_null_caption
from moediff.diffusion.config import SampleConfig
from moediff.diffusion.objective import Condition
from moediff.errors import UserError
from moediff.families.base.conditioning import Forward, Prediction
from moediff.families.base.family import Network
from moediff.families.pixart.config import has_micro_conditions
from moediff.moe.context import RoutingContext


class TextConditioning(ABC):
    """`constants` hold the null caption and known prompts. The encoder is loaded only for what they lack."""

    has_null = True
    kind: EncoderKind
    names: tuple[str, ...]  # Of what the encoder makes of a caption.

    def __init__(
        self, network: Network, config: TextEncoderConfig, constants: Mapping[str, Tensor], downscale: int
    ) -> None:
        self.architecture, self.config, self.downscale = network.architecture, config, downscale
        self.width = self.caption_width()
        self.constants = dict(constants)
        self.loaded: TextEncoder | None = None
        if "null_caption" in constants and config.max_length not in (None, len(constants["null_caption"])):
            self.constants = {}  # They were made for another length.
        if config.null_caption and not self.constants:  # A stored model has what that file held.
            self.read_null(config.null_caption)
        if "null_caption" in self.constants:
            self.config = config.model_copy(update={"max_length": len(self.constants["null_caption"])})

    @abstractmethod
    def caption_width(self) -> int: ...

    @abstractmethod
    def arguments(self, condition: Condition) -> dict[str, Any]:
        """Of the network, beside the sample, the timestep and the caption."""

    def sizes(self, original: Tensor, ratio: Tensor, size: Sequence[int]) -> Condition:
        """What the network is told of images that were `original` [B, 2] and are cut to `size`."""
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
            loaded = TextEncoder(self.kind, self.config, device)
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
        """The constants that serve the null caption and these prompts with no encoder."""
        self._null(device)
        for prompt in prompts:
            self._keep(self._prefix(prompt), self._features(prompt, device))
        prefixes = ("null_", *map(self._prefix, prompts))
        return {name: values for name, values in self.constants.items() if name.startswith(prefixes)}

    def prompts(self, settings: SampleConfig) -> Sequence[str]:
        if not settings.prompts:
            raise UserError("This model draws from captions. Give --prompt, or set sample.prompts.")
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

    def predict(
        self,
        model: Forward,
        x: Tensor,
        t: Tensor,
        condition: Condition,
        routing: RoutingContext | None = None,
    ) -> Prediction:
        output = model(x, timestep=t, encoder_hidden_states=condition["caption"], **self.arguments(condition))
        return Prediction(output.sample, {}, {}, {})

    def _null(self, device: torch.device) -> Condition:
        if "null_caption" not in self.constants:
            if self.config.path is None and self.kind == "t5":
                raise UserError(
                    "There is no null caption. Set text_encoder.path to the T5 that makes it (--text-encoder "
                    "when sampling), or text_encoder.null_caption to a file that holds it."
                )
            empty = self._run("", device)
            # SDXL was trained with zeros in place of a dropped caption.
            is_zero = self.encoder(device).pipeline_settings.get("force_zeros_for_empty_prompt", True)
            if self.kind == "two_clips" and is_zero:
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
        if self.kind != "t5":
            raise UserError("text_encoder.null_caption is for PixArt. Remove it.")
        null = read_null_caption(path)
        length, width = null["caption"].shape
        if width != self.width or self.config.max_length not in (None, length):
            raise UserError(
                f"{path} holds {length} tokens of width {width}, but the model reads width {self.width}, and "
                f"text_encoder.max_length is {self.config.max_length}. Give the null caption of this model."
            )
        self._keep("null_", null)


class PixArtConditioning(TextConditioning):
    kind, names = "t5", ("caption", "mask")

    def caption_width(self) -> int:
        return self.architecture["caption_channels"] or self.architecture["cross_attention_dim"]

    def tidy(self, prompt: str) -> str:
        return prompt.lower().strip()

    def sizes(self, original: Tensor, ratio: Tensor, size: Sequence[int]) -> Condition:
        return (
            {"resolution": original, "aspect_ratio": ratio} if has_micro_conditions(self.architecture) else {}
        )

    def arguments(self, condition: Condition) -> dict[str, Any]:
        sizes = {name: condition.get(name) for name in ("resolution", "aspect_ratio")}
        return {"encoder_attention_mask": condition["mask"], "added_cond_kwargs": sizes}


class StableDiffusionConditioning(TextConditioning):
    kind: EncoderKind = "clip"
    names: tuple[str, ...] = ("caption",)

    def caption_width(self) -> int:
        return self.architecture["cross_attention_dim"]

    def arguments(self, condition: Condition) -> dict[str, Any]:
        return {}


class SdxlConditioning(StableDiffusionConditioning):
    kind, names = "two_clips", ("caption", "pooled")

    def sizes(self, original: Tensor, ratio: Tensor, size: Sequence[int]) -> Condition:
        """Every image passes for an uncropped one of its present size."""
        return {"time_ids": original.new_tensor([*size, 0, 0, *size]).expand(len(original), 6)}

    def arguments(self, condition: Condition) -> dict[str, Any]:
        return {"added_cond_kwargs": {"text_embeds": condition["pooled"], "time_ids": condition["time_ids"]}}


def text_conditioning(
    network: Network, text_encoder: TextEncoderConfig, constants: Mapping[str, Tensor], downscale: int = 8
) -> TextConditioning:
    """`downscale` is the VAE's. Micro-conditions and SDXL's time ids count pixels."""
    if network.class_name == "PixArtTransformer2DModel":
        return PixArtConditioning(network, text_encoder, constants, downscale)
    if network.architecture.get("addition_embed_type") == "text_time":
        return SdxlConditioning(network, text_encoder, constants, downscale)
    return StableDiffusionConditioning(network, text_encoder, constants, downscale)


def widened(features: Condition) -> Condition:
    """In fp32, as networks are told them."""
    return {
        name: values.float() if values.is_floating_point() else values for name, values in features.items()
    }
