"""The alignment loss and its projectors."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moediff.errors import UserError
from moediff.models.extra_losses import ExtraLoss
from moediff.models.token_route import select_tokens
from moediff.recipes.method_config import RepaConfig
from moediff.recipes.tread import KEPT

# The key of the target [B, rows, columns, F] in the loss's batch. It is absent once alignment has stopped.
FEATURES = "teacher_features"
MEAN_SHARE, STD_EPSILON = 0.6, 1e-6


class AlignmentLoss(ExtraLoss):
    """The negative cosine between each projected token and the teacher's features at its position."""

    def __init__(self, hidden_size: int, settings: RepaConfig, features: int) -> None:
        super().__init__(hidden_size, settings)
        self.is_spatial = settings.variant == "irepa"
        self.projector: nn.Module
        if self.is_spatial:
            self.projector = nn.Conv2d(hidden_size, features, 3, padding=1)
        else:
            width = settings.projector_width or 0
            self.projector = nn.Sequential(
                nn.Linear(hidden_size, width),
                nn.SiLU(),
                nn.Linear(width, width),
                nn.SiLU(),
                nn.Linear(width, features),
            )

    def forward(self, hidden_states: list[Tensor], batch: dict[str, Tensor]) -> Tensor:
        (hidden,) = hidden_states
        if FEATURES not in batch:
            # ZeRO expects the same modules to run, and the same weights to get gradients, in every step.
            return 0 * self._project(hidden[:1, :1].detach(), 1, 1).float().mean()
        _, rows, columns, _ = batch[FEATURES].shape
        target = batch[FEATURES].flatten(1, 2)
        if self.is_spatial:
            target = spatially_normalized(target)
        elif KEPT in batch and hidden.shape[1] == batch[KEPT].shape[1]:  # The block lies in TREAD's route.
            target = select_tokens(target, batch[KEPT])
        if hidden.shape[:2] != target.shape[:2]:
            raise UserError(
                f"repa needs one token for each of the {rows}×{columns} patches, but block "
                f"{self.settings.block} returns the shape {list(hidden.shape)}. Choose another repa.block."
            )
        projected = self._project(hidden, rows, columns)
        with torch.autocast(hidden.device.type, enabled=False):
            return -F.cosine_similarity(projected.float(), target, dim=-1).mean()

    def _project(self, hidden: Tensor, rows: int, columns: int) -> Tensor:
        if not self.is_spatial:
            return self.projector(hidden)
        grid = hidden.unflatten(1, (rows, columns)).permute(0, 3, 1, 2)
        return self.projector(grid).permute(0, 2, 3, 1).flatten(1, 2)

    def flops_per_token(self) -> int:
        """Forward and backward."""
        return 6 * sum(weight.numel() for weight in self.parameters() if weight.dim() > 1)


def spatially_normalized(features: Tensor) -> Tensor:
    """iREPA's target: [B, T, F] with much of what all of an image's tokens share taken out."""
    std, mean = torch.std_mean(features, dim=1, keepdim=True)
    return (features - MEAN_SHARE * mean) / (std + STD_EPSILON)
