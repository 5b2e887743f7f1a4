"""From what a user's `losses` and `preview` return to what the engine takes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from moediff.data.grids import make_grid
from moediff.data.images import samples_to_bytes
from moediff.engine.recipe import Preview
from moediff.errors import UserError

METRIC = "metric/"
TAKEN_NAMES = ("step", "lr", "grad_norm")
TAKEN_PREFIXES = ("speed/", "memory/", "held_out/", "median/", "mean/", "expert_load")


class NamedValues(NamedTuple):
    trained: dict[str, Tensor]
    logged: dict[str, Tensor]  # All of them as the log names them, detached and sorted.


def named_values(outputs: Any, device: torch.device) -> NamedValues:
    outputs = {"loss": outputs} if isinstance(outputs, Tensor) else outputs
    if not isinstance(outputs, Mapping):
        raise UserError(f"losses() returned a {type(outputs).__name__}. Return a tensor, or a dict of them.")
    trained, logged = {}, {}
    for key in sorted(
        outputs, key=lambda key: str(key).startswith(METRIC)
    ):  # A metric replaces its namesake.
        name = str(key).removeprefix(METRIC)
        if name in TAKEN_NAMES or name.startswith(TAKEN_PREFIXES):
            raise UserError(f"losses() returned {key!r}, a name that the log has already. Rename it.")
        values = _as_tensor(key, outputs[key], device)
        if name == str(key):
            if values.numel() != 1 and values.dim() > 1:
                raise UserError(
                    f"losses() returned {key!r} with the shape {list(values.shape)}. A loss is one number, "
                    f"or one a sample. Take its mean, or name it {METRIC}{key} if it is only for the log."
                )
            if values.requires_grad:
                trained[name] = values.mean()
        logged[name] = values.detach().mean()
    if "loss" in outputs and trained.keys() - {"loss"}:
        raise UserError(
            f"losses() returned 'loss' beside {min(trained.keys() - {'loss'})!r}, and the log's loss is "
            f"the sum of all that have a gradient. Leave out a total, or name its parts {METRIC}…"
        )
    return NamedValues(trained, dict(sorted(logged.items())))


def _as_tensor(key: str, value: Any, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(device, torch.float32, non_blocking=True)
    if isinstance(value, int | float | np.ndarray | np.generic) and np.asarray(value).dtype.kind in "biuf":
        return torch.full((), float(np.asarray(value).mean()), dtype=torch.float32, device=device)
    raise UserError(
        f"losses() returned a {type(value).__name__} as {key!r}. Give a tensor, an array or a number."
    )


def as_preview(result: Any) -> Preview | None:
    if result is None:
        return None
    if isinstance(result, Image.Image):
        return Preview(result)
    if isinstance(result, Tensor) and result.dim() == 4:
        return Preview(make_grid(samples_to_bytes(result.float().numpy(force=True)), 10))
    if _is_captioned(result):
        size = next(iter(result.values())).size
        images = np.stack([np.asarray(image.convert("RGB").resize(size)) for image in result.values()])
        return Preview(make_grid(images, 10), [(str(caption), image) for caption, image in result.items()])
    raise UserError("preview() should return a tensor [N, C, H, W], a PIL image, or PIL images by caption.")


def _is_captioned(result: Any) -> bool:
    return isinstance(result, Mapping) and {isinstance(x, Image.Image) for x in result.values()} == {True}
