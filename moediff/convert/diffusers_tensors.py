"""The tensors of a diffusers model, read by range from whichever files hold them."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from moediff.checkpoint.reader import RangeReader, reader_of
from moediff.checkpoint.safetensors_file import SafetensorsFile
from moediff.checkpoint.weight_files import fetch_weights
from moediff.convert.upstream.checkpoint_file import load_torch_file
from moediff.errors import UserError
from moediff.hub import open_repository

# Older files, such as google/ddpm-cifar10-32, have these names in their attention layers.
OLD_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
UNUSED = ("caption_projection.y_embedding",)  # A leftover in older PixArt-α files.


class StoredTensors:
    """Opening the files reads no weight, and a range that was read stays in no memory but the caller's."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._homes: dict[str, tuple[str, RangeReader, str]] = {}  # The file, its reader, and the key there.
        for file in fetch_weights(open_repository(folder), "").names:
            shapes, read = _open(folder / file)
            for key, shape in shapes.items():
                if (name := _present_name(key)) not in UNUSED:
                    self.shapes[name], self._homes[name] = shape, (file, read, key)

    def require(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Refuse any other tensors, since diffusers would leave a missing one at its initial value."""
        wanted = {name: tuple(shape) for name, shape in shapes.items()}
        if misfits := [name for name in wanted | self.shapes if wanted.get(name) != self.shapes.get(name)]:
            raise UserError(
                f"The model in {self.folder} is damaged: {len(misfits)} tensor(s) are missing, unknown or of "
                f"another shape than its config.json says, such as {misfits[0]}."
            )

    def read(self, name: str, start: int, stop: int) -> Tensor:
        file, read, key = self._homes[name]
        try:
            values = read(key, start, stop)
        except OSError as error:
            raise _damaged(self.folder / file, error) from error
        return values.float() if values.is_floating_point() else values

    def whole(self, name: str) -> Tensor:
        return self.read(name, 0, math.prod(self.shapes[name])).view(self.shapes[name])


def _open(file: Path) -> tuple[dict[str, tuple[int, ...]], RangeReader]:
    if file.suffix == ".bin":
        state = load_torch_file(file)
        if not (isinstance(state, dict) and all(isinstance(each, Tensor) for each in state.values())):
            raise UserError(f"{file} is no state dict. Save the model again with save_pretrained.")
        tensors = {str(key): values.detach() for key, values in state.items()}
        return {key: tuple(values.shape) for key, values in tensors.items()}, reader_of(tensors)
    try:
        opened = SafetensorsFile(file)
    except OSError as error:
        raise _damaged(file, error) from error
    return {key: kind.shape for key, kind in opened.tensors.items()}, opened.read


def _damaged(file: Path, error: OSError) -> UserError:
    return UserError(f"The model in {file.parent} is damaged: {error}, in {file.name}.")


def _present_name(key: str) -> str:
    return re.sub(
        r"(?<=attentions\.\d\.)(query|key|value|proj_attn)(?=\.)", lambda old: OLD_NAMES[old[0]], key
    )
