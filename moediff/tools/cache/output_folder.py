"""Making sure that `--out` is empty or holds this same cache, and that it has enough room."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from moediff.data.cache.manifest import MANIFEST_FILE, PLAN_FILE, stored_plan, write_json
from moediff.data.cache.plan import Plan
from moediff.data.cache.shards import shard_path
from moediff.distributed.cluster import Cluster
from moediff.distributed.shared_folder import locking_together
from moediff.errors import UserError, explain_os_errors
from moediff.files import is_stray
from moediff.tools.cache.writer import CacheWriter

OWN_FILES = (PLAN_FILE, MANIFEST_FILE, "*.safetensors")
PROBE_TOLERANCE = 1e-3  # JPEG decoders differ a little.


@contextmanager
def claim_cache_folder(out: Path, writer: CacheWriter, cluster: Cluster) -> Iterator[None]:
    """Lock the folder against other jobs, and give `writer` the plan that the folder was begun with."""
    with cluster.together(), explain_os_errors(f"use {out} as --out"):
        if cluster.is_main:
            _earlier_plan(out, writer)  # Checked first, as the lock would add a file to an unrelated folder.
    with locking_together(out, cluster, "--out", OWN_FILES):
        with cluster.together(), explain_os_errors(f"use {out} as --out"):
            if cluster.is_main:
                writer.plan = _earlier_plan(out, writer) or writer.plan
                write_json(out / PLAN_FILE, writer.plan)
        (content,) = cluster.gather(writer.plan.model_dump() if cluster.is_main else None)
        writer.plan = Plan.model_validate(content)
        yield


def check_space(out: Path, plan: Plan, missing: list[int]) -> None:
    new = [shard for shard in missing if not shard_path(out, shard).exists()]
    needed = sum(len(plan.samples_of(shard)) for shard in new) * plan.sample_bytes
    disk = shutil.disk_usage(out)
    if disk.total and needed > disk.free:  # Some network file systems report no size at all.
        raise UserError(
            f"The cache needs another {needed / 2**30:.2f} GiB, and {out} has {disk.free / 2**30:.2f} GiB "
            "free. Make room, or change --out."
        )


def _earlier_plan(out: Path, writer: CacheWriter) -> Plan | None:
    if not out.exists() or all(is_stray(path.name) for path in out.iterdir()):
        return None
    plan, earlier = writer.plan, stored_plan(out)
    if earlier is None:
        raise UserError(
            f"{out} is not empty, and has no valid {PLAN_FILE} of a cache. Give --out a new or empty folder."
        )
    if mismatch := earlier.mismatch(writer.source.model, writer.source.config.buckets):
        raise UserError(f"The cache {out} {mismatch}, or change --out.")
    if earlier.image_channels != plan.image_channels:
        cure = (
            "with --images. Add that flag" if earlier.image_channels else "without --images. Leave that out"
        )
        raise UserError(f"The cache {out} was begun {cure}, or change --out.")
    before, now = _settings(earlier), _settings(plan)
    if changed := [name for name in now if before[name] != now[name]]:
        raise UserError(
            f"The cache {out} was begun with another {changed[0]}. Undo the change, or change --out."
        )
    if earlier.fingerprint != plan.fingerprint:
        raise UserError(
            f"The cache {out} was begun on other data ({earlier.samples:,} samples; data.path has "
            f"{plan.samples:,}). Restore them, or change --out."
        )
    if np.median(np.abs(np.subtract(earlier.probes, plan.probes))) > PROBE_TOLERANCE:
        raise UserError(f"The cache {out} was begun on other images with the same names. Change --out.")
    return earlier


def _settings(plan: Plan) -> dict[str, object]:
    """What has to stay the same beyond that which `Plan.mismatch` compares, by its name in messages."""
    return {
        "kind of condition": (bool(plan.num_classes), bool(plan.encoder)),
        "text encoder": plan.encoder and plan.encoder.fingerprint,
        "text_encoder.max_length": plan.encoder and plan.encoder.length,
        "data.flip": plan.has_mirrored,
        "data.prompt": plan.prompt,
    }
