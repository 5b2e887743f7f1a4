"""LoRA runs that need no ranks, and one input for each kind of network."""

import torch

from moediff.cli.main import main
from moediff.recipes.registry import load_recipe_config
from moediff.recipes.setting_up import make_recipe
from tests.support.lora import with_random_adapters
from tests.support.report import save_recipe
from tests.support.text import CAPTION_WIDTH

BARE = "recipe: lora\ntrain: {steps: 1, global_batch_size: 2}\nsample: {steps: 2}\nlog: {preview_every: 0}\n"
CAPTIONED = "data.kind=captioned_folder", "text_encoder.max_length=12"


def bare_config(home, *overrides, text=True):
    """The arguments of `moediff train` with no `lora` section. `home` has the captioned `images`."""
    (home / "bare.yaml").write_text(BARE)
    data = [*CAPTIONED, f"data.path={home / 'images'}"] if text else ["data.kind=digits"]
    return str(home / "bare.yaml"), [f"output_dir={home / 'unused'}", *data, *overrides]


def bare_recipe(home, *overrides, text=True):
    return make_recipe(load_recipe_config(*bare_config(home, *overrides, text=text), print))


def save_lora_run(home, run, base, *overrides, text=True):
    """A run with random adapters of rank 3 and alpha 5."""
    keys = f"base.path={base}", "lora.rank=3", "lora.alpha=5", *overrides
    recipe = bare_recipe(home, *keys, text=text)
    return save_recipe(run, recipe, with_random_adapters(recipe.initial_weights()))


def export(run, out, *options):
    assert main(["export", str(run), "--out", str(out), *map(str, options)]) == 0
    return out


@torch.no_grad()
def output(model):
    generator, time, config = torch.Generator().manual_seed(0), torch.tensor([20.0, 900]), model.config

    def random(*shape):
        return torch.randn(2, *shape, generator=generator)

    model.eval()
    if "caption_channels" in config:
        return model(random(4, 8, 8), random(5, CAPTION_WIDTH), time).sample
    if "cross_attention_dim" not in config:
        return model(random(1, 8, 8), time, torch.tensor([2, 7])).sample
    added = {"text_embeds": random(8), "time_ids": random(6)}
    return model(random(4, 8, 8), time, random(5, config.cross_attention_dim), added_cond_kwargs=added).sample


def assert_same(found, wanted):
    assert (found - wanted).norm() < 1e-5 * wanted.norm()


def assert_adapted(found, wanted, base):
    """`found` is `wanted`, which the adapter has moved far from `base`."""
    assert (base - wanted).norm() > 0.01 * wanted.norm()
    assert_same(found, wanted)
