"""The architectures of the published models that the bundled configs name, so that `plan` works offline."""

from moediff.config.section import validate
from moediff.convert.diffusers_folder import network_on_hub
from moediff.families.base.family import Family
from moediff.families.hidream.family import HiDreamFamily
from moediff.families.nucleus.family import NucleusFamily
from moediff.families.pixart.config import PixArtModelConfig
from moediff.families.pixart.family import PixArtFamily
from moediff.families.stable_diffusion import StableDiffusionFamily


def _pixart(preset: str) -> PixArtFamily:
    return PixArtFamily.from_settings(validate(PixArtModelConfig, {"preset": preset}))


# Keys that are left out have diffusers' defaults.
PUBLISHED = {
    "PixArt-alpha/PixArt-XL-2-512x512": _pixart("pixart_alpha_512"),
    "PixArt-alpha/PixArt-XL-2-1024-MS": _pixart("pixart_alpha_1024"),
    "NucleusAI/Nucleus-Image": NucleusFamily(
        "NucleusMoEImageTransformer2DModel",
        {
            "out_channels": 16,
            "num_layers": 32,
            "num_key_value_heads": 4,
            "joint_attention_dim": 4096,
            "dense_moe_strategy": "leave_first_three_blocks_dense",
            "num_experts": 64,
            "capacity_factors": [0.0] * 3 + [4.0] * 2 + [2.0] * 27,
        },
    ),
    "HiDream-ai/HiDream-I1-Full": HiDreamFamily(
        "HiDreamImageTransformer2DModel",
        {
            "patch_size": 2,
            "in_channels": 16,
            "out_channels": 16,
            "caption_channels": [4096, 4096],
            "axes_dims_rope": [64, 32, 32],
            "llama_layers": [min(block, 31) for block in range(48)],
        },
    ),
    "stable-diffusion-v1-5/stable-diffusion-v1-5": StableDiffusionFamily(
        "UNet2DConditionModel", {"sample_size": 64, "cross_attention_dim": 768}
    ),
    "stabilityai/stable-diffusion-xl-base-1.0": StableDiffusionFamily(
        "UNet2DConditionModel",
        {
            "sample_size": 128,
            "block_out_channels": [320, 640, 1280],
            "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
            "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
            "transformer_layers_per_block": [1, 2, 10],
            "attention_head_dim": [5, 10, 20],
            "cross_attention_dim": 2048,
            "use_linear_projection": True,
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 256,
            "projection_class_embeddings_input_dim": 2816,
        },
    ),
}


def published_network(name: str, trust_code: bool = False) -> Family | None:
    """The denoiser of a pipeline on the hub. No weights are downloaded, so a run has none."""
    return PUBLISHED[name].with_defaults() if name in PUBLISHED else network_on_hub(name, trust_code)
