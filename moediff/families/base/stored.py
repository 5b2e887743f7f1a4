"""A trained model on disk, with all that it takes to use it. No weight is read until it is asked for."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from moediff.checkpoint.checksums import weights_checksum
from moediff.checkpoint.ranges import read_chunks
from moediff.checkpoint.reader import RangeReader
from moediff.checkpoint.weight_writer import EVERYTHING, Share, write_weights
from moediff.config.section import Section
from moediff.data.config import TextEncoderConfig, VaeConfig
from moediff.diffusion.config import FlowConfig, ObjectiveConfig, SampleConfig
from moediff.distributed.once_per_host import once_per_host
from moediff.errors import UserError
from moediff.families.base.family import Family
from moediff.files import write_json

WeightsName = Literal["ema", "live"]
WORDNET_ID = re.compile(r"n\d{8}")


class Usage(Section):
    """The sections of a run's config that say how its model is used."""

    objective: ObjectiveConfig = FlowConfig()
    sample: SampleConfig = SampleConfig()
    vae: VaeConfig | None = None
    text_encoder: TextEncoderConfig | None = None


@dataclass(frozen=True)
class StoredModel:
    origin: str  # The checkpoint or folder, as an absolute path; or a name on the hub.
    network: Family
    read: RangeReader
    usage: Usage
    weights: WeightsName = "ema"
    step: int = 0
    class_names: list[str] | None = None
    constants: Mapping[str, Tensor] = field(default_factory=dict)
    save_dtype: torch.dtype = torch.float32  # The dtype in which `save` writes the weights.

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self.network.shapes

    @property
    def lacks_vae(self) -> bool:
        """Whether it generates latents, but names no VAE to decode them."""
        return (
            self.usage.vae is None and self.network.is_denoiser and self.network.sample_shape[0] not in (1, 3)
        )

    def renamed_class(self, names: Sequence[str] | None) -> str | None:
        return renamed_class(self.class_names, names)

    def require_same_shapes(self, network: Family) -> None:
        """Refuse to start `network` from this model if a tensor that both have differs in shape."""
        for name, shape in network.shapes.items():
            if self.shapes.get(name, shape) != shape:
                raise UserError(
                    f"init_from {self.origin} does not fit this model: its {name} has the shape "
                    f"{list(self.shapes[name])}, not {list(shape)}."
                )

    def tensor(self, name: str) -> Tensor:
        return self.read(name, 0, math.prod(self.shapes[name])).view(self.shapes[name])

    def load(self) -> Any:
        """The whole model, on the CPU, in fp32 and in eval mode."""
        return self.network.load({name: self.tensor(name) for name in self.shapes}).eval()

    def save(self, folder: Path, share: Share = EVERYTHING) -> None:
        """Write config.json and the weights as a diffusers model's folder has them, a chunk at a time."""
        network = self.network
        folder.mkdir(parents=True, exist_ok=True)
        write_weights(folder, network.file_types(self.save_dtype), network.to_file(self.read), share)
        if share.is_first:
            write_json(folder / "config.json", network.file_config())

    def stand_in(self) -> Any:
        """A model without weights, for a diffusers pipeline that is only saved. Saving it calls `save`."""
        model = self.network.build()
        model.save_pretrained = lambda folder: self.save(Path(folder))
        return model

    @cached_property
    def checksum(self) -> str:
        sizes = sorted((name, math.prod(shape)) for name, shape in self.shapes.items())
        chunks = (chunk for name, size in sizes for chunk in read_chunks(self.read, name, size))
        return once_per_host(f"checksum of {self.origin}, {self.weights}", lambda: weights_checksum(chunks))


def renamed_class(old: Sequence[str] | None, new: Sequence[str] | None) -> str | None:
    """Describe the first label whose name differs between the two lists, if there is one.

    ImageNet's folders have WordNet ids and its published models have words, for the same classes.
    """
    for label, (was, now) in enumerate(zip(old or [], new or [], strict=False)):
        if was != now and bool(WORDNET_ID.fullmatch(was)) == bool(WORDNET_ID.fullmatch(now)):
            return f"class {label} was {was!r} and is now {now!r}"
    return None
