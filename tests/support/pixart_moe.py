"""Tiny PixArts with experts, and their inputs."""

import logging
from contextlib import contextmanager

import torch

from moediff.engine.job import job_of
from tests.support.lora import noise
from tests.support.plain import filled
from tests.support.text import pixart_recipe, save_captioned_folder, save_tiny_pixart

PROMOE = "router: promoe_tc, num_experts: 4, contrastive_weight: 0.1"
CAPTIONS = ("a red fox", "two owls", "", "snow", "the old mill")


def save_home(home):
    """A dense pipeline in `base`, and `images` in two buckets, of which every fifth has an empty caption."""
    save_tiny_pixart(home / "base")
    save_captioned_folder(home / "images", 20, [(20, 40), (16, 16), (20, 40)], CAPTIONS)
    return home


def upcycling(home, moe, *overrides):
    settings = f"init_from={home}/base", f"data.path={home}/images", f"model.moe={{{moe}}}"
    return pixart_recipe(*settings, *overrides)


def started(recipe):
    return filled(job_of(recipe).build_model(), job_of(recipe).initial_weights())


def with_distinct_experts(read):
    """An exact start hides the routing, since its experts are alike or silent."""
    return lambda name, start, stop: (
        read(name, start, stop)
        + noise(name, start, stop) * (".ff." in name and not name.endswith("threshold"))
    )


def denoise(conditioning, model, condition, shape=(4, 8, 8)):
    count = len(condition["caption"])
    x = torch.randn(count, *shape, generator=torch.Generator().manual_seed(0))
    return conditioning.predict(model, x, torch.linspace(30, 950, count), condition).sample


@contextmanager
def logged():
    """The package's messages. A command that another test ran keeps them from pytest's handler."""
    package, handler, messages = logging.getLogger("moediff"), logging.Handler(), []
    handler.emit, level = lambda record: messages.append(record.getMessage()), package.level
    package.addHandler(handler)
    package.setLevel(logging.INFO)
    try:
        yield messages
    finally:
        package.removeHandler(handler)
        package.setLevel(level)
