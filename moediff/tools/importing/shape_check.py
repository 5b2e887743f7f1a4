"""Whether a state dict from another project holds the tensors of a model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moediff.errors import UserError

NAMED_FAULTS = 5


def require_fit(
    state: Mapping[str, Any],
    shapes: Mapping[str, tuple[int, ...]],
    *,
    part: str,
    file: Path,
    config: str,
    cure: str,
) -> None:
    """`state` is the `part` of `file`, and `shapes` are those of the model that `config` describes."""
    shared = [key for key in shapes if key in state]
    faults = {
        "Missing": [key for key in shapes if key not in state],
        "Extra": [key for key in state if key not in shapes],
        "Misshapen": [
            f"{key} is {list(state[key].shape)}, not {list(shapes[key])}"
            for key in shared
            if _holds_floats(state[key]) and state[key].shape != shapes[key]
        ],
        "Not floating-point tensors": [key for key in shared if not _holds_floats(state[key])],
    }
    if lines := [f"{kind}: {_first_few(keys)}." for kind, keys in faults.items() if keys]:
        heading = f"In {file}, {part} does not fit the model that {config} describes."
        raise UserError("\n".join([heading, *lines, cure]))


def _first_few(keys: list[str]) -> str:
    rest = [f"and {len(keys) - NAMED_FAULTS:,} more"] if len(keys) > NAMED_FAULTS else []
    return "; ".join([*keys[:NAMED_FAULTS], *rest])


def _holds_floats(value: Any) -> bool:
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta
    return is_dense and value.is_floating_point()
