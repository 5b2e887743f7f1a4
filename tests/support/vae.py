"""A real AutoencoderKL, small and untrained: 3×16×16 images become 4×8×8 latents."""

import torch
from diffusers import AutoencoderKL

LATENT_STATISTICS = {"latents_mean": [1.0, -2.0, 0.5, 0.0], "latents_std": [2.0, 0.25, 1.0, 3.0]}


def save_small_vae(folder, seed=0, scaling=0.5, **settings):
    torch.manual_seed(seed)
    vae = AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=[8, 8],
        norm_num_groups=4,
        scaling_factor=scaling,
        **settings,
    )
    vae.save_pretrained(folder)
    return folder
