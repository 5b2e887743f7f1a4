"""Which files hold a diffusers or transformers model: one or shards, safetensors or .bin, or a variant."""

import logging
import re
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from moediff.errors import UserError, either
from moediff.files import read_json
from moediff.hub import Repository, is_hub_name

logger = logging.getLogger(__name__)

# Each library's name for the weights, as safetensors and as a pickle.
DIFFUSERS = ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin")
TRANSFORMERS = ("model.safetensors", "pytorch_model.bin")
PRECISIONS = ("fp32", "fp16", "bf16")  # Of these variants of the same weights, the first has the most digits.


class WeightFiles(NamedTuple):
    names: list[str]  # Within the repository.
    variant: str | None

    @property
    def arguments(self) -> dict[str, Any]:
        """What makes the library's `from_pretrained` read these files."""
        return {"variant": self.variant, "use_safetensors": self.names[0].endswith(".safetensors")}


def fetch_weights(repository: Repository, subfolder: str, usual: tuple[str, str] = DIFFUSERS) -> WeightFiles:
    """The files of one set of weights. A variant is taken only where there are no plain files."""
    prefix = f"{subfolder.rstrip('/')}/" if subfolder else ""
    place = f"{repository.origin}/{subfolder}".rstrip("/")
    for variant in _variants(repository, prefix, usual, place):
        for name in usual:
            if files := _fetch(repository, prefix, name, variant, place):
                if variant:
                    _log_variant(place, variant)
                return WeightFiles(files, variant)
    cure = "If it was only partly downloaded, repeat the command with a network."
    raise UserError(
        f"{place} has no {either(usual)}. "
        + (cure if is_hub_name(repository.origin) else "Save the model again with save_pretrained.")
    )


def _variants(
    repository: Repository, prefix: str, usual: tuple[str, str], place: str
) -> Iterator[str | None]:
    yield from (None, *PRECISIONS)
    stems = "|".join(name.partition(".")[0] for name in usual)
    variant = re.compile(rf"(?:{stems})(?:-\d+-of-\d+)?\.(\w+)(?:-\d+-of-\d+)?\.(?:safetensors|bin)")
    matches = (variant.fullmatch(file.removeprefix(prefix)) for file in repository.matching(f"{prefix}*"))
    others = sorted({match[1] for match in matches if match})
    if len(others) > 1:
        raise UserError(
            f"{place} has only variants, which are different weights: {', '.join(others)}.\n"
            "Load the one that you want in diffusers, and save it with save_pretrained."
        )
    yield from others


def _fetch(repository: Repository, prefix: str, name: str, variant: str | None, place: str) -> list[str]:
    stem, suffix = name.split(".")
    tag = f".{variant}" if variant else ""
    if whole := repository.fetch(f"{prefix}{stem}{tag}.{suffix}"):
        return whole
    # Older releases of diffusers put the variant before `index`.
    for index in dict.fromkeys((f"{prefix}{name}.index{tag}.json", f"{prefix}{name}{tag}.index.json")):
        if repository.fetch(index):
            shards = [prefix + shard for shard in _shards_in(repository, index)]
            if missing := set(shards).difference(repository.fetch(*shards)):
                raise UserError(f"{place} lacks the shard {min(missing)}. Copy or download the model again.")
            return shards
    return repository.fetch(*repository.matching(f"{prefix}{stem}{tag}-*-of-?????.{suffix}"))


def _shards_in(repository: Repository, index: str) -> list[str]:
    homes = read_json(repository.folder / index).get("weight_map")
    shards = list(homes.values()) if isinstance(homes, dict) else []
    if not shards or not all(isinstance(shard, str) and "/" not in shard for shard in shards):
        raise UserError(
            f"{repository.folder / index} is damaged: its weight_map should name files beside it. "
            "Copy or download the model again."
        )
    return sorted(set(shards))


@cache
def _log_variant(place: str, variant: str) -> None:
    logger.info("%s has no plain weights, so its %s variant is read.", place, variant)
