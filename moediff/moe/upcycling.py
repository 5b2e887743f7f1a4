"""Upcycling (Komatsuzaki et al.): the MoE layers of a new model, made from a dense model's MLPs.

An MLP is a sum over its hidden units. The shared expert takes the strongest units that it can hold, and
every other expert takes a copy of the rest, scaled to undo the gates. Any further units of an expert keep
their random input weights, and start with output weights of zero.
"""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor

from moediff.checkpoint.reader import RangeReader
from moediff.errors import UserError
from moediff.kernels.weights import MlpShape
from moediff.moe.context import RoutingContext
from moediff.moe.counting import active_parameters
from moediff.moe.initializers import materialize
from moediff.moe.layer import MoELayer
from moediff.moe.routers.base import Gating
from moediff.moe.weights import LayerWeights
from moediff.seeding import random_stream

PROBE_TOKENS = 4096
BIASED_SWIGLU = "SwiGLU with biases"


class UpcycledLayers:
    """Reads ranges of the new MoE `layers`, which all have the same config.

    The parent has an MLP of the shape `dense` in each one's place. `read` gives its weights under the names
    of a `FeedForward`: `<layer>.up.weight`, `<layer>.down.bias` and so on.
    """

    def __init__(
        self, layers: Sequence[LayerWeights], dense: MlpShape, read: RangeReader, tokens_per_sample: int
    ) -> None:
        self.layers, self.dense, self.read = {fresh.name: fresh for fresh in layers}, dense, read
        layer = layers[0].layer
        shared = layer.shared.shape if layer.shared else None
        # A GELU unit cannot stand in for a SwiGLU unit, nor the other way round.
        self.shared_units = min(shared.width, dense.width) if shared and _kind(shared) == _kind(dense) else 0
        self.routed_units = dense.width - self.shared_units
        self._orders: dict[str, Tensor] = {}
        self._check_fit(layer)
        self.gating = Gating()
        if self.routed_units:
            self.gating = layer.router.upcycled_gating() or _fitted_gating(layers[0], tokens_per_sample)

    def replaces(self, name: str) -> bool:
        """Whether this tensor, of either model, lies where the MoE layers are."""
        return self._layer_of(name) is not None

    def describe(self, parent_shapes: Mapping[str, Sequence[int]]) -> str:
        shared, routed = self.shared_units, self.routed_units
        parts = [f"{shared} in the shared expert"] if shared else []
        if routed:
            parts.append(f"{routed} in each routed expert, scaled by {self.gating.output_scale:.3g}")
        return (
            f"Upcycled {len(self.layers)} MLP(s) of {self.dense.width} units: {', and '.join(parts)}. "
            f"{self.gating.verdict}. {self._describe_cost(parent_shapes)}"
        )

    def _describe_cost(self, parent_shapes: Mapping[str, Sequence[int]]) -> str:
        before = sum(map(math.prod, parent_shapes.values()))
        kept = sum(math.prod(shape) for name, shape in parent_shapes.items() if not self.replaces(name))
        after = kept + sum(active_parameters(fresh.layer) for fresh in self.layers.values())
        growth = after / before - 1
        return f"A token uses {after:,} active parameters, against the parent's {before:,} ({growth:+.0%})."

    def __call__(self, name: str, start: int, stop: int) -> Tensor:
        fresh = self._layer_of(name)
        assert fresh is not None
        part, _, key = name.removeprefix(f"{fresh.name}.").partition(".")
        if part == "router":
            return fresh(name, start, stop) * self.gating.weight_scales.get(key, 1)
        key = key.replace("_", ".")  # A stack's `up_weight` is an MLP's `up.weight`.
        places = range(self.shared_units) if part == "shared" else range(self.shared_units, self.dense.width)
        scale = self.gating.output_scale if part == "experts" else 1
        shape = fresh.shapes[name][0 if part == "shared" else 1 :]
        size = math.prod(shape)
        first, last = start // size, math.ceil(stop / size)

        if key == "up.weight":
            values = fresh(name, first * size, last * size).view(-1, *shape)
        else:
            values = torch.zeros(last - first, *shape, dtype=torch.float32, device="cpu")
        if places:
            self._copy_units(fresh.name, key, places, scale, values)
        return values.flatten()[start - first * size : stop - first * size]

    def _layer_of(self, name: str) -> LayerWeights | None:
        return next((fresh for layer, fresh in self.layers.items() if name.startswith(f"{layer}.")), None)

    def _copy_units(self, layer: str, key: str, places: range, scale: float, experts: Tensor) -> None:
        """Copy the parent's units at these `places` of `_order` to the start of each of the `experts`."""
        name, size, width = f"{layer}.{key}", self.dense.hidden_size, self.dense.width
        units = self._order(layer)[places.start : places.stop]
        if name.endswith("down.bias"):
            if places.start == 0:  # Only the expert with the first units adds the output bias.
                experts[:] = self.read(name, 0, size).float() * scale
        elif name.endswith("down.weight"):
            whole = self.read(name, 0, size * width).view(size, width)
            experts[..., : len(units)] = whole[:, units].float() * scale
        else:
            halves, columns = 2 if self.dense.swiglu else 1, size if name.endswith("weight") else 1
            whole = self.read(name, 0, halves * width * columns).view(halves, width, columns)
            rows = experts.view(len(experts), halves, -1, columns)
            rows[:, :, : len(units)] = whole[:, units]

    def _order(self, layer: str) -> Tensor:
        """The parent's units, strongest first. The shared expert takes those, as no gate distorts it."""
        size, width = self.dense.hidden_size, self.dense.width
        if not (self.shared_units and self.routed_units):
            return torch.arange(width, device="cpu")
        if layer not in self._orders:
            # In float64, so that hosts that sum in different orders still agree.
            up = self.read(f"{layer}.up.weight", 0, self.dense.up_width * size)
            strength = up.view(-1, width, size).double().norm(dim=2).prod(0)
            down = self.read(f"{layer}.down.weight", 0, size * width)
            strength *= down.view(size, width).double().norm(dim=0)
            self._orders[layer] = strength.argsort(descending=True, stable=True)
        return self._orders[layer]

    def _check_fit(self, layer: MoELayer) -> None:
        expert, router, needed = layer.experts.shape, layer.router, self.routed_units
        was, now = _kind(self.dense), _kind(expert)
        if needed and was != now:
            cure = f"Set model.use_swiglu={str(self.dense.swiglu).lower()}"
            if BIASED_SWIGLU in (was, now):
                cure = "Keep model.mlp and model.use_swiglu as they were"
            elif router.expert_shapes(self.dense)[0].swiglu != self.dense.swiglu:
                cure = f"The router {layer.config.router} has only {now} experts: choose another"
            raise UserError(f"its MLPs use {was}, and this model's use {now}.\n{cure}.")
        if expert.width < needed:
            raise UserError(
                f"its MLPs have {self.dense.width} units, of which a shared expert takes "
                f"{self.shared_units} and a routed expert only {expert.width}.\n"
                f"Set model.moe.expert_width to {needed} or more."
            )


