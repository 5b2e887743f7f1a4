"""The UNets of pixel-space diffusion: diffusers' own, with the few changes that its settings cannot make."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from diffusers.models.embeddings import TimestepEmbedding, Timesteps
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.unets.unet_2d import UNet2DModel, UNet2DOutput
from torch import Tensor, nn

from moediff.errors import UserError
from moediff.models.dropout import SeededDropout

OWN_KEYS = ("widths", "stem_width", "output_norm_groups", "label_size")


class BlockContext(NamedTuple):
    """Passed as the blocks' `temb`, so that a checkpointed block is recomputed with the same seeds."""

    embedding: Tensor
    dropout_seeds: Tensor | None


class PixelUNet(UNet2DModel):
    """Also takes the arguments of `UNet2DModel`, except `block_out_channels`, which is `widths` here."""

    _no_split_modules = ["ResnetBlock2D", "Attention"]  # noqa: RUF012
    # If that key were saved, `UNet2DModel` would load our files and silently compute something else.
    ignore_for_config = ["block_out_channels"]  # noqa: RUF012
    time_embedding: TimestepEmbedding

    def __init__(
        self, widths: Sequence[int], stem_width: int, output_norm_groups: int, label_size: int, **shared: Any
    ) -> None:
        super().__init__(block_out_channels=widths, **shared)
        self.register_to_config(
            widths=widths, stem_width=stem_width, output_norm_groups=output_norm_groups, label_size=label_size
        )
        config, width, time_width = self.config, widths[0], self.time_embedding.linear_2.out_features

        def resnet(in_width: int) -> ResnetBlock2D:
            return ResnetBlock2D(
                in_channels=in_width,
                out_channels=width,
                temb_channels=time_width,
                groups=config.norm_num_groups,
                eps=config.norm_eps,
                non_linearity=config.act_fn,
                time_embedding_norm=config.resnet_time_scale_shift,
            )

        if stem_width != width:
            self.conv_in = nn.Conv2d(config.in_channels, stem_width, 3, padding=1)
            self.time_proj = Timesteps(stem_width, config.flip_sin_to_cos, config.freq_shift)
            self.down_blocks[0].resnets[0] = resnet(stem_width)
            self.up_blocks[-1].resnets[-1] = resnet(width + stem_width)
        self.time_embedding = TimestepEmbedding(stem_width, time_width, cond_proj_dim=label_size or None)
        self.conv_norm_out = nn.GroupNorm(output_norm_groups, width, config.norm_eps)
        for name, block in self.named_modules():
            if isinstance(block, ResnetBlock2D):
                block.dropout = SeededDropout(config.dropout, name)
                block.register_forward_pre_hook(_unpack_context, with_kwargs=True)

    @staticmethod
    def _get_init_keys(_: type) -> set[str]:
        """What `from_config` passes on. diffusers would look at this class's signature alone."""
        return UNet2DModel._get_init_keys(UNet2DModel) | set(OWN_KEYS)

    def forward(
        self,
        sample: Tensor,
        timestep: Tensor | float,
        augmentation: Tensor | None = None,
        dropout_seeds: Tensor | None = None,
    ) -> UNet2DOutput:
        """`timestep` may be a fraction. `augmentation` is a label [B, label_size], and zeros by default.

        Dropout applies only in training mode and with `dropout_seeds`, int32 [B], which the caller supplies.
        """
        dtype, label_size = next(self.parameters()).dtype, self.config.label_size
        if label_size:  # Always projected, as ZeRO-3 prefetches for the modules that the last pass called.
            augmentation = sample.new_zeros(1, label_size) if augmentation is None else augmentation
            augmentation = augmentation.to(dtype)
        elif augmentation is not None:
            raise UserError("This network was built without augmentation, and cannot take its label.")
        timesteps = torch.as_tensor(timestep, device=sample.device).expand(len(sample))
        embedding = self.time_embedding(self.time_proj(timesteps).to(dtype), augmentation)
        context = BlockContext(embedding, dropout_seeds)

        x = self.conv_in((2 * sample - 1 if self.config.center_input_sample else sample).to(dtype))
        skips: tuple[Tensor, ...] = (x,)
        for level in self.down_blocks:
            x, outputs = level(x, context)
            skips += outputs
        if self.mid_block is not None:
            x = self.mid_block(x, context)
        for level in self.up_blocks:
            count = len(level.resnets)
            x, skips = level(x, skips[-count:], context), skips[:-count]
        return UNet2DOutput(self.conv_out(self.conv_act(self.conv_norm_out(x))).to(sample.dtype))


def _unpack_context(block: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, Any]:
    x, context = (*arguments, *options.values())
    block.dropout.seeds = context.dropout_seeds
    return (x, context.embedding), {}
