"""The tensors of a diffusers model, read by range from whichever files hold them."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from moediff.checkpoint.weight_files import fetch_weights
from moediff.convert.upstream.checkpoint_file import load_torch_file
from moediff.errors import UserError
from moediff.hub import open_repository

# Older files, such as google/ddpm-cifar10-32, have these names in their attention layers.
OLD_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
UNUSED = ("caption_projection.y_embedding",)  # A leftover in older PixArt-α files.


class StoredTensors:
    """The files are mapped into memory, so opening them reads no weight."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._sliceable: dict[str, Any] = {}
        for file in fetch_weights(open_repository(folder), "").names:
            for key, values in _open(folder / file).items():
                if (name := _present_name(key)) not in UNUSED:
                    shape = values.shape if isinstance(values, Tensor) else values.get_shape()
                    self.shapes[name], self._sliceable[name] = tuple(shape), values

    def require(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Refuse any other tensors, since diffusers would leave a missing one at its initial value."""
        wanted = {name: tuple(shape) for name, shape in shapes.items()}
        if misfits := [name for name in wanted | self.shapes if wanted.get(name) != self.shapes.get(name)]:
            raise UserError(
                f"The model in {self.folder} is damaged: {len(misfits)} tensor(s) are missing, unknown or of "
                f"another shape than its config.json says, such as {misfits[0]}."
            )

    def read(self, name: str, start: int, stop: int) -> Tensor:
        shape = self.shapes[name]
        row = math.prod(shape[1:])
        first = start // row
        rows = self._sliceable[name][slice(first, -(-stop // row)) if shape else ...]
        values = rows.flatten()[start - first * row : stop - first * row]
        return values.float() if values.is_floating_point() else values

    def whole(self, name: str) -> Tensor:
        return self.read(name, 0, math.prod(self.shapes[name])).view(self.shapes[name])


def _open(file: Path) -> dict[str, Any]:
    if file.suffix == ".bin":
        state = load_torch_file(file)
        if not (isinstance(state, dict) and all(isinstance(each, Tensor) for each in state.values())):
            raise UserError(f"{file} is no state dict. Save the model again with save_pretrained.")
        return {str(key): values.detach() for key, values in state.items()}
    try:
        opened = safe_open(file, "pt")
        return {key: opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise UserError(f"The model in {file.parent} is damaged: {error}, in {file.name}.") from error


def _present_name(key: str) -> str:
    return re.sub(
        r"(?<=attentions\.\d\.)(query|key|value|proj_attn)(?=\.)", lambda old: OLD_NAMES[old[0]], key
    )
