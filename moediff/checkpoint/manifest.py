"""The manifest: what a checkpoint holds, and where. docs/2-train/checkpoints.md describes the format."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from moediff.errors import DamagedCheckpointError, UserError
from moediff.files import json_checksum

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
# The data fingerprint of an import. It matches no data, so an import, which has no optimizer state, is never
# resumed.
IMPORTED = "imported"
NO_LATENT_STATISTICS: dict[str, Any] = {"latents_mean": [], "latents_std": []}


def damaged(folder: Path, cause: str) -> DamagedCheckpointError:
    if not folder.exists():
        fate = "is a link that leads nowhere" if folder.is_symlink() else "has been deleted, as old ones are"
        return DamagedCheckpointError(f"The checkpoint {folder} {fate}.")
    return DamagedCheckpointError(f"The checkpoint {folder} is damaged: {cause}.")


class StoredRange(BaseModel):
    """Elements `start` to `stop` of a flattened tensor, stored in `file` under the tensor's key."""

    file: Annotated[str, Field(pattern=r"^rank-\d+\.safetensors$")]
    start: NonNegativeInt
    stop: NonNegativeInt
    crc32: int


class StoredTensor(BaseModel):
    shape: list[NonNegativeInt]
    ranges: list[StoredRange]


class Progress(BaseModel):
    step: NonNegativeInt = 0  # The number of optimizer updates applied.
    # The data position. It counts the batches of skipped steps, but not a batch that is still being reused.
    examples_seen: NonNegativeInt = 0


class RunState(BaseModel):
    """Everything in a checkpoint that is not a tensor."""

    progress: Progress
    data_fingerprint: str
    loss_scale: dict[str, float] | None
    model_class: str
    architecture: dict[str, Any]
    config: dict[str, Any]
    class_names: list[str] | None = None
    optimizer_groups: dict[str, dict[str, bool | int | float]] = {}
    log_window: dict[str, list[float]] = {}
    # The model's and the teacher's FLOPs for one sample of each step, summed over the steps so far.
    compute: tuple[float, float] | None = None

    @property
    def has_new_classes(self) -> bool:
        """Whether this is a LoRA whose own label table replaces its base's."""
        return bool((self.config.get("lora") or {}).get("new_classes"))


class Manifest(BaseModel):
    run: RunState
    tensors: dict[str, StoredTensor]

    def to_json(self) -> str:
        content = {"format_version": FORMAT_VERSION, **self.model_dump(mode="json")}
        return json.dumps({**content, "crc32": json_checksum(content)})


def read_manifest(folder: Path) -> Manifest:
    try:
        content = json.loads((folder / MANIFEST_FILE).read_bytes())
        version, stored_checksum = content["format_version"], content.pop("crc32", None)
    except OSError as error:
        raise damaged(folder, f"cannot read {MANIFEST_FILE} ({error.strerror})") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged(folder, f"{MANIFEST_FILE} is cut short, or is no moediff manifest") from error
    if version != FORMAT_VERSION:
        raise UserError(
            f"{folder} has checkpoint format {version}, and this moediff reads format {FORMAT_VERSION}. "
            "Upgrade moediff."
        )
    if stored_checksum != json_checksum(content):
        raise damaged(folder, f"{MANIFEST_FILE} does not match its checksum")
    try:
        manifest = Manifest.model_validate(content)
    except ValidationError as error:
        raise damaged(folder, f"{MANIFEST_FILE} has invalid entries") from error
    _fill_in_later_keys(manifest.run.config)
    return manifest


def _fill_in_later_keys(config: dict[str, Any]) -> None:
    """Add the keys that the first release did not write, with the values that match its behaviour."""
    if isinstance(config.get("data"), dict):
        config["data"].setdefault("reading", 1)
    if isinstance(config.get("vae"), dict):
        config["vae"] = NO_LATENT_STATISTICS | config["vae"]
