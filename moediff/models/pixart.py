"""diffusers' PixArt with an MoE layer in place of the MLP of some blocks."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.transformers.pixart_transformer_2d import PixArtTransformer2DModel
from torch import Tensor

from moediff.config.dotted import require_trust
from moediff.errors import UserError
from moediff.moe.config import read_moe_section
from moediff.moe.layer import MoELayer

# With other values, diffusers' blocks compute something that `PixArtBlock` or the experts do not.
REQUIRED_ARGUMENTS = {"activation_fn": "gelu-approximate", "dropout": 0, "attention_type": "default"}


class PixArtBlock(BasicTransformerBlock):
    """diffusers' block in its PixArt form, except that it passes `is_null` on to an MoE layer."""

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None,
        encoder_hidden_states: Tensor,
        encoder_attention_mask: Tensor | None,
        timestep: Tensor,
        cross_attention_kwargs: Mapping[str, Any],
        class_labels: None,
    ) -> Tensor:
        block: Any = self
        stream, options = hidden_states, dict(cross_attention_kwargs)
        is_null = options.pop("is_null")
        terms = block.scale_shift_table + timestep.reshape(len(stream), 6, -1)
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = terms.chunk(6, dim=1)

        tokens = block.norm1(stream) * (1 + scale) + shift
        stream = stream + gate * block.attn1(tokens, attention_mask=attention_mask, **options)
        stream = stream + block.attn2(stream, encoder_hidden_states, encoder_attention_mask, **options)
        tokens = block.norm2(stream) * (1 + mlp_scale) + mlp_shift
        output = block.ff(tokens, is_null) if isinstance(block.ff, MoELayer) else block.ff(tokens)
        return stream + mlp_gate * output


class MoEPixArt(PixArtTransformer2DModel):
    """Takes the arguments of diffusers' class, and the section `model.moe`."""

    _no_split_modules = ["PixArtBlock", "PatchEmbed"]  # noqa: RUF012

    def __init__(self, *, moe: Mapping[str, Any], **arguments: Any) -> None:
        super().__init__(**arguments)
        for name, value in REQUIRED_ARGUMENTS.items():
            if (given := arguments.get(name, value)) != value:
                raise UserError(
                    f"Experts need a PixArt with {name}={value}, and this one has {given}. "
                    "Leave out model.moe."
                )
        config = read_moe_section(moe)
        self.register_to_config(moe=config.model_dump(mode="json"))
        for index, block in enumerate(self.transformer_blocks):
            block.__class__ = PixArtBlock
            if config.replaces_mlp(index):
                block.ff = layer = MoELayer(self.inner_dim, config=config)
                layer.block_index = index

    @staticmethod
    def _get_init_keys(_input_class: type) -> set[str]:
        """diffusers passes on only those keys of a config that it finds in the signature of `__init__`."""
        return {"moe", *PixArtTransformer2DModel._get_init_keys(PixArtTransformer2DModel)}

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: Any, *, trust_code: bool = False, **options: Any
    ) -> Any:
        """As in diffusers. A model with a router from outside moediff needs `trust_code=True`."""
        source = pretrained_model_name_or_path
        stored: Any = cls.load_config(source, **options)
        routers = read_moe_section(stored.get("moe")).own_classes
        require_trust(source, routers, trust_code, *[source] * Path(source).is_dir())
        return super().from_pretrained(source, **options)

    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        timestep: Tensor,
        *,
        is_null: Tensor | None = None,
        cross_attention_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """As in diffusers. `is_null` [B] marks the samples with no caption, for the unconditional expert."""
        # As the blocks' argument, the flag is still there when activation checkpointing calls them again.
        for_blocks = {**(cross_attention_kwargs or {}), "is_null": is_null}
        return super().forward(
            hidden_states, encoder_hidden_states, timestep, cross_attention_kwargs=for_blocks, **options
        )
