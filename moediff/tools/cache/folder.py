"""Planning a cache, and making sure that a folder holds this one or nothing."""

import math
import shutil
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from moediff.data.cache.manifest import (
    MANIFEST_FILE,
    PLAN_FILE,
    BasePlan,
    DamagedCacheError,
    read_record,
    write_record,
)
from moediff.data.cache.shards import shard_path
from moediff.distributed.cluster import Cluster
from moediff.distributed.shared_folder import holding_together
from moediff.errors import UserError, explain_os_errors
from moediff.files import is_stray

OWN_FILES = (PLAN_FILE, MANIFEST_FILE, "*.safetensors")
MIN_SHARD_SAMPLES = 16
MIN_SHARDS = 64  # So that a small data set too is shared among ranks, and a crash loses little.
PROBES = 16
PROBE_TOLERANCE = 1e-3  # JPEG decoders differ a little.


class CacheMaker(Protocol):
    """What differs between the caches of labelled and of captioned images."""

    plan: Any  # A `BasePlan`. That of an earlier start takes its place.
    manifest_class: Any
    trains_as: str  # The data.kind that reads it.
    substitutes: Any  # The source's `Substitutes`, or None if it cannot have unreadable files.

    def describe(self) -> str: ...

    def mismatch(self, earlier: Any) -> str | None:
        """How the settings of an earlier plan differ, with the cure."""

    def inspect_shard(self, out: Path, shard: int) -> list[int] | None:
        """The replaced samples of a sound shard, or `None` if it has to be written."""

    def is_unreadable(self, index: int) -> bool: ...

    def write_shards(self, out: Path, shards: list[int]) -> Generator[list[int], None, None]:
        """Write each shard, and yield its replaced samples. Workers read on into the next one meanwhile."""

    def finish(self, out: Path, replaced: list[int]) -> None: ...


def shard_size(samples: int, sample_bytes: int, max_bytes: int) -> int:
    return max(min(max_bytes // sample_bytes, math.ceil(samples / MIN_SHARDS)), MIN_SHARD_SAMPLES)


def probed_samples(samples: int) -> range:
    return range(0, samples, math.ceil(samples / PROBES))


@contextmanager
def claim_cache_folder(out: Path, maker: CacheMaker, cluster: Cluster) -> Iterator[None]:
    """Keep other jobs out. `maker` gets the plan that the folder was begun with."""
    with cluster.together(), explain_os_errors(f"use {out} as --out"):
        if cluster.is_main:
            _earlier_plan(out, maker)  # Before the lock, which would put a file in a stranger's folder.
    with holding_together(out, cluster, "--out", OWN_FILES):
        with cluster.together(), explain_os_errors(f"use {out} as --out"):
            if cluster.is_main:
                maker.plan = _earlier_plan(out, maker) or maker.plan
                write_record(out / PLAN_FILE, maker.plan)
        (content,) = cluster.gather(maker.plan.model_dump() if cluster.is_main else None)
        maker.plan = maker.plan.model_validate(content)
        yield


def check_space(out: Path, plan: BasePlan, missing: list[int]) -> None:
    new = [shard for shard in missing if not shard_path(out, shard).exists()]
    needed = sum(len(plan.samples_of(shard)) for shard in new) * plan.sample_bytes
    disk = shutil.disk_usage(out)
    if disk.total and needed > disk.free:  # Some network file systems report no size at all.
        raise UserError(
            f"The cache needs another {needed / 2**30:.2f} GiB, and {out} has {disk.free / 2**30:.2f} GiB "
            "free. Make room, or change --out."
        )


def _earlier_plan(out: Path, maker: CacheMaker) -> BasePlan | None:
    names = [path.name for path in out.iterdir() if not is_stray(path.name)] if out.exists() else []
    if not names:
        return None
    plan, earlier = maker.plan, None
    with suppress(DamagedCacheError):
        earlier = read_record(out / PLAN_FILE, type(plan)) if PLAN_FILE in names else None
    with suppress(DamagedCacheError):
        earlier = (
            read_record(out / MANIFEST_FILE, maker.manifest_class).plan if MANIFEST_FILE in names else earlier
        )
    if earlier is None:
        raise UserError(
            f"{out} is not empty, and has no sound {PLAN_FILE} of a cache. Give --out a new or empty folder."
        )
    if mismatch := maker.mismatch(earlier):
        raise UserError(f"The cache {out} {mismatch}, or change --out.")
    if earlier.fingerprint != plan.fingerprint:
        raise UserError(
            f"The cache {out} was begun on other data ({earlier.samples:,} samples; data.path has "
            f"{plan.samples:,}). Restore them, or change --out."
        )
    if np.median(np.abs(np.subtract(earlier.probes, plan.probes))) > PROBE_TOLERANCE:
        raise UserError(f"The cache {out} was begun on other images with the same names. Change --out.")
    return earlier
