"""The modern block's keys, and a tiny teacher."""

import torch

MODERN = {"norm": "rms_norm", "rope": True, "qk_norm": "rms", "mlp": "swiglu"}


def save_teacher(folder, seed=0):
    """A real `Dinov2Model` with random weights, whose position table has 9×9 patches."""
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(seed)
    config = Dinov2Config(
        hidden_size=12, num_hidden_layers=2, num_attention_heads=2, image_size=126, initializer_range=0.2
    )
    Dinov2Model(config).save_pretrained(folder)
    return folder
