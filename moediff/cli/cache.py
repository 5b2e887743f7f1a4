"""Encode a config's images and captions once, to train from a cache. Repeat the command to resume."""

import argparse
import logging

from moediff.cli.arguments import add_local_rank, add_trust_code
from moediff.errors import UserError
from moediff.files import user_path
from moediff.recipes.registry import load_recipe_config

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", required=True, help="a training config: a YAML file or a bundled name")
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="for example data.kind=folder data.path=train"
    )
    parser.add_argument("--out", type=user_path, required=True, metavar="DIR", help="the cache's folder")
    add_trust_code(parser, "the config or its stored model")
    add_local_rank(parser)


def run(arguments: argparse.Namespace) -> None:
    config = load_recipe_config(
        arguments.config,
        arguments.overrides,
        logger.warning,
        is_for_training=False,
        trust_code=arguments.trust_code,
    )
    if not hasattr(config.data, "kind"):
        raise UserError(f"{config.recipe} has a data set of its own, and only ours can be cached.")
    kind = config.data.kind
    if kind in ("cache", "captioned_cache", "synthetic"):
        raise UserError(
            f"data.kind is {kind}, so there are no images to encode. Name them, as in "
            f"data.kind={'captioned_folder' if kind == 'captioned_cache' else 'folder'} data.path=DIR."
        )
    if config.recipe in ("pretrain", "pixel") and getattr(config, "vae", None) is None:
        raise UserError("The config has no vae section, so it makes no latents. Set vae.path.")
    if getattr(config.data, "random_crop", False):
        raise UserError("A cache holds one crop of each image. Set data.random_crop=false.")

    from moediff.engine.cluster import join_cluster  # Slow to import.
    from moediff.tools.cache.command import cache_maker, make_cache

    with join_cluster() as cluster:
        with cluster.together():
            maker = cache_maker(config, arguments.out, cluster.device, arguments.trust_code)
        make_cache(maker, arguments.out, cluster)
