"""Checking and converting what a recipe's `losses` and `preview` return."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from moediff.data.grids import make_grid
from moediff.data.images import samples_to_bytes
from moediff.engine.metric_names import COSTS, DISTANCE, SETTINGS
from moediff.errors import UserError

METRIC = "metric/"
TAKEN_NAMES = ("step", "lr", "grad_norm", DISTANCE, SETTINGS, *COSTS)
TAKEN_PREFIXES = ("speed/", "memory/", "held_out/", "median/", "mean/", "expert_load")


class Preview(NamedTuple):
    grid: Image.Image
    captioned: Sequence[tuple[str, Image.Image]] = ()  # Dashboards show these under their captions.


class NamedValues(NamedTuple):
    trained: dict[str, Tensor]  # The losses that have a gradient.
    logged: dict[str, Tensor]  # Everything, as the log names it, detached and sorted.
    loss_names: list[str]  # The names that do not start with `metric/`.

    def for_training(self, routers: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The terms of the total loss, including the losses of the `routers`, and the values for the log."""
        some = next(iter(self.trained.values()))
        losses = {
            name: self.trained[name] if name in self.trained else some.new_zeros(())
            for name in self.loss_names
        }
        if taken := self.logged.keys() & routers.keys():
            raise UserError(f"losses() returned {min(taken)!r}, which is also a router's loss. Rename it.")
        is_total = "loss" in self.loss_names  # The log's total also has the routers' losses.
        metrics = {name: value for name, value in self.logged.items() if name != "loss" or not is_total}
        return losses | dict(routers), metrics


def named_values(outputs: Any, device: torch.device, sums_all: bool = False) -> NamedValues:
    """With `sums_all`, a loss that has no gradient is part of the total too."""
    outputs = {"loss": outputs} if isinstance(outputs, Tensor) else outputs
    if not isinstance(outputs, Mapping):
        raise UserError(f"losses() returned a {type(outputs).__name__}. Return a tensor, or a dict of them.")
    trained, logged = {}, {}
    # Metrics come last, so that `metric/x` is logged in place of a loss called `x`.
    for key in sorted(outputs, key=lambda key: str(key).startswith(METRIC)):
        name = str(key).removeprefix(METRIC)
        if name in TAKEN_NAMES or name.startswith(TAKEN_PREFIXES):
            raise UserError(f"losses() returned {key!r}, a name that the log has already. Rename it.")
        values = _as_tensor(key, outputs[key], device)
        if name == str(key):
            if values.numel() != 1 and values.dim() > 1:
                raise UserError(
                    f"losses() returned {key!r} with the shape {list(values.shape)}. A loss is one number, "
                    f"or one for each sample. Take its mean, or name it {METRIC}{key} if it is only for "
                    "the log."
                )
            if values.requires_grad or sums_all:
                trained[name] = _mean(values)
        logged[name] = _mean(values.detach())
    if "loss" in outputs and trained.keys() - {"loss"}:
        raise UserError(
            f"losses() returned 'loss' beside {min(trained.keys() - {'loss'})!r}, and the log's loss is "
            f"the sum of all that have a gradient. Leave out a total, or name its parts {METRIC}…"
        )
    return NamedValues(trained, dict(sorted(logged.items())), sorted(logged.keys() & map(str, outputs)))


def _mean(values: Tensor) -> Tensor:
    return values.mean() if values.dim() else values


def _as_tensor(key: str, value: Any, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(device, torch.float32, non_blocking=True)
    if isinstance(value, int | float | np.ndarray | np.generic) and np.asarray(value).dtype.kind in "biuf":
        return torch.full((), float(np.asarray(value).mean()), dtype=torch.float32, device=device)
    raise UserError(
        f"losses() returned a {type(value).__name__} as {key!r}. Give a tensor, an array or a number."
    )


def as_preview(result: Any) -> Preview | None:
    if result is None or isinstance(result, Preview):
        return result
    if isinstance(result, Image.Image):
        return Preview(result)
    captioned = result.items() if _is_captioned(result) else ()
    return Preview(make_grid(preview_images(result), 10), [(str(text), image) for text, image in captioned])


def preview_images(result: Any) -> np.ndarray:
    """uint8 [N, H, W, C]"""
    if isinstance(result, Tensor) and result.dim() == 4:
        return samples_to_bytes(result.float().numpy(force=True))
    if not (isinstance(result, Image.Image) or _is_captioned(result)):
        raise UserError(
            "preview() should return a tensor [N, C, H, W], a PIL image, or PIL images by caption."
        )
    images = [result] if isinstance(result, Image.Image) else list(result.values())
    return np.stack([np.asarray(image.convert("RGB").resize(images[0].size)) for image in images])


def _is_captioned(result: Any) -> bool:
    return isinstance(result, Mapping) and {isinstance(x, Image.Image) for x in result.values()} == {True}
