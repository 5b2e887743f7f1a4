"""`callback_on_step_end`, as diffusers' pipelines call it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moediff.diffusion.objective import Condition
from moediff.diffusion.sampling import Steering
from moediff.errors import UserError, either
from moediff.inference.generation import ImageMaker

StepCallback = Callable[[Any, int, Tensor, dict[str, Tensor]], dict[str, Tensor] | None]
CONDITION_KEYS = {"class_labels": "label", "prompt_embeds": "caption"}  # By their names in diffusers.


class _Interrupted(Exception):
    def __init__(self, latents: Tensor) -> None:
        self.latents = latents


def samples_with_callback(
    pipeline: Any,
    maker: ImageMaker,
    condition: Condition,
    noises: Iterator[Tensor],
    callback: StepCallback,
    names: Sequence[str],
) -> Tensor:
    """The callback may replace tensors, and set the pipeline's `_guidance_scale` and `_interrupt`."""
    names = getattr(callback, "tensor_inputs", names)  # diffusers' `PipelineCallback`s name their own.
    known = pipeline._callback_tensor_inputs
    if unknown := [name for name in names if name not in known]:
        raise UserError(
            f"callback_on_step_end_tensor_inputs may hold {either(known)}, but has {unknown[0]!r}."
        )

    def after_step(index: int, t: Tensor, x: Tensor) -> Tensor:
        keys = {name: key for name, key in CONDITION_KEYS.items() if name in known}
        tensors = {name: condition[key] for name, key in keys.items()}
        tensors["latents"] = x.to(torch.float32, copy=True)
        returned = callback(pipeline, index, t, {name: tensors[name] for name in names}) or {}
        latents = _like(tensors["latents"], returned.get("latents"), "latents")
        condition.update({key: _like(tensors[name], returned.get(name), name) for name, key in keys.items()})
        if pipeline.interrupt:
            raise _Interrupted(latents)
        return torch.where(latents == x.float(), x, latents)  # EDM's solver keeps its float64 digits.

    def guidance() -> float:
        if (scale := pipeline.guidance_scale) == maker.settings.guidance:
            return scale
        # diffusers' callbacks turn guidance off with any scale up to 1, and usually with 0.
        changed = maker.settings.model_copy(update={"guidance": max(scale, 1)})
        return replace(maker, settings=changed).settings.guidance  # This refuses it without a null label.

    try:
        return maker.samples_for(condition, noises, Steering(after_step, guidance))
    except _Interrupted as interruption:
        return interruption.latents


def _like(given: Tensor, returned: Tensor | None, name: str) -> Tensor:
    if returned is None:
        return given
    if returned.shape != given.shape:
        raise UserError(
            f"callback_on_step_end returned {name} of shape {list(returned.shape)}. "
            f"Keep the shape {list(given.shape)}."
        )
    return returned.to(given)
