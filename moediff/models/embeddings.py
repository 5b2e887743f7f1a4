"""Sinusoidal embeddings of positions and timesteps."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moediff.kernels.weights import matmul_dtype

TIMESTEP_FREQUENCIES = 128
MAX_PERIOD = 10_000


def position_table(grid_size: int, hidden_size: int) -> Tensor:
    """[1, grid_size², hidden_size]: sines, then cosines, of the column and then of the row."""
    quarter = hidden_size // 4
    frequencies = MAX_PERIOD ** -(torch.arange(quarter, dtype=torch.float64, device="cpu") / quarter)
    token = torch.arange(grid_size**2, device="cpu")[:, None]
    column, row = token % grid_size * frequencies, token // grid_size * frequencies
    return torch.cat([column.sin(), column.cos(), row.sin(), row.cos()], dim=1).float()[None]


def stretched_positions(table: Tensor, rows: int, columns: int) -> Tensor:
    """A square grid's `table` [1, T, D], resampled to [1, rows · columns, D].

    The corners stay where they are, so no position lies outside those that the model was trained on.
    """
    side = math.isqrt(table.shape[1])
    if rows == columns == side:
        return table
    grid = table.to(torch.promote_types(table.dtype, torch.float32)).unflatten(1, (side, side))
    grid = F.interpolate(grid.movedim(3, 1), (rows, columns), mode="bicubic", align_corners=True)
    return grid.flatten(2).mT


def rope_angles(
    rows: int, columns: int, trained_tokens: float, head_width: int, device: torch.device
) -> Tensor:
    """2-D RoPE (Su et al.; Heo et al.) as `Backend.rotate` takes it: [1, rows · columns, head_width / 2, 2].

    Half of a head turns with the row, and then half with the column. A grid of other than `trained_tokens`
    is scaled to the same area.
    """
    quarter, token = head_width // 4, torch.arange(rows * columns, device=device)
    frequencies = MAX_PERIOD ** -(torch.arange(quarter, dtype=torch.float32, device=device) / quarter)
    positions = torch.stack([token // columns, token % columns], dim=1)
    angles = positions[..., None] * (frequencies * math.sqrt(trained_tokens / len(token)))
    return torch.stack([angles.cos(), angles.sin()], dim=-1).flatten(1, 2)[None]


def timestep_features(timesteps: Tensor, frequency_shift: int = 0) -> Tensor:
    """[B] → [B, 256], cosines first. Always fp32: bf16 cannot tell 997 from 996.

    diffusers' DiT has a `frequency_shift` of 1, and the original 0.
    """
    index = torch.arange(TIMESTEP_FREQUENCIES, dtype=torch.float32, device=timesteps.device)
    angles = timesteps.float()[:, None] * torch.exp(
        -math.log(MAX_PERIOD) * index / (TIMESTEP_FREQUENCIES - frequency_shift)
    )
    return torch.cat([angles.cos(), angles.sin()], dim=1)


class TimestepEmbedding(nn.Module):
    def __init__(self, hidden_size: int, frequency_shift: int = 0) -> None:
        super().__init__()
        self.frequency_shift = frequency_shift
        self.up = nn.Linear(2 * TIMESTEP_FREQUENCIES, hidden_size)
        self.down = nn.Linear(hidden_size, hidden_size)

    def forward(self, timesteps: Tensor) -> Tensor:
        features = timestep_features(timesteps, self.frequency_shift).to(matmul_dtype(self.up.weight))
        return self.down(F.silu(self.up(features)))
