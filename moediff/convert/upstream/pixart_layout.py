"""How the tensors of diffusers' PixArt map to a state dict of PixArt's own trainer."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from moediff.families.base.family import Family

NULL_CAPTION = "y_embedder.y_embedding"
NOT_WEIGHTS = ("pos_embed", NULL_CAPTION)  # The position table is computed again, for any size.
UNSUPPORTED = {
    "QK normalisation": r"\.attn\.[qk]_norm\.",
    "key and value compression": r"\.attn\.(sr|norm)\.",
}
RENAMES = [
    (r"^pos_embed\.proj", "x_embedder.proj"),
    (r"^caption_projection\.linear_", "y_embedder.y_proj.fc"),
    (r"(?<=_embedder\.)linear_1", "mlp.0"),
    (r"(?<=_embedder\.)linear_2", "mlp.2"),
    (r"^adaln_single\.emb\.timestep_", "t_"),
    (r"^adaln_single\.emb\.resolution_", "csize_"),
    (r"^adaln_single\.emb\.aspect_ratio_", "ar_"),
    (r"^adaln_single\.linear", "t_block.1"),
    (r"^proj_out", "final_layer.linear"),
    (r"^scale_shift_table", "final_layer.scale_shift_table"),
    (r"^transformer_blocks", "blocks"),
    (r"attn1\.to_[qkv]", "attn.qkv"),
    (r"attn1\.to_out\.0", "attn.proj"),
    (r"attn2\.to_q", "cross_attn.q_linear"),
    (r"attn2\.to_[kv]", "cross_attn.kv_linear"),
    (r"attn2\.to_out\.0", "cross_attn.proj"),
    (r"ff\.net\.0\.proj", "mlp.fc1"),
    (r"ff\.net\.2", "mlp.fc2"),
]


class PixArtLayout:
    def __init__(self, network: Family) -> None:
        own = {name: tensor.shape for name, tensor in network.build().state_dict().items()}
        # A native tensor is one of ours, or stacks q, k and v along its first axis, in the model's order.
        self.parts: dict[str, list[str]] = {}
        for name in own:
            self.parts.setdefault(_native_name(name), []).append(name)
        self.shapes = {  # By the native name.
            key: (len(names) * own[names[0]][0], *own[names[0]][1:]) for key, names in self.parts.items()
        }

    def split(self, key: str, values: Tensor) -> dict[str, Tensor]:
        """Our tensors in the native tensor `key`."""
        names = self.parts[key]
        return dict(zip(names, values.float().chunk(len(names)), strict=True))


def unsupported_features(state: Mapping[str, Any]) -> list[str]:
    return [name for name, pattern in UNSUPPORTED.items() if any(re.search(pattern, key) for key in state)]


def has_micro_conditions(state: Mapping[str, Any]) -> bool:
    return any(key.startswith("csize_embedder.") for key in state)


def _native_name(name: str) -> str:
    for pattern, replacement in RENAMES:
        name = re.sub(pattern, replacement, name)
    return name
