"""Where DDAE keeps each tensor of a `PixelUNet`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

OUTER = {
    "conv_in": "image_proj",
    "time_embedding.linear_1": "time_emb.lin1",
    "time_embedding.linear_2": "time_emb.lin2",
    "time_embedding.cond_proj": "time_emb.aug_emb",
    "conv_norm_out": "norm",
    "conv_out": "final",
}
MIDDLE = {"resnets.0": "res1", "attentions.0": "attn", "resnets.1": "res2"}
IN_BLOCKS = {
    "conv2": "conv2.1",
    "time_emb_proj": "time_emb.1",
    "conv_shortcut": "shortcut",
    "group_norm": "norm",
    "to_out.0": "output",
    **dict.fromkeys(("to_q", "to_k", "to_v"), "projection"),
}


class DdaeLayout:
    def __init__(self, model: Any) -> None:
        self.model = model
        blocks = {f"mid_block.{ours}": f"middle.{theirs}" for ours, theirs in MIDDLE.items()}
        blocks |= _flat_list(model.down_blocks, "down") | _flat_list(model.up_blocks, "up")
        self.keys: dict[str, str] = {}  # Maps our names to DDAE's keys.
        self.shapes: dict[str, tuple[int, ...]] = {}  # The shapes under DDAE's keys.
        for name, tensor in model.state_dict().items():
            layer, _, kind = name.rpartition(".")
            if layer in OUTER:
                theirs = OUTER[layer]
            else:
                block = next(block for block in blocks if name.startswith(f"{block}."))
                inner = layer.removeprefix(f"{block}.")
                theirs = f"{blocks[block]}.{IN_BLOCKS.get(inner, inner)}"
            self.keys[name] = key = f"{theirs}.{kind}"
            self.shapes[key] = (len(tensor) * (3 if theirs.endswith("projection") else 1), *tensor.shape[1:])

    def tensor(self, name: str, state: Mapping[str, Tensor]) -> Tensor:
        values = state[self.keys[name]].float()
        attention, found, rest = name.rpartition(".to_")
        if not found or rest.startswith("out"):
            return values.contiguous()
        heads = self.model.get_submodule(attention).heads
        # The rows are laid out as [head, (q, k, v), the head's width].
        return values.unflatten(0, (heads, 3, -1))[:, "qkv".index(rest[0])].flatten(0, 1).contiguous()


def _flat_list(levels: Any, way: str) -> dict[str, str]:
    """DDAE numbers the blocks and resamplers of all levels in the order in which they run."""
    names, position = {}, 0
    for index, level in enumerate(levels):
        ours = f"{way}_blocks.{index}"
        for number in range(len(level.resnets)):
            names[f"{ours}.resnets.{number}"] = f"{way}.{position}.res"
            names[f"{ours}.attentions.{number}"] = f"{way}.{position}.attn"
            position += 1
        for resampler in getattr(level, f"{way}samplers") or ():
            names[f"{ours}.{way}samplers.0"] = f"{way}.{position}" + ".op" * hasattr(resampler, "norm1")
            position += 1
    return names
