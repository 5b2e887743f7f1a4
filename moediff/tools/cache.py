"""`moediff cache`. The data alone decide what each shard holds, so any ranks can finish any cache."""

import logging
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from moediff.console import progress_bar
from moediff.data.cache.manifest import MANIFEST_FILE, Plan
from moediff.data.cache.shards import finish_cache, inspect_shard
from moediff.data.config import DataConfig, VaeConfig
from moediff.data.opening import open_source
from moediff.data.source import Shape, Source, spell_shape
from moediff.data.unreadable import FileSource
from moediff.data.vae import load_vae
from moediff.distributed.cluster import Cluster
from moediff.engine import internals
from moediff.errors import UserError, explain_os_errors
from moediff.tools.cache_encoding import write_shards
from moediff.tools.cache_folder import check_space, claim_cache_folder, make_plan

logger = logging.getLogger(__name__)

SECONDS_FOR_A_SHARD = 6 * 3600  # A CPU can take an hour, while ranks that have no shard left wait.
SECONDS_BETWEEN_REPORTS = 60


def make_cache(data: DataConfig, vae_config: VaeConfig, shape: Shape, out: Path, cluster: Cluster) -> None:
    with cluster.together():
        vae, vae_config = load_vae(vae_config)
        source = open_source(data, shape, 0, vae)
        plan = make_plan(source, vae, vae_config, shape)
    if len(set(cluster.gather(plan.fingerprint))) > 1:
        raise UserError("The hosts see different data or VAEs. Copy the same files to all of them.")
    internals.set_timeout(SECONDS_FOR_A_SHARD)

    with claim_cache_folder(out, plan, vae, cluster) as plan:
        missing, replaced = _survey(out, plan, source, cluster)
        logger.info(
            "%s: %d of %d shards to write, for %s latents of %s in %d classes.",
            *(out, len(missing), plan.shards, f"{plan.samples:,}", spell_shape(shape), plan.num_classes),
        )
        with cluster.together(), explain_os_errors(f"write {out}"):
            if missing and cluster.is_main:
                check_space(out, plan, missing)
                (out / MANIFEST_FILE).unlink(missing_ok=True)
        _check_share(source, replaced)
        mine = missing[cluster.rank :: cluster.ranks]
        with closing(write_shards(out, plan, mine, source, vae, cluster.device, data.workers)) as written:
            for _ in _rounds(len(missing), cluster):
                with cluster.together():
                    found = next(written, None)
                replaced += [index for indices in cluster.gather(found or None) for index in indices]
                _check_share(source, replaced)
        with cluster.together():
            if cluster.is_main:
                finish_cache(out, plan, replaced)
    if replaced:
        logger.warning(
            "%d unreadable file(s) were replaced. Mend them and repeat the command.", len(replaced)
        )
    logger.info("The cache is complete. Train with data.kind=cache data.path=%s", out)


def _survey(out: Path, plan: Plan, source: Source, cluster: Cluster) -> tuple[list[int], list[int]]:
    """The shards that have to be written, and the replaced samples in the others."""
    missing, replaced = [], []
    with cluster.together():
        for shard in range(cluster.rank, plan.shards, cluster.ranks):
            found = inspect_shard(out, plan, shard)
            if found is None or not all(_is_unreadable(source, index) for index in found):
                missing.append(shard)
            else:
                replaced += found
    reports = cluster.gather([missing, replaced])
    return sorted(n for part, _ in reports for n in part), [n for _, part in reports for n in part]


def _is_unreadable(source: Source, index: int) -> bool:
    source.read(index, mirrored=False)
    return isinstance(source, FileSource) and source.substitutes.was_replaced(index)


def _check_share(source: Source, replaced: list[int]) -> None:
    if isinstance(source, FileSource):
        source.substitutes.check_share(len(replaced), "The ranks could not read the files named above.")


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
