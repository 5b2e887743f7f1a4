"""`moediff cache`. The data alone decide what each shard holds, so any ranks can finish any cache."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from moediff.config.loading import as_override
from moediff.console import progress_bar
from moediff.data.cache.manifest import MANIFEST_FILE, continuing_cache, stored_plan
from moediff.data.cache.plan import Plan
from moediff.data.cache.shards import read_shard, write_shard
from moediff.data.cache.statistics import ShardSums
from moediff.data.config import VaeConfig
from moediff.distributed.cluster import Cluster
from moediff.engine.zero import internals
from moediff.errors import UserError, explain_os_errors
from moediff.recipes.setting_up import starting_point
from moediff.recipes.training_data.data import TrainingData
from moediff.tools.cache.output_folder import check_space, claim_cache_folder
from moediff.tools.cache.writer import CacheWriter

logger = logging.getLogger(__name__)

SECONDS_FOR_A_SHARD = 6 * 3600  # A CPU can take an hour, while ranks that have no shard left wait.
SECONDS_BETWEEN_REPORTS = 60


class _Survey(NamedTuple):
    missing: list[int]  # The shards that have to be encoded.
    outdated: list[int]  # The shards that only have to be converted from format 1.
    replaced: list[int]  # The replaced samples in the shards that are not missing.


def data_to_cache(config: Any, out: Path, trust_code: bool = False) -> TrainingData:
    """For any recipe's config. If it starts from a stored model, the sizes and encoders are that model's."""
    data, vae = continuing_cache(out, config.data, getattr(config, "vae", None))
    # A cache resumes no run, so it must take nothing from one that is in output_dir.
    config = config.model_copy(update={"data": data, "vae": vae, "output_dir": os.devnull})
    start = starting_point(config, trust_code)
    assert start, "a recipe with a data set of its own is refused before this"
    if getattr(start.config, "vae", None) is None and start.network.condition != "text":
        raise UserError(
            "The config has no vae section and its model brings no VAE, so there are no latents to store. "
            "Set vae.path, or train on the images."
        )
    if (vae := getattr(start.config, "vae", None)) and vae.statistics:
        start = replace(start, config=start.config.model_copy(update={"vae": _unmeasured(vae, out)}))
    opened = start.open_data()
    if opened.config.is_cache:
        raise UserError(f"{data.path} is a cache already. Set data.path to the images.")
    return opened


def _unmeasured(vae: VaeConfig, out: Path) -> VaeConfig:
    """Every cache measures its latents, so `vae.statistics` leaves the cache as it would be without it."""
    keys = dict.fromkeys(("scaling", "latents_mean", "latents_std"))
    with suppress(UserError, OSError):  # What is wrong with `out` is reported when it is claimed.
        if (plan := stored_plan(out)) and plan.vae:
            keys = plan.vae.model_dump(include=set(keys))
    return vae.model_copy(update=keys | {"statistics": None})


def make_cache(writer: CacheWriter, out: Path, cluster: Cluster) -> None:
    if len(set(cluster.gather(writer.plan.fingerprint))) > 1:
        raise UserError("The hosts see different data or encoders. Copy the same files to all of them.")
    internals.set_timeout(SECONDS_FOR_A_SHARD)

    with claim_cache_folder(out, writer, cluster):
        plan, (missing, outdated, replaced) = writer.plan, _survey(out, writer, cluster)
        logger.info("Data: %s", writer.data.describe())
        logger.info("%s: %d of %d shards to write.", out, len(missing), plan.shards)
        with cluster.together(), explain_os_errors(f"write {out}"):
            if (missing or outdated) and cluster.is_main:
                check_space(out, plan, missing)
                (out / MANIFEST_FILE).unlink(missing_ok=True)
        _check_share(writer, replaced)
        if outdated:
            _convert(out, plan, outdated, cluster)
        with closing(writer.write_shards(out, missing[cluster.rank :: cluster.ranks])) as written:
            for _ in _rounds(len(missing), cluster):
                with cluster.together():
                    found = next(written, None)
                replaced += [index for indices in cluster.gather(found or None) for index in indices]
                _check_share(writer, replaced)
        sums = [ShardSums(*one) for part in cluster.gather(writer.sums) for one in part]
        with cluster.together(), explain_os_errors(f"write {out}"):
            if cluster.is_main:
                writer.finish(out, replaced, sums)
    if replaced:
        logger.warning("%d unreadable file(s) were replaced. Fix them and repeat the command.", len(replaced))
    logger.info("The cache is complete. Train with data.kind=cache %s", as_override("data.path", out))


def _survey(out: Path, writer: CacheWriter, cluster: Cluster) -> _Survey:
    """The ranks share the work of checking the shards, and all get the whole result."""
    plan, mine = writer.plan, _Survey([], [], [])
    with cluster.together():
        for shard in range(cluster.rank, plan.shards, cluster.ranks):
            stored, indices = read_shard(out, plan, shard), plan.samples_of(shard)
            samples = stored.samples if stored else []
            replaced = [index for index, one in zip(indices, samples, strict=False) if one.was_replaced]
            # An image whose shape has changed is in another bucket now.
            is_current = [one.bucket for one in samples] == writer.source.bucket_of[indices].tolist()
            if not (stored and is_current and all(map(writer.is_unreadable, replaced))):
                mine.missing.append(shard)
                continue
            mine.replaced.extend(replaced)
            writer.sums.append(ShardSums.of(shard, samples))
            if stored.is_outdated:
                mine.outdated.append(shard)
    columns = zip(*cluster.gather(list(mine)), strict=True)
    return _Survey(*(sorted(number for part in column for number in part) for column in columns))


def _convert(out: Path, plan: Plan, outdated: list[int], cluster: Cluster) -> None:
    logger.info("Converting %d finished shard(s) from format 1.", len(outdated))
    with cluster.together():
        for shard in outdated[cluster.rank :: cluster.ranks]:
            if (stored := read_shard(out, plan, shard)) is None:
                raise UserError(
                    f"Shard {shard} of {out} has changed since it was checked. Repeat the command."
                )
            write_shard(out, plan, shard, stored.samples)


def _check_share(writer: CacheWriter, replaced: list[int]) -> None:
    if substitutes := writer.source.substitutes:
        substitutes.check_share(len(replaced), "The ranks could not read the files named above.")


def _rounds(shards: int, cluster: Cluster) -> Iterator[None]:
    """Yield once for each round, in which every rank writes at most one shard, and report the progress."""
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
