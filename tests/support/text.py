"""Real text-to-image pipelines, tiny and untrained, and images with captions. Nothing is downloaded.

Each pipeline has 4×8×8 latents for images of 16×16, and tokenizers that go letter by letter.
"""

import string
import weakref
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image

from moediff.checkpoint.folders import checkpoint_folder
from moediff.checkpoint.manifest import Progress, RunState
from moediff.checkpoint.writer import Piece, commit, write_pieces
from moediff.config.loading import load_config
from moediff.data.encoders.text import TextEncoder
from moediff.recipes.denoise.presets import PixArtConfig
from moediff.recipes.denoise.recipe import DenoisingRecipe

TINY_PIXART = Path(__file__).with_name("tiny_pixart.yaml")
CAPTION_WIDTH = 16
CLIP_LENGTH = 12
CAPTIONS = ("a red fox", "two owls", "snow", "the old mill", "a green door", "rain at night")


def pixart_recipe(*overrides):
    return DenoisingRecipe.from_config(load_config(PixArtConfig, str(TINY_PIXART), overrides))


def watch_encoders(monkeypatch):
    """A list that gains a weak reference to the weights of each text encoder that is loaded."""
    references, load = [], TextEncoder.__init__

    def watched(encoder, *arguments):
        load(encoder, *arguments)
        references.append(weakref.ref(next(encoder.modules[0].parameters())))

    monkeypatch.setattr(TextEncoder, "__init__", watched)
    return references


def save_run(recipe, step=1):
    """A checkpoint with the recipe's config and constants. It has no weights, so no ranks are needed."""
    folder = checkpoint_folder(Path(recipe.config.output_dir), step)
    folder.parent.mkdir(parents=True, exist_ok=True)
    pieces = [Piece(f"constants/{name}", one.shape, 0, one) for name, one in recipe.constants.items()]
    write_pieces(folder, 0, pieces)
    run = RunState(
        progress=Progress(step=step),
        data_fingerprint=recipe.examples.fingerprint,
        loss_scale=None,
        model_class=recipe.network.class_name,
        architecture=recipe.network.architecture,
        config=recipe.config.model_dump(mode="json"),
    )
    commit(folder, 1, run)
    return folder


def save_tiny_pixart(folder, seed=0, sigma=False, **architecture):
    """`architecture` changes the transformer, as in `use_additional_conditions=True`."""
    torch.manual_seed(seed)
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *string.digits, *string.punctuation]
    sizes = {"d_model": CAPTION_WIDTH, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    shape = {
        "sample_size": 8,
        "num_layers": 2,
        "num_attention_heads": 2,
        "attention_head_dim": 12,
        "cross_attention_dim": 24,
        "caption_channels": CAPTION_WIDTH,
        "use_additional_conditions": False,
    }
    pipeline_class = diffusers.PixArtSigmaPipeline if sigma else diffusers.PixArtAlphaPipeline
    pipeline_class(
        tokenizer=transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0),
        text_encoder=transformers.T5EncoderModel(transformers.T5Config(vocab_size=len(pieces), **sizes)),
        vae=_vae(),
        transformer=diffusers.PixArtTransformer2DModel(**shape | architecture),
        scheduler=diffusers.DDIMScheduler(clip_sample=False, timestep_spacing="trailing"),
    ).save_pretrained(folder)
    return folder


def save_tiny_sd(folder, seed=0, **architecture):
    torch.manual_seed(seed)
    diffusers.StableDiffusionPipeline(
        tokenizer=_clip_tokenizer("<|endoftext|>"),
        text_encoder=transformers.CLIPTextModel(_clip_config()),
        vae=_vae(),
        unet=_unet(**{"cross_attention_dim": CAPTION_WIDTH} | architecture),
        scheduler=_stable_scheduler(),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder)
    return folder


def save_tiny_sdxl(folder, seed=0, **architecture):
    torch.manual_seed(seed)
    shape = {
        "cross_attention_dim": 2 * CAPTION_WIDTH,
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
        "use_linear_projection": True,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 4,
        "projection_class_embeddings_input_dim": 6 * 4 + 8,
    }
    diffusers.StableDiffusionXLPipeline(
        tokenizer=_clip_tokenizer("<|endoftext|>"),
        tokenizer_2=_clip_tokenizer("!"),
        text_encoder=transformers.CLIPTextModel(_clip_config()),
        text_encoder_2=transformers.CLIPTextModelWithProjection(_clip_config()),
        vae=_vae(),
        unet=_unet(**shape | architecture),
        scheduler=_stable_scheduler(),
        add_watermarker=False,
    ).save_pretrained(folder)
    return folder


def save_captioned_folder(folder, count=12, sizes=((16, 16),), captions=CAPTIONS, seed=0):
    """`<n>.png` and `<n>.txt`. Images take turns at `sizes` (height, width) and at `captions`."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(seed)
    for number in range(count):
        height, width = sizes[number % len(sizes)]
        coarse = Image.fromarray(random.integers(256, size=(4, 4, 3), dtype=np.uint8))
        coarse.resize((width, height), Image.Resampling.BICUBIC).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(captions[number % len(captions)], encoding="utf-8")
    return folder


def _vae():
    return diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=[8, 8],
        norm_num_groups=4,
        scaling_factor=0.5,
    )


def _unet(**architecture):
    shape = {
        "sample_size": 8,
        "block_out_channels": (8, 16),
        "layers_per_block": 1,
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        "attention_head_dim": 2,
        "norm_num_groups": 4,
    }
    return diffusers.UNet2DConditionModel(**shape | architecture)


def _stable_scheduler():
    return diffusers.DDIMScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", clip_sample=False, steps_offset=1
    )


def _clip_vocabulary():
    letters = [*string.punctuation, *string.ascii_lowercase, *string.digits]
    return [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]


def _clip_tokenizer(pad_token):
    vocabulary = {piece: number for number, piece in enumerate(_clip_vocabulary())}
    return transformers.CLIPTokenizer(
        vocab=vocabulary, merges=[], pad_token=pad_token, model_max_length=CLIP_LENGTH
    )


def _clip_config():
    size = len(_clip_vocabulary())
    return transformers.CLIPTextConfig(
        vocab_size=size,
        hidden_size=CAPTION_WIDTH,
        intermediate_size=16,
        projection_dim=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=CLIP_LENGTH,
        bos_token_id=size - 2,
        eos_token_id=size - 1,
    )
