"""From a config to its `Workload`. For a built-in recipe, neither data nor weights are read."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

from moediff.adapters.lora.layers import add_adapters
from moediff.adapters.lora.targets import find_targets
from moediff.checkpoint.reader import reader_of
from moediff.config.loading import read_yaml, resolve
from moediff.config.section import validate
from moediff.convert.published_networks import published_network
from moediff.data.stream import ExampleStream
from moediff.engine.job import job_of
from moediff.errors import UserError
from moediff.families.base.costs import TracedCosts
from moediff.families.base.family import Family
from moediff.families.base.stored import StoredModel, Usage
from moediff.hub import is_hub_name
from moediff.inference.conditional.adapter_setup import adapted_model
from moediff.recipes.denoise.presets import PretrainConfig
from moediff.recipes.denoise.upstream_yaml import read_settings
from moediff.recipes.inheriting import given_keys, inherited_network
from moediff.recipes.lora.starting_adapter import StartingAdapter
from moediff.recipes.own.config import OwnRecipeConfig
from moediff.recipes.registry import allow_own_classes, load_recipe_config, recipe_name
from moediff.recipes.setting_up import make_recipe, starting_point
from moediff.recipes.start import open_start
from moediff.tools.plan.workload import Workload, caption_tokens

ENCODER_WIDTH = 1024  # Assumed, as the encoder is not opened. It sizes only the mapper's first layer.
VAE_DOWNSCALE = 8


def read_config(name: str, overrides: Sequence[str], trust_code: bool = False) -> Any:
    if recipe_name(name, overrides) != "pretrain":
        return load_recipe_config(name, overrides, lambda note: None, False, trust_code)
    values = resolve(PretrainConfig, read_settings(name).without_data(), overrides)
    config = validate(PretrainConfig, values)
    allow_own_classes(config, read_yaml(name)[0], trust_code)
    return config


def workload_from_config(config: Any, trust_code: bool = False) -> Workload:
    if isinstance(config, OwnRecipeConfig):
        return _own_workload(config, trust_code)
    network, length = _network(config, trust_code)
    downscale = 1 if network.sample_shape[0] in (1, 3) else VAE_DOWNSCALE
    if size := config.data.image_size:
        network = network.at_size(*[max(1, size // downscale // network.patch_size) * network.patch_size] * 2)
    model = network.build()
    if lora := getattr(config, "lora", None):
        lora = StartingAdapter(config, network).settings if config.init_from else lora
        add_adapters(model, find_targets(model, lora.targets), lora)
    elif config.recipe == "conditional_lora":
        widths = dict.fromkeys(config.adapters, ENCODER_WIDTH)
        model = adapted_model(network, config.controls.enabled, downscale, widths, encoders={})
    teacher = network.build().requires_grad_(False) if config.recipe == "lcm" else None
    kernel = config.base.kernel if hasattr(config, "base") else network.kernel
    costs = network.costs(caption_tokens(config, network, length), kernel)
    return Workload(network, model, costs, [teacher] if teacher else [], average=teacher)


def _network(config: Any, trust_code: bool) -> tuple[Family, int | None]:
    """The network, and the caption length if a stored model has one."""
    has_base = hasattr(config, "base")
    key, source = ("base.path", config.base.path) if has_base else ("init_from", config.init_from)
    if is_hub_name(source) and not config.takes_weights_alone:
        try:
            published = published_network(source, trust_code)
        except UserError as error:
            raise UserError(f"{key}: {error}") from error
        if published and has_base:
            return published, None
        if published:
            outline = StoredModel(source, published, reader_of({}), Usage())
            return inherited_network(config, given_keys(config, "model"), outline, is_resumed=False)[0], None
    if has_base:  # Starting from it would read all its weights, for their checksum.
        base = open_start(key, source, config.base.weights, trust_code)
        network, text_encoder = base.network, base.usage.text_encoder
    else:
        start = starting_point(config, trust_code)
        assert start is not None
        network, text_encoder = start.network, getattr(start.config, "text_encoder", None)
    return network, text_encoder.max_length if text_encoder else None


def _own_workload(config: OwnRecipeConfig, trust_code: bool) -> Workload:
    """Only the recipe knows how its model is called, so its `losses` is traced on the first example."""
    job = job_of(make_recipe(config.model_copy(update={"output_dir": os.devnull}), (), trust_code))
    batch = ExampleStream(job.examples, config.seed).batch(range(1))
    network: Any = job.network
    model = network.new_model(config.seed)
    costs = TracedCosts(model, partial(network.recipe.losses, model, batch))
    return Workload(network, job.build_model(), costs)
