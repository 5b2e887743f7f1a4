"""`moediff cache`. The data alone decide what each shard holds, so any ranks can finish any cache."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from moediff.config.loading import as_override
from moediff.console import progress_bar
from moediff.data.cache.manifest import MANIFEST_FILE, continuing_cache
from moediff.distributed.cluster import Cluster
from moediff.engine.zero import internals
from moediff.errors import UserError, explain_os_errors
from moediff.recipes.setting_up import make_recipe
from moediff.recipes.tasks.text import TextTask
from moediff.tools.cache.captioned import CaptionedCacheMaker
from moediff.tools.cache.folder import CacheMaker, check_space, claim_cache_folder
from moediff.tools.cache.labelled import LabelledCacheMaker

logger = logging.getLogger(__name__)

SECONDS_FOR_A_SHARD = 6 * 3600  # A CPU can take an hour, while ranks that have no shard left wait.
SECONDS_BETWEEN_REPORTS = 60


def cache_maker(config: Any, out: Path, device: torch.device, trust_code: bool = False) -> CacheMaker:
    """For any recipe's config. Where it has a base, the sizes and the encoders are the base's."""
    data, vae = continuing_cache(out, config.data, getattr(config, "vae", None))
    config = config.model_copy(update={"data": data, "vae": vae})
    if config.recipe == "pretrain":
        shape = config.model.sample_shape
    else:
        # A cache resumes no run, so it must not take the constants of one that lies in output_dir.
        recipe = make_recipe(config.model_copy(update={"output_dir": os.devnull}), (), trust_code)
        config, shape = recipe.config, recipe.network.sample_shape
        if isinstance(recipe.task, TextTask):
            return CaptionedCacheMaker(recipe.task, shape)
    if config.vae is None:
        raise UserError("The base has no VAE, so there are no latents to store. Train on the images.")
    return LabelledCacheMaker(config.data, config.vae, shape, device)


def make_cache(maker: CacheMaker, out: Path, cluster: Cluster) -> None:
    if len(set(cluster.gather(maker.plan.fingerprint))) > 1:
        raise UserError("The hosts see different data or encoders. Copy the same files to all of them.")
    internals.set_timeout(SECONDS_FOR_A_SHARD)

    with claim_cache_folder(out, maker, cluster):
        missing, replaced = _survey(out, maker, cluster)
        logger.info(
            "%s: %d of %d shards to write, for %s.", out, len(missing), maker.plan.shards, maker.describe()
        )
        with cluster.together(), explain_os_errors(f"write {out}"):
            if missing and cluster.is_main:
                check_space(out, maker.plan, missing)
                (out / MANIFEST_FILE).unlink(missing_ok=True)
        _check_share(maker, replaced)
        with closing(maker.write_shards(out, missing[cluster.rank :: cluster.ranks])) as written:
            for _ in _rounds(len(missing), cluster):
                with cluster.together():
                    found = next(written, None)
                replaced += [index for indices in cluster.gather(found or None) for index in indices]
                _check_share(maker, replaced)
        with cluster.together(), explain_os_errors(f"write {out}"):
            if cluster.is_main:
                maker.finish(out, replaced)
    if replaced:
        logger.warning(
            "%d unreadable file(s) were replaced. Mend them and repeat the command.", len(replaced)
        )
    logger.info(
        "The cache is complete. Train with data.kind=%s %s", maker.trains_as, as_override("data.path", out)
    )


def _survey(out: Path, maker: CacheMaker, cluster: Cluster) -> tuple[list[int], list[int]]:
    """The shards that have to be written, and the replaced samples in the others."""
    missing, replaced = [], []
    with cluster.together():
        for shard in range(cluster.rank, maker.plan.shards, cluster.ranks):
            found = maker.inspect_shard(out, shard)
            if found is None or not all(map(maker.is_unreadable, found)):
                missing.append(shard)
            else:
                replaced += found
    reports = cluster.gather([missing, replaced])
    return sorted(n for part, _ in reports for n in part), [n for _, part in reports for n in part]


def _check_share(maker: CacheMaker, replaced: list[int]) -> None:
    if maker.substitutes:
        maker.substitutes.check_share(len(replaced), "The ranks could not read the files named above.")


def _rounds(shards: int, cluster: Cluster) -> Iterator[None]:
    """One turn for each shard that a rank may have to write, with reports of the progress."""
    start = reported = time.monotonic()
    with progress_bar("shard") as bar:
        task = bar.add_task("", total=shards, visible=cluster.is_main and shards > 0)
        for before in range(0, shards, cluster.ranks):
            yield
            done, now = min(before + cluster.ranks, shards), time.monotonic()
            left = f"about {(now - start) * (shards - done) / done / 60:.0f} min left"
            bar.update(task, completed=done, description=left)
            if now - reported > SECONDS_BETWEEN_REPORTS:
                logger.info("shard %d/%d, %s", done, shards, left, extra={"shown_by_progress_bar": True})
                reported = now
