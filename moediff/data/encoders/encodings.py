"""How a caption becomes features: which encoders read it, and which of their outputs a network takes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor


class Part(NamedTuple):
    """One encoder and its tokenizer: their folders in a pipeline, and their classes in transformers."""

    folder: str
    class_name: str
    tokenizer_folder: str
    tokenizer_class: str
    published_as: str | None = None  # Its name on the Hub, if the published pipeline leaves it out.


class Encoding(ABC):
    parts: ClassVar[tuple[Part, ...]]
    default_length: ClassVar[int]
    gpu_dtype: ClassVar[torch.dtype] = torch.float16
    gpu_batch: ClassVar[int] = 8

    def width(self, modules: Sequence[Any]) -> int:
        """That of the feature `caption`."""
        return sum(module.config.hidden_size for module in modules)

    def max_length(self, modules: Sequence[Any]) -> int | None:
        return None

    @abstractmethod
    def tokenize(self, tokenizers: Sequence[Any], length: int, text: str) -> np.ndarray:
        """[rows, length]: the tokens and the masks that `encode` needs."""

    @abstractmethod
    def encode(self, modules: Sequence[Any], tokens: Tensor) -> dict[str, Tensor]:
        """[B, rows, length] → `caption` [B, length, width], and any other features, with the batch first."""


def padded(tokenizer: Any, length: int, text: str) -> np.ndarray:
    """[2, length]: the tokens and their mask."""
    found = tokenizer(
        text, padding="max_length", max_length=length, truncation=True, return_attention_mask=True
    )
    return np.array([found["input_ids"], found["attention_mask"]])


class T5Encoding(Encoding):
    parts = (Part("text_encoder", "T5EncoderModel", "tokenizer", "T5Tokenizer"),)
    default_length = 120  # PixArt-α's.

    def tokenize(self, tokenizers: Sequence[Any], length: int, text: str) -> np.ndarray:
        return padded(tokenizers[0], length, text)

    def encode(self, modules: Sequence[Any], tokens: Tensor) -> dict[str, Tensor]:
        ids, mask = tokens.unbind(1)
        return {"caption": modules[0](ids, attention_mask=mask)[0], "mask": mask}


class ClipEncoding(Encoding):
    parts: ClassVar[tuple[Part, ...]] = (Part("text_encoder", "CLIPTextModel", "tokenizer", "CLIPTokenizer"),)
    default_length = 4096  # So it reads as many tokens as it has positions for.

    def max_length(self, modules: Sequence[Any]) -> int:
        return modules[0].config.max_position_embeddings

    def tokenize(self, tokenizers: Sequence[Any], length: int, text: str) -> np.ndarray:
        return np.array([padded(tokenizer, length, text)[0] for tokenizer in tokenizers])

    def encode(self, modules: Sequence[Any], tokens: Tensor) -> dict[str, Tensor]:
        return {"caption": modules[0](tokens[:, 0])[0]}


class TwoClipsEncoding(ClipEncoding):
    parts = (
        *ClipEncoding.parts,
        Part("text_encoder_2", "CLIPTextModelWithProjection", "tokenizer_2", "CLIPTokenizer"),
    )

    def encode(self, modules: Sequence[Any], tokens: Tensor) -> dict[str, Tensor]:
        pairs = zip(modules, tokens.unbind(1), strict=True)
        outputs = [module(ids, output_hidden_states=True) for module, ids in pairs]
        caption = torch.cat([output.hidden_states[-2] for output in outputs], dim=-1)
        return {"caption": caption, "pooled": outputs[1].text_embeds}


T5, CLIP, TWO_CLIPS = T5Encoding(), ClipEncoding(), TwoClipsEncoding()
