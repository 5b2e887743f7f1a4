"""How Nucleus-Image reads a caption, through Qwen3-VL, and how it is called."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from moediff.data.encoders.encodings import Encoding, Part
from moediff.diffusion.objective import Condition
from moediff.families.base.conditioning import Forward, Prediction
from moediff.families.base.text_conditioning import TextConditioning

MAX_TOKENS = 1024
FEATURE_LAYER = -8
TIME_SCALE = 1000  # The flow objective gives 1000σ, and the model takes σ.


class QwenEncoding(Encoding):
    parts = (Part("text_encoder", "Qwen3VLForConditionalGeneration", "processor", "AutoTokenizer"),)
    gpu_dtype = torch.bfloat16
    default_length = MAX_TOKENS
    gpu_batch = 1

    def width(self, modules: Sequence[Any]) -> int:
        return modules[0].config.text_config.hidden_size

    def tokenize(self, tokenizers: Sequence[Any], length: int, text: str) -> np.ndarray:
        """The tokens, template included, and their mask. Padding on the left would change the image."""
        from diffusers.pipelines.nucleusmoe_image.pipeline_nucleusmoe_image import DEFAULT_SYSTEM_PROMPT

        messages = [
            {"role": "system", "content": DEFAULT_SYSTEM_PROMPT},
            {"role": "user", "content": [{"type": "text", "text": text}]},
        ]
        chat = tokenizers[0].apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        tokens = tokenizers[0](chat, max_length=length, truncation=True)["input_ids"]
        return np.pad([tokens, [1] * len(tokens)], ((0, 0), (0, length - len(tokens))))

    def encode(self, modules: Sequence[Any], tokens: Tensor) -> dict[str, Tensor]:
        """Captions come one at a time, so that their padding, which is most of them, is never encoded."""
        ids, mask = tokens.unbind(1)
        count = int(mask.sum(1).max())
        output = modules[0].model(input_ids=ids[:, :count], use_cache=False, output_hidden_states=True)
        caption = F.pad(output.hidden_states[FEATURE_LAYER], (0, 0, 0, mask.shape[1] - count))
        return {"caption": caption, "mask": mask}


class NucleusConditioning(TextConditioning):
    encoding, names = QwenEncoding(), ("caption", "mask")

    def caption_width(self) -> int:
        return self.architecture["joint_attention_dim"]

    def arguments(self, condition: Condition) -> dict[str, Any]:
        return {
            "encoder_hidden_states": condition["caption"],
            "encoder_hidden_states_mask": condition["mask"],
        }

    def predict(self, model: Forward, x: Tensor, t: Tensor, condition: Condition) -> Prediction:
        """The model takes packed patches, and predicts data − noise, the negative of the target."""
        patch = self.architecture["patch_size"]
        patches = F.pixel_unshuffle(x, patch)
        grid = patches.shape[2:]
        tokens = patches.flatten(2).transpose(1, 2)
        output = model(tokens, [(1, *grid)], timestep=t / TIME_SCALE, **self.arguments(condition)).sample
        return Prediction(-F.pixel_shuffle(output.transpose(1, 2).unflatten(2, grid), patch), {})
