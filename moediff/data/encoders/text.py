"""A frozen text encoder, or several that are used together."""

import hashlib
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moediff.data.config import TextEncoderConfig
from moediff.data.encoders.encodings import Encoding
from moediff.data.encoders.text_files import load_encoders
from moediff.data.files.text_files import clean_caption
from moediff.data.workers import warn_once
from moediff.errors import UserError

MEMO_BYTES = 2**27
FINGERPRINT_ELEMENTS = 4096  # Only this many of each tensor are hashed, as T5-XXL has 4.8 billion in all.


class TextEncoder:
    """It computes in 16 bits on a GPU and in fp32 on a CPU, and caches the features of recent captions."""

    def __init__(self, encoding: Encoding, config: TextEncoderConfig, device: torch.device) -> None:
        self.encoding, self.device = encoding, device
        dtype = torch.float32 if device.type == "cpu" else encoding.gpu_dtype
        self.path, self.pipeline_settings, self.tokenizers, self.modules = load_encoders(
            encoding, config, dtype
        )
        self.fingerprint = _fingerprint(self.modules, encoding.gpu_dtype)
        if config.fingerprint not in (None, self.fingerprint):
            raise UserError(
                f"{config.path} is not the text encoder that the model or its cache was made with: "
                f"its weights have the fingerprint {self.fingerprint}, not {config.fingerprint}.\n"
                "Give the path of the right one."
            )
        for module in self.modules:
            module.eval().requires_grad_(False).to(device)
        self.width, positions = encoding.width(self.modules), encoding.max_length(self.modules)
        self.length = config.max_length or min(filter(None, (encoding.default_length, positions)))
        if positions and self.length > positions:
            raise UserError(f"text_encoder.max_length is {self.length}, but CLIP reads at most {positions}.")
        # A cached method would refer back to the encoder, and keep its weights until the next collection.
        self.tokenize = lru_cache(maxsize=1024)(partial(_tokenize, encoding, self.tokenizers, self.length))
        if np.array_equal(self.tokenize(""), self.tokenize("a")):
            warn_once(
                f"With a text_encoder.max_length of {self.length}, the encoder's template leaves no room "
                "for a caption, so every caption reads as the empty one. Raise it."
            )
        self._memo: dict[bytes, dict[str, Tensor]] = {}  # The least recently used comes first.

    def __call__(self, tokens: np.ndarray) -> dict[str, Tensor]:
        """The features of rows of `tokenize`. See `Encoding.encode`."""
        rows = {row.tobytes(): row for row in tokens}
        new = [key for key in rows if key not in self._memo]
        # Rounding depends on the batch size. It is fixed, so that results depend on neither cache nor layout.
        size = 1 if self.device.type == "cpu" else self.encoding.gpu_batch
        for start in range(0, len(new), size):
            keys = new[start : start + size]
            batch = torch.from_numpy(np.stack([rows[key] for key in (keys * size)[:size]]))
            encoded = self._encode(batch.to(self.device))
            for number, key in enumerate(keys):
                self._memo[key] = {name: values[number].clone() for name, values in encoded.items()}
        found = [self._memo[row.tobytes()] for row in tokens]
        for key in rows:
            self._memo[key] = self._memo.pop(key)
        while len(self._memo) * sum(one.nbytes for one in found[0].values()) > MEMO_BYTES:
            del self._memo[next(iter(self._memo))]
        return {name: torch.stack([one[name] for one in found]) for name in found[0]}

    @torch.no_grad()
    def _encode(self, tokens: Tensor) -> dict[str, Tensor]:
        with torch.autocast(self.device.type, enabled=False):
            return self.encoding.encode(self.modules, tokens)


def _tokenize(encoding: Encoding, tokenizers: list[Any], length: int, text: str) -> np.ndarray:
    return encoding.tokenize(tokenizers, length, clean_caption(text, "The prompt")).astype(np.int64)


def _fingerprint(modules: list[Any], dtype: torch.dtype) -> str:
    """A checksum of the weights in 16 bits, without their names, so that no device or export changes it."""
    heads = [
        weight.detach().flatten()[:FINGERPRINT_ELEMENTS].to(dtype).half().numpy().tobytes()
        for module in modules
        for weight in module.parameters()
    ]
    return hashlib.sha256(b"".join(sorted(set(heads)))).hexdigest()[:16]
