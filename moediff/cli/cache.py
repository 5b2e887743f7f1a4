"""Encode a config's images and captions once, to train from a cache. Repeat the command to resume."""

import argparse
import logging

from moediff.cli.arguments import add_local_rank, add_trust_code
from moediff.data.config import DataConfig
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
    parser.add_argument(
        "--images", action="store_true", help="also store each cropped image, for representation alignment"
    )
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
    data = config.data
    if not isinstance(data, DataConfig):
        raise UserError(
            f"{config.recipe} has its own data set, and only data with a data.kind can be cached."
        )
    if data.is_cache or data.kind == "synthetic":
        raise UserError(
            f"data.kind is {data.kind}, so there are no images to encode. Name them, as in data.kind=folder "
            "data.path=DIR, or with data.kind=captioned_folder for images with captions."
        )
    if data.random_crop:
        raise UserError("A cache holds one crop of each image. Set data.random_crop=false.")
    if config.recipe in ("pretrain", "pixel") and not (getattr(config, "vae", None) or config.init_from):
        raise UserError("The config has no vae section, so it makes no latents. Set vae.path.")

    from moediff.distributed.cluster import sharing_work  # These are slow to import.
    from moediff.engine.cluster import join_cluster
    from moediff.tools.cache.command import data_to_cache, make_cache
    from moediff.tools.cache.writer import CacheWriter

    with sharing_work(), join_cluster() as cluster:
        with cluster.together():
            opened = data_to_cache(config, arguments.out, arguments.trust_code)
            writer = CacheWriter(opened, cluster.device, arguments.images)
        make_cache(writer, arguments.out, cluster)
