"""The frozen text encoders: PixArt's T5, Stable Diffusion's CLIP, and SDXL's two CLIPs."""

import hashlib
import os
from functools import lru_cache, partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from moediff.checkpoint.pretrained import INDEX_FILE, check_spare_tensors, limiting_tensors, spare_tensors
from moediff.checkpoint.weight_files import TRANSFORMERS, fetch_weights
from moediff.console import quiet_transformers
from moediff.data.config import TextEncoderConfig
from moediff.data.files.text_files import clean_caption
from moediff.errors import UserError, explanation
from moediff.files import read_json
from moediff.hub import is_hub_name, open_encoder_repository

EncoderKind = Literal["t5", "clip", "two_clips"]

CLASSES = {
    "t5": ("T5EncoderModel",),
    "clip": ("CLIPTextModel",),
    "two_clips": ("CLIPTextModel", "CLIPTextModelWithProjection"),
}
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "spiece.model",
    "vocab.json",
    "merges.txt",
)
T5_LENGTH = 120  # PixArt-α's.
GPU_BATCH = 8
MEMO_BYTES = 2**27
FINGERPRINT_ELEMENTS = 4096  # Only this many of each tensor are hashed, as T5-XXL has 4.8 billion in all.


class TextEncoder:
    """It computes in fp16 on a GPU and in fp32 on a CPU, and caches the features of recent captions."""

    def __init__(self, kind: EncoderKind, config: TextEncoderConfig, device: torch.device) -> None:
        self.kind, self.device = kind, device
        dtype = torch.float32 if device.type == "cpu" else torch.float16
        # For a name on the Hub, `path` has the commit.
        self.path, self.pipeline_settings, self.tokenizers, self.modules = _load(kind, config, dtype)
        self.fingerprint = _fingerprint(self.modules)
        if config.fingerprint not in (None, self.fingerprint):
            raise UserError(
                f"{config.path} is not the text encoder that the model or its cache was made with: "
                f"its weights have the fingerprint {self.fingerprint}, not {config.fingerprint}.\n"
                "Give the path of the right one."
            )
        for module in self.modules:
            module.eval().requires_grad_(False).to(device)
        self.width = sum(module.config.hidden_size for module in self.modules)
        positions = None if kind == "t5" else self.modules[0].config.max_position_embeddings
        self.length = config.max_length or positions or T5_LENGTH
        if positions and self.length > positions:
            raise UserError(f"text_encoder.max_length is {self.length}, but CLIP reads at most {positions}.")
        # A cached method would refer back to the encoder, and keep its weights until the next collection.
        self.tokenize = lru_cache(maxsize=1024)(partial(_tokenize, kind, self.tokenizers, self.length))
        self._memo: dict[bytes, dict[str, Tensor]] = {}  # The least recently used comes first.

    def __call__(self, tokens: np.ndarray) -> dict[str, Tensor]:
        """[B, 2, length] → `caption` [B, length, width], with T5's `mask` or SDXL's `pooled`."""
        rows = {row.tobytes(): row for row in tokens}
        new = [key for key in rows if key not in self._memo]
        # Rounding depends on the batch size. It is fixed, so that results depend on neither cache nor layout.
        size = 1 if self.device.type == "cpu" else GPU_BATCH
        for start in range(0, len(new), size):
            keys = new[start : start + size]
            batch = torch.from_numpy(np.stack([rows[key] for key in (keys * size)[:size]]))
            encoded = self._encode(batch.to(self.device))
            for number, key in enumerate(keys):
                self._memo[key] = {name: values[number].clone() for name, values in encoded.items()}
        found = [self._memo[row.tobytes()] for row in tokens]
        for key in rows:
            self._memo[key] = self._memo.pop(key)
        while len(self._memo) * found[0]["caption"].nbytes > MEMO_BYTES:
            del self._memo[next(iter(self._memo))]
        return {name: torch.stack([one[name] for one in found]) for name in found[0]}

    @torch.no_grad()
    def _encode(self, tokens: Tensor) -> dict[str, Tensor]:
        first, second = tokens.unbind(1)
        with torch.autocast(self.device.type, enabled=False):
            if self.kind == "t5":
                return {"caption": self.modules[0](first, attention_mask=second)[0], "mask": second}
            if self.kind == "clip":
                return {"caption": self.modules[0](first)[0]}
            outputs = [
                module(ids, output_hidden_states=True)
                for module, ids in zip(self.modules, (first, second), strict=True)
            ]
            caption = torch.cat([output.hidden_states[-2] for output in outputs], dim=-1)
            return {"caption": caption, "pooled": outputs[1].text_embeds}


