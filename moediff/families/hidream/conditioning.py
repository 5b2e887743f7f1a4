"""How HiDream-I1 reads a caption, through two CLIPs, T5 and Llama, and how it is called."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moediff.data.encoders.encodings import Encoding, Part, padded
from moediff.diffusion.objective import Condition
from moediff.families.base.conditioning import Forward, Prediction
from moediff.families.base.text_conditioning import TextConditioning

TOKENS = 128
MAX_CLIP_TOKENS = 218  # The pipeline's limit.
LLAMA = "meta-llama/Meta-Llama-3.1-8B-Instruct"


class HiDreamEncoding(Encoding):
    parts = (
        Part("text_encoder", "CLIPTextModelWithProjection", "tokenizer", "AutoTokenizer"),
        Part("text_encoder_2", "CLIPTextModelWithProjection", "tokenizer_2", "AutoTokenizer"),
        Part("text_encoder_3", "T5EncoderModel", "tokenizer_3", "AutoTokenizer"),
        Part("text_encoder_4", "LlamaForCausalLM", "tokenizer_4", "AutoTokenizer", published_as=LLAMA),
    )
    gpu_dtype = torch.bfloat16
    default_length = TOKENS

    def width(self, modules: Sequence[Any]) -> int:
        return modules[2].config.d_model

    def max_length(self, modules: Sequence[Any]) -> int:
        return min(MAX_CLIP_TOKENS, *(clip.config.max_position_embeddings for clip in modules[:2]))

    def tokenize(self, tokenizers: Sequence[Any], length: int, text: str) -> np.ndarray:
        """Each CLIP's tokens, and then T5's and Llama's, each followed by their mask."""
        tokenizers[3].pad_token = tokenizers[3].eos_token  # Llama has none, and the pipeline takes this one.
        first, second, t5, llama = (padded(tokenizer, length, text) for tokenizer in tokenizers)
        return np.array([first[0], second[0], *t5, *llama])

    def encode(self, modules: Sequence[Any], tokens: Tensor) -> dict[str, Tensor]:
        rows, (*clips, t5, llama) = tokens.unbind(1), modules
        layers = llama.model(rows[4], attention_mask=rows[5], use_cache=False, output_hidden_states=True)
        return {
            "caption": t5(rows[2], attention_mask=rows[3])[0],
            "llama": torch.stack(layers.hidden_states[1:], dim=1),
            "pooled": torch.cat(
                [clip(ids).text_embeds for clip, ids in zip(clips, rows[:2], strict=True)], -1
            ),
        }


class HiDreamConditioning(TextConditioning):
    encoding, names = HiDreamEncoding(), ("caption", "llama", "pooled")

    def caption_width(self) -> int:
        return self.architecture["caption_channels"][0]

    def arguments(self, condition: Condition) -> dict[str, Any]:
        return {
            "encoder_hidden_states_t5": condition["caption"],
            "encoder_hidden_states_llama3": condition["llama"].transpose(0, 1),  # It takes the layers first.
            "pooled_embeds": condition["pooled"],
        }

    def predict(self, model: Forward, x: Tensor, t: Tensor, condition: Condition) -> Prediction:
        """The model predicts data − noise, the negative of the target."""
        return Prediction(-model(x, t, **self.arguments(condition)).sample, {})

    def placeholder(self, caption_tokens: int, device: torch.device) -> Condition:
        given, zeros = self.architecture, partial(torch.zeros, device=device)
        return {
            "caption": zeros(1, caption_tokens, self.width),
            "llama": zeros(1, max(given["llama_layers"]) + 1, caption_tokens, given["caption_channels"][1]),
            "pooled": zeros(1, given["text_emb_dim"]),
        }
