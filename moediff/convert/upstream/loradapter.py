"""LoRAdapter's checkpoints: a folder for each adapter, with a pickled dict of tensors for each part."""

import re
from pathlib import Path

from torch import Tensor

from moediff.convert.upstream.checkpoint_file import load_torch_file
from moediff.errors import UserError, explain_os_errors

LAYERS_FILE, MAPPER_FILE, ENCODER_FILE = (f"{part}-checkpoint.pt" for part in ("lora", "mapper", "encoder"))
PARTS = ("A", "B", "gamma", "beta")


def adapter_folders(path: Path) -> dict[str, Path]:
    """The adapters' folders by name.

    `path` is a checkpoint or one adapter's folder; otherwise there are none.
    """
    with explain_os_errors(f"read {path}"):
        if (path / LAYERS_FILE).exists():
            return {path.resolve().name: path}
        return {file.parent.name: file.parent for file in sorted(path.glob(f"*/{LAYERS_FILE}"))}


def read_adapter(folder: Path) -> dict[str, Tensor]:
    """An adapter's tensors, under the names that `owner_of` gives them."""
    tensors = _layers(folder / LAYERS_FILE)
    tensors |= {f"mapper.{key}": value for key, value in _tensors(folder / MAPPER_FILE).items()}
    if (folder / ENCODER_FILE).exists():  # Upstream's encoders keep their network in one attribute.
        encoder = _tensors(folder / ENCODER_FILE)
        tensors |= {f"encoder.network.{key.partition('.')[2]}": value for key, value in encoder.items()}
    return tensors


def convert_layer(parts: dict[str, Tensor]) -> dict[str, Tensor]:
    """Turn γ and β into matrices.

    LoRAdapter averages the outputs of `n_transformations` linear maps, which equals one map with their mean
    weights.
    """
    rank = len(parts["A"])
    folded = {name: parts[name].flatten(1).unflatten(0, (-1, rank)).mean(0) for name in ("gamma", "beta")}
    return parts | folded


def _layers(file: Path) -> dict[str, Tensor]:
    layers: dict[str, dict[str, Tensor]] = {}
    for key, value in _tensors(file).items():
        found = re.fullmatch(r"(.+)\.(?:emb_)?(A|B|gamma|beta)\.weight", key)
        if not found or value.dim() not in (2, 4) or not value.numel():
            raise UserError(
                f"{file} holds {key}, which is not a weight of a LoRAdapter layer. Give upstream's file."
            )
        layers.setdefault(found[1], {})[found[2]] = value
    if not layers:
        raise UserError(f"{file} holds no layers. Give upstream's file.")
    tensors: dict[str, Tensor] = {}
    for path, parts in layers.items():
        if len(parts) < len(PARTS) or any(len(parts[name]) % len(parts["A"]) for name in ("gamma", "beta")):
            raise UserError(
                f"{file} is damaged: {path} lacks one of A, B, gamma and beta, or their ranks differ."
            )
        tensors |= {f"base.{path}.lora.{name}.weight": value for name, value in convert_layer(parts).items()}
    return tensors


def _tensors(file: Path) -> dict[str, Tensor]:
    content = load_torch_file(file)
    if not (isinstance(content, dict) and all(isinstance(value, Tensor) for value in content.values())):
        raise UserError(f"{file} should hold a dict of tensors, as LoRAdapter saves it.")
    return {str(key): value.detach().float() for key, value in content.items()}
