"""The class-conditional DiT (Peebles and Xie), dense or with experts."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from moediff.checkpoint.pretrained import limiting_tensors
from moediff.checkpoint.reader import RangeReader
from moediff.config.dotted import is_dotted
from moediff.config.section import Section, validate
from moediff.data.shapes import Shape
from moediff.errors import UserError
from moediff.families.base.built_in import BuiltInFamily
from moediff.families.base.costs import Costs
from moediff.families.base.family import Exporter
from moediff.families.base.stored import StoredModel
from moediff.families.dit.cost import flops_saved, training_flops_per_sample
from moediff.families.dit.diffusers_pipeline import write_dit_pipeline
from moediff.families.dit.planning import DiTCosts
from moediff.families.dit.warm_start import warm_start
from moediff.kernels.names import KernelName
from moediff.models.dit_config import DiTConfig
from moediff.models.dit_weights import InitialWeights
from moediff.moe.config import BaseMoEConfig

# This spreads ln(σ) / 4 over the periods of the DiT's sinusoids, which suit timesteps up to 1000.
EDM_TIME_SCALE = 1000.0


class DiTFamily(BuiltInFamily):
    title = "DiT"
    classes = {"DiT": "moediff.models.dit"}  # noqa: RUF012
    changeable_keys = None
    takes_any_size = True
    output_weight = "head.linear.weight"
    uses_moediff_pipeline = True

    @classmethod
    def schema(cls) -> type[Section]:
        return DiTConfig

    @classmethod
    def from_settings(cls, settings: DiTConfig) -> Self:
        settings = settings.with_defaults()
        network = cls("DiT", settings.architecture())
        network.settings = settings  # Unlike the architecture, the settings include the kernel.
        return network

    @classmethod
    def default_sections(cls, objective: str) -> Mapping[str, Mapping[str, Any]]:
        return {"objective": {"time_scale": EDM_TIME_SCALE}} if objective == "edm" else {}

    def spelt_out(self, settings: DiTConfig) -> DiTConfig:
        return self.settings

    @cached_property
    def settings(self) -> DiTConfig:
        return validate(DiTConfig, self.architecture)

    @property
    def sample_shape(self) -> Shape:
        return self.settings.sample_shape

    @property
    def condition_dropout(self) -> float:
        return self.settings.class_dropout_prob

    @property
    def kernel(self) -> KernelName:
        return self.settings.kernel

    @property
    def moe(self) -> BaseMoEConfig | None:
        return self.settings.moe

    @property
    def own_classes(self) -> list[str]:
        return self.settings.own_classes

    def describe(self) -> str:
        dit = self.settings
        experts = f"{dit.moe.router} with {dit.moe.num_experts} routed experts" if dit.moe else "dense"
        return f"{experts}, depth {dit.depth}, width {dit.hidden_size}"

    def training_flops(self) -> int:
        return training_flops_per_sample(self._settings_at_size())

    def routable_blocks(self) -> int:
        if is_dotted(attention := self.settings.attention):
            raise UserError(
                f"With tread, {attention} would get tokens that do not fill its grid.\n"
                "Leave out tread, or model.attention."
            )
        return self.settings.depth

    def flops_saved(self, blocks: range, tokens: int) -> int:
        return flops_saved(self._settings_at_size(), blocks, tokens)

    def costs(self, caption_tokens: int, kernel: KernelName) -> Costs:
        return DiTCosts(self._settings_at_size(), kernel)

    def _settings_at_size(self) -> DiTConfig:
        return self.settings.model_copy(update={"input_size": self.size[0]}) if self.size else self.settings

    def build(self) -> Any:
        with torch.device("meta"), limiting_tensors():
            return self.model_class(**self.settings.architecture(), kernel=self.kernel)

    def initial_weights(self, seed: int) -> InitialWeights:
        return InitialWeights(self.build(), self.settings, seed)

    def warm_start(self, stored: StoredModel, seed: int, class_names: Sequence[str] | None) -> RangeReader:
        return warm_start(stored, self.initial_weights(seed), class_names)

    def exporters(self) -> Mapping[str, Exporter]:
        return {"dit": write_dit_pipeline}

    def hidden_state(self, model: nn.Module, block_output: Any) -> Tensor:
        """With sequence parallelism, a block returns only this rank's tokens."""
        sequence: Any = model.sequence
        return block_output.tokens if sequence is None else sequence.gather(block_output.tokens)
