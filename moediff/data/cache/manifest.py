"""A cache's two JSON files: plan.json, which is written first, and manifest.json, which is written last."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from moediff.checkpoint.manifest import NO_LATENT_STATISTICS
from moediff.data.cache import version_1
from moediff.data.cache.plan import Plan
from moediff.data.cache.statistics import LatentStatistics
from moediff.data.config import DataConfig, VaeConfig
from moediff.errors import UserError, explain_os_errors
from moediff.files import json_checksum, replacing

FORMAT_VERSION = 2
PLAN_FILE = "plan.json"
MANIFEST_FILE = "manifest.json"
MAX_JSON_BYTES = 2**26

Record = TypeVar("Record", bound=BaseModel)


class DamagedCacheError(UserError):
    """A file of a cache is missing, cut short or changed. `moediff cache` can write it again."""


def damaged(file: Path, cause: str) -> DamagedCacheError:
    return DamagedCacheError(
        f"The cache is damaged: {file} {cause}.\nCopy it again, or repeat the `moediff cache` command."
    )


class StoredShard(BaseModel):
    size: PositiveInt  # The file's size in bytes.
    offset: PositiveInt  # Where the tensor `moments` begins in the file.
    captions_offset: NonNegativeInt = 0  # Where the tensor `captions` begins, if there is one.
    images_offset: NonNegativeInt = 0  # Where the tensor `images` begins, if there is one.


class Manifest(BaseModel):
    plan: Plan
    shards: list[StoredShard] = Field(min_length=1)
    index_crc32: int
    constants_crc32: int | None = None  # Only a cache with captions has constants.
    replaced: list[NonNegativeInt]  # The samples whose own file was unreadable.
    statistics: LatentStatistics | None = None  # None for pixels, and if an earlier moediff made the cache.


def write_json(path: Path, record: Plan | Manifest) -> None:
    content = {"format_version": FORMAT_VERSION, **record.model_dump()}
    with replacing(path) as draft:
        draft.write_text(json.dumps({**content, "crc32": json_checksum(content)}, indent=1) + "\n")


def read_json(path: Path, schema: type[Record]) -> Record:
    """Read a `Plan` or a `Manifest` of any format version."""
    with explain_os_errors(f"read {path}"), path.open("rb") as file:
        text = file.read(MAX_JSON_BYTES)
    try:
        content: dict[str, Any] = json.loads(text)
        version, checksum = content["format_version"], content.pop("crc32", None)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise damaged(path, "is cut short, or was not written by moediff") from None
    if version not in (1, FORMAT_VERSION):
        raise UserError(
            f"{path.parent} has cache format {version}, and this moediff reads formats up to "
            f"{FORMAT_VERSION}. Upgrade moediff."
        )
    if checksum != json_checksum(content):
        raise damaged(path, "does not match its checksum")
    try:
        return schema.model_validate(version_1.upgraded_json(content) if version == 1 else content)
    except (ValidationError, KeyError):
        raise UserError(f"{path} does not describe a cache that `moediff cache` has made.") from None


def read_manifest(folder: Path) -> Manifest:
    with explain_os_errors(f"read {folder}"):
        if (folder / MANIFEST_FILE).exists():
            return read_json(folder / MANIFEST_FILE, Manifest)
        if (folder / PLAN_FILE).exists():
            raise UserError(
                f"The cache {folder} is unfinished: it has no {MANIFEST_FILE}. "
                "Repeat the `moediff cache` command, which continues where it stopped."
            )
    raise UserError(
        f"{folder} is not a cache: it has no {MANIFEST_FILE}. Make one with `moediff cache`, or set "
        "data.kind to the format of the data, such as folder, captioned_folder, or npz for ProMoE's caches."
    )


def stored_plan(folder: Path) -> Plan | None:
    """The plan from the manifest, or else from plan.json. It is None if both are missing or damaged."""
    with suppress(DamagedCacheError):
        if (folder / MANIFEST_FILE).exists():
            return read_json(folder / MANIFEST_FILE, Manifest).plan
    with suppress(DamagedCacheError):
        if (folder / PLAN_FILE).exists():
            return read_json(folder / PLAN_FILE, Plan)
    return None


def with_measured_statistics(folder: Path, vae: VaeConfig) -> VaeConfig:
    """For `vae.statistics=measured`. Values that a resumed run or a stored model has brought are kept."""
    if vae.latents_std == ():
        raise UserError(
            "vae.statistics is measured, but vae.latents_std is [] in the config or in the model that it "
            "starts from. Remove vae.statistics, or set vae.latents_mean=null vae.latents_std=null."
        )
    filled: dict[str, object] = {"scaling": vae.scaling or 1.0}
    if unset := {key for key in LatentStatistics.model_fields if getattr(vae, key) is None}:
        if (measured := read_manifest(folder).statistics) is None:
            raise UserError(
                f"The cache {folder} has no statistics of latents. Repeat its `moediff cache` command, "
                "which adds them without encoding the images again."
            )
        filled |= measured.model_dump(include=unset)
    return vae.model_copy(update=filled)


def continuing_cache(
    folder: Path, data: DataConfig, vae: VaeConfig | None
) -> tuple[DataConfig, VaeConfig | None]:
    """If the first release began the cache in `folder`, give unset keys the values that it used."""
    plan = None
    with suppress(UserError, OSError):  # Whoever opens the cache reports what is wrong with it.
        plan = stored_plan(folder)
    if plan is None or plan.reading != 1:
        return data, vae
    if plan.vae:
        vae = vae or VaeConfig()  # Its other keys stay unset, so that they come from the run's base model.
        vae = vae.model_copy(update={key: () for key in NO_LATENT_STATISTICS if getattr(vae, key) is None})
    return data if "reading" in data.model_fields_set else data.model_copy(update={"reading": 1}), vae
