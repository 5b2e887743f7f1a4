"""Published text-to-image MoE models: diffusers' own class, with our layer in place of each MoE block."""

import inspect
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from moediff.checkpoint.reader import RangeReader
from moediff.data.config import TextEncoderConfig
from moediff.errors import UserError
from moediff.families.base.built_in import BuiltInFamily
from moediff.families.base.layout import Layout, Piece
from moediff.families.base.text_conditioning import TextConditioning
from moediff.models.modules import empty_parameters, innermost_blocks
from moediff.moe.config import BaseMoEConfig
from moediff.moe.layer import MoELayer, moe_layers


class FusedExpertsFamily(BuiltInFamily):
    """It has no keys in `model`: the architecture always comes from a stored pipeline."""

    condition = "text"
    takes_any_size = True
    conditioning_class: ClassVar[type[TextConditioning]]
    patch_embedding: ClassVar[str]  # The layer that begins the residual stream.

    @abstractmethod
    def fused_layer(self, module: nn.Module) -> MoELayer | None:
        """Our layer for `module`, if that is one of diffusers' MoE blocks."""

    @abstractmethod
    def pieces_of(self, name: str, layer: MoELayer) -> Iterator[Piece]:
        """Where diffusers' block called `name` has each weight of our layer."""

    @classmethod
    def from_settings(cls, settings: Any) -> Self:
        raise cls._needs_weights()

    def initial_weights(self, seed: int) -> RangeReader:
        raise self._needs_weights()

    def model_keys(self) -> dict[str, Any]:
        return {}

    def with_settings(self, settings: Any) -> Self:
        return self

    @property
    def hidden_size(self) -> int:
        return self.architecture["num_attention_heads"] * self.architecture["attention_head_dim"]

    @cached_property
    def moe(self) -> BaseMoEConfig | None:
        """That of the last MoE layer. The others differ at most in their capacity."""
        return next((layer.config for layer in reversed(moe_layers(self._outline))), None)

    def describe(self) -> str:
        layers = moe_layers(self._outline)
        experts = f" with {layers[0].experts.count} experts in each of {len(layers)} layers" if layers else ""
        return self.title + experts

    def model(self) -> nn.Module:
        model = super().model()
        for name, module in list(model.named_modules()):
            if layer := self.fused_layer(module):
                model.set_submodule(name, layer)
        for index, block in enumerate(innermost_blocks(model)):
            for layer in moe_layers(block):
                layer.block_index = index
            block.register_forward_pre_hook(_by_position, with_kwargs=True)
        model.get_submodule(self.patch_embedding).register_forward_hook(_as_precise_as_input)
        return model

    def conditioning(
        self,
        text_encoder: TextEncoderConfig | None = None,
        constants: Mapping[str, Tensor] | None = None,
        downscale: int = 8,
    ) -> TextConditioning:
        return self.conditioning_class(self.architecture, text_encoder, constants, downscale)

    def file_model(self) -> Any:
        with empty_parameters():
            return super().model()

    @cached_property
    def layout(self) -> Layout:
        layers = {name: each for name, each in self._outline.named_modules() if isinstance(each, MoELayer)}
        pieces = [piece for name, layer in layers.items() for piece in self.pieces_of(name, layer)]
        shapes = {name: tuple(tensor.shape) for name, tensor in self.file_model().state_dict().items()}
        return Layout(pieces, self.shapes, shapes)

    @classmethod
    def _needs_weights(cls) -> UserError:
        return UserError(
            f"{cls.title} cannot be trained from scratch here. Use recipe=finetune, with its pipeline as "
            "base.path."
        )


def _by_position(block: nn.Module, arguments: Any, options: Any) -> Any:
    """diffusers calls its blocks by keyword, and ZeRO-3 follows the backward pass by positional inputs."""
    bound = inspect.signature(block.forward).bind(*arguments, **options)
    bound.apply_defaults()
    return bound.args, {}


def _as_precise_as_input(_layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    """Under autocast, the residual stream would be in bf16, and so would the noise level that follows it."""
    return output.to(inputs[0].dtype)
