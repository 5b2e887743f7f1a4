"""diffusers' HiDream transformer, with the same output in training as in sampling."""

from typing import Any

import diffusers
from torch import Tensor

from moediff.errors import UserError


class HiDreamImageTransformer2DModel(diffusers.HiDreamImageTransformer2DModel):
    """diffusers' own returns patches in training, and in sampling reads each image's size from the device."""

    def patchify(self, hidden_states: Tensor) -> Any:
        rows, columns = (side // self.config.patch_size for side in hidden_states.shape[2:])
        if rows != columns and rows * columns > self.max_seq:
            raise UserError(
                f"HiDream takes at most {self.max_seq:,} patches in an image that is not square, and "
                f"{rows}×{columns} are more. Choose a smaller size."
            )
        tokens, mask, _, positions = super().patchify(hidden_states)
        return tokens, mask, [(rows, columns)] * len(tokens), positions

    def unpatchify(self, x: Tensor, img_sizes: list[tuple[int, int]], is_training: bool) -> Tensor:
        (rows, columns), patch = map(int, img_sizes[0]), self.config.patch_size
        patches = x[:, : rows * columns].reshape(len(x), rows, columns, patch, patch, -1)
        return patches.permute(0, 5, 1, 3, 2, 4).reshape(len(x), -1, rows * patch, columns * patch)