def _tokenize(kind: EncoderKind, tokenizers: list[Any], length: int, text: str) -> np.ndarray:
    """[2, length]: T5's tokens and their mask, or the tokens of the first and of the last CLIP."""
    found = [
        tokenizer(clean_caption(text, "The prompt"), padding="max_length", max_length=length, truncation=True)
        for tokenizer in tokenizers
    ]
    second = found[-1]["attention_mask" if kind == "t5" else "input_ids"]
    return np.array([found[0]["input_ids"], second], dtype=np.int64)


def _load(
    kind: EncoderKind, config: TextEncoderConfig, dtype: torch.dtype
) -> tuple[str, dict[str, Any], list[Any], list[Any]]:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Its threads would not survive a worker's fork.

    path = str(config.path)
    tokenizers, modules = [], []
    try:
        repository = open_encoder_repository(path)
        source = repository.folder.resolve()
        # An encoder by itself has no index.
        pipeline = read_json(source / INDEX_FILE) if repository.fetch(INDEX_FILE) else {}
        for class_name, suffix in zip(CLASSES[kind], ("", "_2"), strict=False):
            folders = [
                f"{part}{suffix}" if pipeline or suffix else "" for part in ("text_encoder", "tokenizer")
            ]
            if not repository.fetch(file := f"{folders[0]}/config.json".lstrip("/")):
                raise UserError(f"It has no {file}.")
            weights = fetch_weights(repository, folders[0], TRANSFORMERS)
            repository.fetch(*(f"{folders[1]}/{file}".lstrip("/") for file in TOKENIZER_FILES))
            with quiet_transformers() as transformers, limiting_tensors():
                module, report = getattr(transformers, class_name).from_pretrained(
                    source, subfolder=folders[0], **weights.arguments, dtype=dtype, output_loading_info=True
                )
                if missing := min(report["missing_keys"], default=None):
                    raise ValueError(f"it is not a complete {class_name}: it lacks {missing}")
                check_spare_tensors(spare_tensors(module, report), path, bool(config.fingerprint))
                tokenizer_class = transformers.T5Tokenizer if kind == "t5" else transformers.CLIPTokenizer
                tokenizer = tokenizer_class.from_pretrained(source, subfolder=folders[1])
            if len(tokenizer) - len(tokenizer.all_special_tokens) <= 1:  # transformers makes up an empty one.
                raise ValueError("its tokenizer's files are missing")
            tokenizers.append(tokenizer)
            modules.append(module)
    except Exception as error:  # transformers and the hub report a missing model in many ways.
        raise UserError(
            f"Cannot load the text encoder {path}. {explanation(error)}.\n"
            "Set text_encoder.path to the folder or the Hugging Face name of a diffusers pipeline that "
            f"holds a {' and a '.join(CLASSES[kind])}"
            f"{'' if kind == 'two_clips' else ', or of that encoder itself'}."
        ) from error
    return repository.origin if is_hub_name(repository.origin) else path, pipeline, tokenizers, modules


def _fingerprint(modules: list[Any]) -> str:
    """A checksum of the weights in fp16, without their names, so that no device or export changes it."""
    heads = [
        weight.detach().flatten()[:FINGERPRINT_ELEMENTS].half().numpy().tobytes()
        for module in modules
        for weight in module.parameters()
    ]
    return hashlib.sha256(b"".join(sorted(set(heads)))).hexdigest()[:16]