def _kind(shape: MlpShape) -> str:
    if not shape.swiglu:
        return "GELU"
    return BIASED_SWIGLU if shape.has_bias else "SwiGLU"


def _fitted_gating(fresh: LayerWeights, tokens_per_sample: int) -> Gating:
    """Identical experts give one expert's output times the sum of a token's gates, which should be 1."""
    gates = _gate_sums(fresh, tokens_per_sample)
    if not gates.any():
        raise UserError("the new router gives every token a gate of zero, so no expert could replace an MLP.")
    # The scales are rounded, so that the last bits of a host's arithmetic never reach the weights.
    if gates.std() < 1e-5 * gates.mean():
        verdict = "Every token's gates have the same sum, so the MoE layers compute what the MLPs did"
        return Gating(float(f"{1 / gates.mean():.5g}"), verdict=verdict)
    scale = float(f"{gates.mean().clamp(min=0) / gates.square().mean():.2g}")  # Least squares.
    error = (scale * gates - 1).square().mean().sqrt()
    verdict = (
        f"This is not exact: on random tokens, the gates leave the routed units off by {error:.0%}. "
        "model.moe.exact_upcycling=true would make it exact"
    )
    return Gating(scale, verdict=verdict)


@torch.no_grad()
def _gate_sums(fresh: LayerWeights, tokens_per_sample: int) -> Tensor:
    """The sum of the gates that the new router gives each of some random tokens."""
    router = deepcopy(fresh.layer.router).eval()
    materialize(router, fresh, torch.device("cpu"), f"{fresh.name}.router.")
    shape = math.ceil(PROBE_TOKENS / tokens_per_sample), tokens_per_sample, router.hidden_size
    tokens = torch.from_numpy(random_stream(fresh.seed, "upcycling").standard_normal(shape, np.float32))
    choice = router(tokens, torch.ones(len(tokens), dtype=torch.bool, device="cpu"), RoutingContext()).choice
    return (choice.gate.double() * (choice.expert < router.num_experts)).sum(1)
