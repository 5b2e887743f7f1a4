"""Train a model, or resume the run in its output_dir."""

import argparse
import gc
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from moediff.cli.arguments import add_local_rank, add_trust_code
from moediff.recipes.registry import load_recipe_config

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        required=True,
        help="a YAML file, ours or ProMoE's or DiffMoE's, or the name of a bundled one such as digits",
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for example train.steps=100")
    add_trust_code(parser, "the model in init_from or base.path")
    add_local_rank(parser)


def run(arguments: argparse.Namespace) -> None:
    # Each import takes seconds, so it is put off until the cheaper checks have passed.
    notes: list[str] = []
    config = load_recipe_config(
        arguments.config, arguments.overrides, notes.append, trust_code=arguments.trust_code
    )

    logger.info("Importing PyTorch and diffusers…")
    with _lasting_imports():
        from moediff.distributed.cluster import sharing_work
        from moediff.engine.job import job_of
        from moediff.engine.monitor.log import keeping_warnings
        from moediff.engine.plan import plan_run
        from moediff.recipes.setting_up import make_recipe, starting_point

    with keeping_warnings(), sharing_work(config.parallel.timeout_seconds):
        if stored := config.base.path if hasattr(config, "base") else config.init_from:
            logger.info("Opening %s…", stored)
        # If the network is already known, refuse an impossible layout before the ranks connect.
        start, ranks = starting_point(config, arguments.trust_code), int(os.environ.get("WORLD_SIZE", "1"))
        plan = plan_run(config, start.network.moe, ranks) if start and start.network.is_built_in else None

        logger.info("Importing DeepSpeed%s…", f", and joining {ranks} ranks" if ranks > 1 else "")
        from moediff.engine.cluster import join_cluster
        from moediff.engine.loop import train
        from moediff.tools.evaluation.run_scorer import attach_scorer
        from moediff.tools.plan.advice import advised

        with join_cluster(config.parallel.timeout_seconds) as cluster:
            logger.info("Opening the data%s…", _encoders(start.config if start else config))
            with cluster.together():  # One host may lack the data.
                job = job_of(make_recipe(config, notes, arguments.trust_code, start, cluster.is_main))
            attach_scorer(job)
            train(job, advised(job, plan or plan_run(config, job.network.moe, ranks), cluster), cluster)


def _encoders(config: Any) -> str:
    titles = {"vae": " and the VAE", "text_encoder": " and the text encoder"}
    return "".join(title for key, title in titles.items() if getattr(config, key, None))


@contextmanager
def _lasting_imports() -> Iterator[None]:
    """Pause garbage collection during imports.

    Modules never become garbage, and scanning them would take a quarter of the start-up time.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
