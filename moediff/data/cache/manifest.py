"""What a cache holds, and what it was made from."""

import hashlib
import json
import math
from abc import abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from moediff.checkpoint.manifest import NO_LATENT_STATISTICS
from moediff.config.loading import as_override
from moediff.config.schema import BaseDataConfig
from moediff.data.config import VaeConfig
from moediff.data.source import Shape, spell_shape
from moediff.data.vae import Vae
from moediff.errors import UserError, explain_os_errors
from moediff.files import json_checksum, replacing

FORMAT_VERSION = 1
PLAN_FILE = "plan.json"  # Written first.
INDEX_FILE = "index.safetensors"
MANIFEST_FILE = "manifest.json"  # Written last.
MAX_JSON_BYTES = 2**26


class DamagedCacheError(UserError):
    """A file of a cache that is missing, cut short or changed. `moediff cache` can write it again."""


def damaged(file: Path, cause: str) -> DamagedCacheError:
    return DamagedCacheError(
        f"The cache is damaged: {file} {cause}.\nCopy it again, or repeat the `moediff cache` command."
    )


class VaeRecord(BaseModel):
    path: str
    subfolder: str | None
    fingerprint: str
    scaling: float
    shift: float
    latents_mean: tuple[float, ...] = ()
    latents_std: tuple[float, ...] = ()

    @classmethod
    def of(cls, vae: Vae, config: VaeConfig) -> "VaeRecord":
        place = config.model_dump(include={"path", "subfolder"})
        scaling = {key: getattr(vae, key) for key in ("scaling", "shift", "latents_mean", "latents_std")}
        return cls(**place, **scaling, fingerprint=vae.fingerprint())

    @property
    def overrides(self) -> str:
        """Those that name this VAE."""
        return f"{as_override('vae.path', self.path)} {as_override('vae.subfolder', self.subfolder)}"

    def mismatch(self, vae: Vae) -> str | None:
        if self.fingerprint != vae.fingerprint():
            return (
                f"was made with the VAE {self.path} (fingerprint {self.fingerprint}), and the one at "
                f"vae.path has other weights ({vae.fingerprint()}). Set {self.overrides}"
            )
        if self.scaling != vae.scaling:
            return (
                f"was made for a scaling of {self.scaling}, not {vae.scaling}. Set vae.scaling={self.scaling}"
            )
        if self.shift != vae.shift:
            return f"was made for a shift_factor of {self.shift}, not {vae.shift}. Set {self.overrides}"
        for key in "latents_mean", "latents_std":
            if (made := getattr(self, key)) != getattr(vae, key):
                return f"was made for another {key}. Set {as_override(f'vae.{key}', made)}"
        return None


class BasePlan(BaseModel):
    """Fixed before the first shard, and the same on any number of ranks."""

    samples: PositiveInt
    shard_size: PositiveInt
    data_fingerprint: str
    reading: int = 1  # The data.reading that it was made under. The first release did not write it.
    probes: list[float]  # The means of a few samples. They tell apart data sets with the same file names.

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Not of the latents, which round differently on other hardware."""

    @property
    @abstractmethod
    def sample_bytes(self) -> int: ...

    @property
    def shards(self) -> int:
        return -(-self.samples // self.shard_size)

    def samples_of(self, shard: int) -> range:
        return range(self.samples)[shard * self.shard_size : (shard + 1) * self.shard_size]


class Plan(BasePlan):
    """Of a cache of labelled images."""

    vae: VaeRecord
    image_shape: Shape
    latent_shape: Shape
    num_classes: PositiveInt
    class_names: list[str] | None

    @property
    def fingerprint(self) -> str:
        parts = [self.data_fingerprint, self.vae.fingerprint, self.latent_shape]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    @property
    def sample_bytes(self) -> int:
        return moments_bytes(self.latent_shape)

    def mismatch(self, vae: Vae, latent_shape: Shape) -> str | None:
        """How the cache differs from what this VAE would make for this model, with the cure."""
        if mismatch := self.vae.mismatch(vae):
            return mismatch
        if self.latent_shape != latent_shape:
            return (
                f"holds latents of {spell_shape(self.latent_shape)} from images of {self.image_shape[1]} "
                f"pixels, but the model takes {spell_shape(latent_shape)}. Set "
                f"model.input_size={self.latent_shape[1]} model.in_channels={self.latent_shape[0]}"
            )
        return None


def moments_bytes(shape: Shape) -> int:
    """Mean and deviation in fp32, plain and mirrored."""
    return 2 * 2 * 4 * math.prod(shape)


class StoredShard(BaseModel):
    size: PositiveInt  # Of the file, in bytes.
    offset: PositiveInt  # Where its samples begin.


class BaseManifest(BaseModel):
    plan: BasePlan
    shards: list[StoredShard] = Field(min_length=1)
    index_crc32: int
    replaced: list[NonNegativeInt]  # Samples whose own file was unreadable.


class Manifest(BaseManifest):
    plan: Plan


class _Reading(BaseModel):
    """What `continuing_cache` needs of a plan or a manifest of either kind."""

    reading: int = 1
    vae: Any = None
    plan: "_Reading | None" = None


DataT = TypeVar("DataT", bound=BaseDataConfig)
Record = TypeVar("Record", bound=BaseModel)


def write_record(path: Path, record: BasePlan | BaseManifest) -> None:
    content = {"format_version": FORMAT_VERSION, **record.model_dump()}
    with replacing(path) as draft:
        draft.write_text(json.dumps({**content, "crc32": json_checksum(content)}, indent=1) + "\n")


def continuing_cache(folder: Path, data: DataT, vae: VaeConfig | None) -> tuple[DataT, VaeConfig | None]:
    """The sections with what they leave open as the cache in `folder` had it, if the first release began it.

    Reading a cache that is damaged or missing reports that.
    """
    plan = None
    with suppress(UserError):
        has_manifest = (folder / MANIFEST_FILE).exists()
        record = read_record(folder / (MANIFEST_FILE if has_manifest else PLAN_FILE), _Reading)
        plan = record.plan or record
    if plan is None or plan.reading != 1:
        return data, vae
    if plan.vae:
        vae = vae or VaeConfig()  # Its other keys stay unset, and so come from the run's base.
        vae = vae.model_copy(update={key: () for key in NO_LATENT_STATISTICS if getattr(vae, key) is None})
    return data if "reading" in data.model_fields_set else data.model_copy(update={"reading": 1}), vae


def read_record(path: Path, schema: type[Record]) -> Record:
    with explain_os_errors(f"read {path}"), path.open("rb") as file:
        text = file.read(MAX_JSON_BYTES)
    try:
        content = json.loads(text)
        version, checksum = content["format_version"], content.pop("crc32", None)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise damaged(path, "is cut short, or is not moediff's") from None
    if version != FORMAT_VERSION:
        raise UserError(
            f"{path.parent} has cache format {version}, and this moediff reads format {FORMAT_VERSION}. "
            "Upgrade moediff."
        )
    if checksum != json_checksum(content):
        raise damaged(path, "does not match its checksum")
    try:
        return schema.model_validate(content)
    except ValidationError:
        raise UserError(
            f"{path.parent} holds a cache of another kind, by its {path.name}. Labelled images make "
            "data.kind=cache, and captioned ones data.kind=captioned_cache."
        ) from None
