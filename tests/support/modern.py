"""The modern block's keys, and a tiny teacher."""

import torch

from tests.support.runs import RandomWeightsRecipe

MODERN = {"norm": "rms_norm", "rope": True, "qk_norm": "rms", "mlp": "swiglu"}
# For tests/support/tiny.yaml, whose heads of 5 features cannot turn.
MODERN_KEYS = (*(f"model.{key}={value}" for key, value in MODERN.items()), "model.head_dim=8")
TREAD = "tread={first_block: 1, last_block: 2}"


class UnitGainsRecipe(RandomWeightsRecipe):
    """With gains near zero attention would be uniform, and its updates smaller than fp32 can show."""

    def initial_state(self):
        return {
            name: values + name.endswith("norm.weight") for name, values in super().initial_state().items()
        }


def save_teacher(folder, seed=0):
    """A real `Dinov2Model` with random weights, whose position table has 9×9 patches."""
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(seed)
    config = Dinov2Config(
        hidden_size=12, num_hidden_layers=2, num_attention_heads=2, image_size=126, initializer_range=0.2
    )
    Dinov2Model(config).save_pretrained(folder)
    return folder
