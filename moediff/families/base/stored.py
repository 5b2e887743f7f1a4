"""A trained model on disk, with all that it takes to use it. No weight is read until it is asked for."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from moediff.checkpoint.checksums import weights_checksum
from moediff.checkpoint.reader import RangeReader
from moediff.config.section import Section
from moediff.data.config import TextEncoderConfig, VaeConfig
from moediff.diffusion.config import FlowConfig, ObjectiveConfig, SampleConfig
from moediff.errors import UserError
from moediff.families.base.family import Family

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
        """Describe the first label whose name in `names` differs from the model's, if there is one.

        ImageNet's folders have WordNet ids and its published models have words, for the same classes.
        """
        for label, (was, now) in enumerate(zip(self.class_names or [], names or [], strict=False)):
            if was != now and bool(WORDNET_ID.fullmatch(was)) == bool(WORDNET_ID.fullmatch(now)):
                return f"class {label} was {was!r} and is now {now!r}"
        return None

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

    def save(self, folder: Path) -> None:
        """Write the network's config.json and weights, as a diffusers model's folder has them."""
        self.network.save(self.load(), folder)

    @cached_property
    def checksum(self) -> str:
        return weights_checksum(map(self.tensor, sorted(self.shapes)))
