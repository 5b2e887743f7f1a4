"""The published models. Whatever a preset leaves out takes the default of `DiTConfig` or of its router."""

from typing import Any

_SIZES = {
    "s": {"depth": 12, "hidden_size": 384, "num_heads": 6},
    "b": {"depth": 12, "hidden_size": 768, "num_heads": 12},
    "l": {"depth": 24, "hidden_size": 1024, "num_heads": 16},
    "xl": {"depth": 28, "hidden_size": 1152, "num_heads": 16},
}


def _with_experts(size: str, router: str) -> dict[str, Any]:
    return {**_SIZES[size], "moe": {"router": router}}


PRESETS: dict[str, dict[str, Any]] = {
    **{f"dit_{size}": shape for size, shape in _SIZES.items()},
    "tcdit_l_e8": _with_experts("l", "token_choice"),
    "ecdit_l_e8": _with_experts("l", "expert_choice"),
    **{f"diffmoe_{size}_e8": _with_experts(size, "diffmoe") for size in ("b", "l", "xl")},
    **{f"promoe_{size}": _with_experts(size, "promoe_tc") for size in _SIZES},
    "promoe_ec_l": _with_experts("l", "promoe_ec"),
}
