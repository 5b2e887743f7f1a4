"""diffusers' HiDream transformer, with the same output in training as in sampling."""

import warnings
from types import SimpleNamespace
from typing import Any

import diffusers
from torch import Tensor

# Under autocast, the norms of queries and keys have bf16 inputs and fp32 weights. The result is right.
warnings.filterwarnings("ignore", "Mismatch dtype between input and weight")


class HiDreamImageTransformer2DModel(diffusers.HiDreamImageTransformer2DModel):
    """diffusers' own returns patches in training, and in sampling reads each image's size from the device."""

    def patchify(self, hidden_states: Tensor) -> Any:
        rows, columns = (side // self.config.patch_size for side in hidden_states.shape[2:])
        # An image that is not square is padded to `max_seq` tokens. diffusers fails on a larger one.
        limits = SimpleNamespace(config=self.config, max_seq=max(self.max_seq, rows * columns))
        tokens, mask, _, positions = diffusers.HiDreamImageTransformer2DModel.patchify(limits, hidden_states)
        return tokens, mask, [(rows, columns)] * len(tokens), positions

    def unpatchify(self, x: Tensor, img_sizes: list[tuple[int, int]], is_training: bool) -> Tensor:
        (rows, columns), patch = map(int, img_sizes[0]), self.config.patch_size
        patches = x[:, : rows * columns].reshape(len(x), rows, columns, patch, patch, -1)
        return patches.permute(0, 5, 1, 3, 2, 4).reshape(len(x), -1, rows * patch, columns * patch)
