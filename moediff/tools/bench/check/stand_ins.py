"""Small untrained encoders and random images, so that the check needs no download."""

import string
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from moediff.console import quiet_transformers

CAPTION_WIDTH = 16
IMAGES, IMAGE_SIZE = 48, 16


def save_t5(folder: Path) -> None:
    """Save a text encoder whose tokenizer has one token for each letter."""
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase, *string.digits]
    torch.manual_seed(0)
    with quiet_transformers() as transformers:
        config = transformers.T5Config(
            vocab_size=len(pieces), d_model=CAPTION_WIDTH, d_kv=8, d_ff=16, num_layers=1, num_heads=2
        )
        transformers.T5EncoderModel(config).save_pretrained(folder)
        tokenizer = transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
        tokenizer.save_pretrained(folder)


def save_vae(folder: Path) -> None:
    """Save a VAE that halves an image's height and width."""
    from diffusers import AutoencoderKL  # Slow to import.

    torch.manual_seed(0)
    levels = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    AutoencoderKL(**levels, block_out_channels=[16, 16], norm_num_groups=4).save_pretrained(folder)


def save_images(folder: Path) -> None:
    """Save random images in three class folders."""
    images = np.random.default_rng(0).integers(256, size=(IMAGES, IMAGE_SIZE, IMAGE_SIZE, 3), dtype=np.uint8)
    for number, pixels in enumerate(images):
        path = folder / f"class{number % 3}" / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
