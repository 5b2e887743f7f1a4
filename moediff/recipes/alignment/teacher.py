"""The frozen DINOv2 (Oquab et al.) whose patch tokens a denoiser is aligned with."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from moediff.checkpoint.checksums import weights_checksum
from moediff.data.encoders.dinov2 import IMAGENET_MEAN, IMAGENET_STD, load_dinov2
from moediff.models.dit_blocks import Grid


class Teacher:
    """Every rank holds it whole, outside the model, so ZeRO, the EMA and checkpoints never see it."""

    def __init__(self, name: str) -> None:
        module = load_dinov2(name, "repa.teacher")
        self.checksum = weights_checksum(tensor for _, tensor in sorted(module.state_dict().items()))
        self.module, self.width = module, int(module.config.hidden_size)
        self._positions: dict[Grid, Tensor] = {}
        self._statistics = torch.tensor([IMAGENET_MEAN, IMAGENET_STD])[..., None, None]

    @torch.no_grad()
    def __call__(self, images: Tensor, grid: Grid) -> Tensor:
        """fp32 features [B, rows, columns, F] of grey or RGB `images` in [-1, 1], after the final norm."""
        if self.module.device != images.device:
            self.module.to(images.device)
            self._statistics = self._statistics.to(images.device)
        (mean, std), embeddings = self._statistics, self.module.embeddings
        pixels = ((images.float() + 1) / 2 - mean) / std
        pixels = F.interpolate(pixels, [side * embeddings.patch_size for side in grid], mode="bicubic")
        first = embeddings.cls_token.expand(len(images), -1, -1)
        tokens = torch.cat([first, embeddings.patch_embeddings(pixels)], dim=1) + self._positions_for(grid)
        tokens = self.module.layernorm(self.module.encoder(tokens).last_hidden_state)
        return tokens[:, 1:].float().unflatten(1, grid)

    def flops(self, patches: int) -> int:
        """The matrix products for one image."""
        module, tokens = self.module, patches + 1
        weights = sum(weight.numel() for weight in module.encoder.parameters() if weight.dim() > 1)
        attention = 2 * module.config.num_hidden_layers * tokens**2 * self.width
        embedding = patches * module.embeddings.patch_embeddings.projection.weight.numel()
        return 2 * (tokens * weights + attention + embedding)

    def _positions_for(self, grid: Grid) -> Tensor:
        """REPA resamples the position table with antialiasing, which transformers does not."""
        if grid not in self._positions:
            table = self.module.embeddings.position_embeddings
            side = math.isqrt(table.shape[1] - 1)
            patches = table[:, 1:].unflatten(1, (side, side)).permute(0, 3, 1, 2)
            patches = F.interpolate(patches, grid, mode="bicubic", antialias=True)
            self._positions[grid] = torch.cat([table[:, :1], patches.flatten(2).mT], dim=1)
        return self._positions[grid]
