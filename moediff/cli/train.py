"""Train a model, or resume the run in its output_dir."""

import argparse
import gc
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from moediff.cli.arguments import add_local_rank
from moediff.config.dotted import is_dotted
from moediff.recipes.registry import load_recipe_config, recipe_class

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        required=True,
        help="a YAML file, ours or ProMoE's or DiffMoE's, or the name of a bundled one such as digits",
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for example train.steps=100")
    add_local_rank(parser)


def run(arguments: argparse.Namespace) -> None:
    # Each import takes seconds, and waits until the cheaper checks have passed.
    notes: list[str] = []
    config = load_recipe_config(arguments.config, arguments.overrides, notes.append)

    if is_dotted(config.recipe):
        return _run_users_recipe(config, notes)

    with _lasting_imports():
        from moediff.engine.plan import plan_run

        make_recipe = recipe_class(config.recipe)
    plan = plan_run(config, make_recipe.experts_of(config), ranks=int(os.environ.get("WORLD_SIZE", "1")))

    from moediff.engine.cluster import join_cluster
    from moediff.engine.loop import train
    from moediff.engine.monitor.log import keeping_warnings
    from moediff.tools.plan.advice import advised

    with join_cluster(config.parallel.timeout_seconds) as cluster, keeping_warnings():
        with cluster.together():  # One host may lack the data.
            recipe = make_recipe(config, notes)
        return train(recipe, advised(recipe, plan, cluster), cluster)


@contextmanager
def _lasting_imports() -> Iterator[None]:
    """Modules never become garbage, and looking through them would take a quarter of the start."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _run_users_recipe(config: Any, notes: list[str]) -> None:
    from moediff.engine.cluster import join_cluster
    from moediff.engine.monitor.log import keeping_warnings
    from moediff.recipes.own.recipe import train_users_recipe

    with join_cluster(config.parallel.timeout_seconds) as cluster, keeping_warnings():
        for note in notes:
            logger.warning("%s", note)
        train_users_recipe(config, cluster)
