"""From a config of any built-in recipe to its `Workload`, without reading data or weights."""

from collections.abc import Sequence
from typing import Any

from moediff.adapters.lora.layers import add_adapters
from moediff.adapters.lora.targets import find_targets
from moediff.config.dotted import is_dotted
from moediff.config.loading import resolve
from moediff.config.section import validate
from moediff.convert.diffusers_folder import network_on_hub
from moediff.errors import UserError
from moediff.families.base.family import Network
from moediff.families.pixart.config import CLASS_NAME, PixArtModelConfig
from moediff.inference.conditional.steering import adapted_model
from moediff.inference.loading import is_hub_name
from moediff.recipes.base_config import FromBaseConfig
from moediff.recipes.pixart.start import Start
from moediff.recipes.pixel.start import starting_point
from moediff.recipes.pretrain.config import PretrainConfig
from moediff.recipes.pretrain.settings import read_settings
from moediff.recipes.registry import load_recipe_config, recipe_name
from moediff.recipes.stored_start import open_start
from moediff.tools.plan.workload import Workload, caption_tokens

ENCODER_WIDTH = 1024  # A vision encoder is not opened. Its width sizes only its mapper's first layer.
VAE_DOWNSCALE = 8


def _pixart(preset: str) -> Network:
    return Network(CLASS_NAME, validate(PixArtModelConfig, {"preset": preset}).architecture())


# The bases of the bundled configs, so that those can be planned offline. The rest is diffusers' defaults.
PUBLISHED = {
    "PixArt-alpha/PixArt-XL-2-512x512": _pixart("pixart_alpha_512"),
    "PixArt-alpha/PixArt-XL-2-1024-MS": _pixart("pixart_alpha_1024"),
    "stable-diffusion-v1-5/stable-diffusion-v1-5": Network(
        "UNet2DConditionModel", {"sample_size": 64, "cross_attention_dim": 768}
    ),
    "stabilityai/stable-diffusion-xl-base-1.0": Network(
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


def read_config(name: str, overrides: Sequence[str]) -> Any:
    recipe = recipe_name(name, overrides)
    if is_dotted(recipe):
        raise UserError(f"A plan needs a built-in recipe, and {name} is for {recipe}, whose cost is unknown.")
    if recipe == "pretrain":
        values = resolve(PretrainConfig, read_settings(name).without_data(), overrides)
        config = validate(PretrainConfig, values)
    else:
        config = load_recipe_config(name, overrides, lambda note: None, is_for_training=False)
    return config


def outline(config: Any) -> Workload:
    network, length = _network(config)
    model = network.build()
    if lora := getattr(config, "lora", None):
        add_adapters(model, find_targets(model, lora.targets), lora)
    elif config.recipe == "conditional_lora":
        downscale = 1 if network.sample_shape[0] in (1, 3) else VAE_DOWNSCALE
        widths = dict.fromkeys(config.adapters, ENCODER_WIDTH)
        model = adapted_model(network, config.controls.enabled, downscale, widths, encoders={})
    companions = [network.build().requires_grad_(False)] * 2 if config.recipe == "lcm" else []
    kernel = (
        config.base.kernel if isinstance(config, FromBaseConfig) else getattr(config.model, "kernel", "auto")
    )
    return Workload(network, model, companions, kernel, caption_tokens(config, network, length))


def _network(config: Any) -> tuple[Network, int | None]:
    """With the caption length of a stored model that has one."""
    if isinstance(config, PretrainConfig):
        return Network("DiT", config.model.architecture()), None
    key, source = (
        ("base.path", config.base.path) if hasattr(config, "base") else ("init_from", config.init_from)
    )
    if source and is_hub_name(source):
        try:
            network = Network.of((PUBLISHED.get(source) or network_on_hub(source)).build())
        except UserError as error:
            raise UserError(f"{key}: {error}") from error
        if config.recipe == "pixart" and "input_size" in config.model.model_fields_set:
            network = Network(CLASS_NAME, network.architecture | {"sample_size": config.model.input_size})
        return network, None
    if config.recipe == "pixel":
        return starting_point(config).network, None
    if config.recipe == "pixart":
        start = Start(config)
        return start.network, start.config.text_encoder.max_length
    base = open_start(key, source, config.base.weights)
    return base.network, base.usage.text_encoder.max_length if base.usage.text_encoder else None
