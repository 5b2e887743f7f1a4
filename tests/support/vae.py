"""Real autoencoders, small and untrained."""

import torch
from diffusers import AutoencoderDC, AutoencoderKL

LATENT_STATISTICS = {"latents_mean": [1.0, -2.0, 0.5, 0.0], "latents_std": [2.0, 0.25, 1.0, 3.0]}


def save_small_vae(folder, seed=0, scaling=0.5, levels=2, **settings):
    """By default, 3×16×16 images become 4×8×8 latents."""
    torch.manual_seed(seed)
    vae = AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * levels,
        up_block_types=["UpDecoderBlock2D"] * levels,
        block_out_channels=[8] * levels,
        norm_num_groups=4,
        scaling_factor=scaling,
        **settings,
    )
    vae.save_pretrained(folder)
    return folder


def save_small_dc_ae(folder, channels=32, levels=3):
    """With Sana's scaling, and the batch norm of the DC-AEs for ImageNet."""
    torch.manual_seed(0)
    halves = {
        "block_types": ["ResBlock"] * (levels - 1) + ["EfficientViTBlock"],
        "block_out_channels": [32] * levels,
        "layers_per_block": [1] * levels,
        "qkv_multiscales": [()] * levels,
    }
    AutoencoderDC(
        latent_channels=channels,
        attention_head_dim=4,
        decoder_norm_types="batch_norm",
        scaling_factor=0.41407,
        **{f"{half}_{key}": value for half in ("encoder", "decoder") for key, value in halves.items()},
    ).save_pretrained(folder)
    return folder
