"""Which layers of a base model each `mode` adapts."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from moediff.adapters.conditional.config import Mode

_SELF, _CROSS, _BOTH = (rf".*\.attn{which}\.to_[kv]" for which in ("1", "2", "[12]"))
_CONV = r".*\.resnets\.\d+\.conv[12]"
_FEED_FORWARD = r"transformer_blocks\.\d+\.ff\.net\.0\.proj"  # PixArt's counterpart of `conv1`.
_SDXL_CORE = r"(down_blocks\.2|mid_block|up_blocks\.0)\."

# Each must match the whole of a layer's name.
PATTERNS: dict[Mode, str] = {
    "only_cross": _CROSS,
    "only_self": _SELF,
    "only_value": r".*\.attn[12]\.to_v",
    "full_attention": _BOTH,
    "only_conv": _CONV,
    "only_first_conv": r".*\.resnets\.0\.conv1",
    "only_res_conv": r".*\.resnets\.[01]\.conv1",
    "no_cross": f"{_SELF}|{_CONV}|{_FEED_FORWARD}",
    "full": f"{_BOTH}|{_CONV}|{_FEED_FORWARD}",
    "b-lora": r"up_blocks\.0\.attentions\.[01]\." + _BOTH,
    "b-lora_content": r"up_blocks\.0\.attentions\.0\." + _BOTH,
    "b-lora_style": r"up_blocks\.0\.attentions\.1\." + _BOTH,
    "sdxl_cross": _SDXL_CORE + _CROSS,
    "sdxl_self": _SDXL_CORE + _SELF,
    "sdxl_inner": r"(mid_block|up_blocks\.0\.attentions\.[01])\." + _CROSS,
}


class Target(NamedTuple):
    name: str  # The layer's name in diffusers.
    path: str  # The path of the module, which may fuse several such layers.
    outputs: int
    depth: int = 0  # How often a UNet has halved its grid here.
    part: str = ""  # `k` or `v`, in a fused layer.
    first_row: int | None = None

    @property
    def reads_text(self) -> bool:
        return ".attn2." in self.name

    @property
    def slot(self) -> str:
        """The prefix of this layer's updates in the module. The adapter's name follows it."""
        return f"{self.part}_lora" if self.part else "lora"


def targets_of(base: Any, mode: Mode) -> list[Target]:
    return [target for target in _candidates(base) if re.fullmatch(PATTERNS[mode], target.name)]


def _candidates(base: Any) -> Iterator[Target]:
    # A fused `qkv` layer stands for diffusers' `to_k` and `to_v`. Our own MLPs cannot be adapted, because
    # fused kernels read their weights without calling the layer, so no hook would run.
    for path, module in base.named_modules():
        if path.endswith(".attention.qkv"):
            block, width = path.removesuffix(".attention.qkv"), module.out_features // 3
            for part, first_row in (("k", width), ("v", 2 * width)):
                yield Target(f"{block}.attn1.to_{part}", path, width, 0, part, first_row)
    deepest = len(getattr(base, "down_blocks", [None])) - 1
    for name, module in base.named_modules():
        if re.fullmatch(PATTERNS["full"], name):
            place, index, *_ = name.split(".")
            if place == "mid_block":
                depth = deepest
            else:
                depth = {"down_blocks": int(index), "up_blocks": deepest - int(index)}.get(place, 0)
            yield Target(name, name, module.weight.shape[0], depth)
