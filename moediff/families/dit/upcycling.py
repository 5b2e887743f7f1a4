"""Upcycling (Komatsuzaki et al.): the MoE layers of a new model, made from a dense model's MLPs.

An MLP is a sum over its hidden units. The shared expert takes the strongest that it can hold, and every
other expert a copy of the rest, scaled to undo the gates. A spare unit starts fresh, with an output of zero.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moediff.checkpoint.reader import RangeReader
from moediff.errors import UserError
from moediff.kernels.weights import MlpShape
from moediff.models.dit import meta_model
from moediff.models.dit_config import DiTConfig
from moediff.models.dit_weights import InitialWeights
from moediff.moe.config import MoEConfig, ProMoEConfig, ScheduledCapacityConfig, TokenChoiceConfig
from moediff.moe.context import RoutingContext
from moediff.moe.layer import ROUTERS, MoELayer
from moediff.seeding import random_stream

# Scaling a router changes no choice, and brings every softmax gate this close to 1 / E.
ROUTER_DAMPING = 1e-3
PROBE_TOKENS = 4096
EXACT = "The MoE layers compute exactly what the MLPs did"


class Gating(NamedTuple):
    output_scale: float  # Of the routed experts.
    router_scale: float
    verdict: str


class Upcycling:
    """Reads ranges of the new model's MoE layers. `read` gives those of the dense `parent`."""

    def __init__(self, parent: DiTConfig, read: RangeReader, fresh: InitialWeights) -> None:
        self.read, self.fresh = read, fresh
        self.dense = dense = MlpShape(parent.hidden_size, parent.mlp_width, parent.use_swiglu)
        modules = meta_model(fresh.config).named_modules()
        self.layers = {name: module for name, module in modules if isinstance(module, MoELayer)}
        name, layer = next(iter(self.layers.items()))
        shared = layer.shared.shape if layer.shared else None
        # A unit of one activation cannot stand in for a unit of the other.
        self.shared_units = min(shared.width, dense.width) if shared and shared.swiglu == dense.swiglu else 0
        self.routed_units = dense.width - self.shared_units
        self._orders: dict[str, Tensor] = {}
        self._check_fit(layer)
        self.gating = _gating(layer.config, fresh, name) if self.routed_units else Gating(1, 1, EXACT)

    def replaces(self, name: str) -> bool:
        """Whether this tensor, of either model, lies where the MoE layers are."""
        return _split(name)[0] in self.layers

    def describe(self) -> str:
        shared, routed = self.shared_units, self.routed_units
        parts = [f"{shared} in the shared expert"] if shared else []
        if routed:
            parts.append(f"{routed} in each routed expert, scaled by {self.gating.output_scale:.3g}")
        return (
            f"Upcycled {len(self.layers)} MLP(s) of {self.dense.width} units: {', and '.join(parts)}. "
            f"{self.gating.verdict}."
        )

    def __call__(self, name: str, start: int, stop: int) -> Tensor:
        layer, owner, key = _split(name)
        if owner == "router":  # DiffMoE's thresholds stay 0, which stands for the training capacity.
            return self.fresh(name, start, stop) * (self.gating.router_scale if key == "weight" else 1)
        key = key.replace("_", ".")  # A stack's `up_weight` is an MLP's `up.weight`.
        places = range(self.shared_units) if owner == "shared" else range(self.shared_units, self.dense.width)
        scale = self.gating.output_scale if owner == "experts" else 1
        shape = self.fresh.shapes[name][0 if owner == "shared" else 1 :]
        size = math.prod(shape)
        first, last = start // size, math.ceil(stop / size)

        if key == "up.weight":
            values = self.fresh(name, first * size, last * size).view(-1, *shape)
        else:
            values = torch.zeros(last - first, *shape, dtype=torch.float32, device="cpu")
        if places:
            self._copy_units(layer, key, places, scale, values)
        return values.flatten()[start - first * size : stop - first * size]

    def _copy_units(self, layer: str, key: str, places: range, scale: float, experts: Tensor) -> None:
        """The parent's units at these `places` of the order become the first of each of the `experts`."""
        name, size, width = f"{layer}.{key}", self.dense.hidden_size, self.dense.width
        units = self._order(layer)[places.start : places.stop]
        if name.endswith("down.bias"):
            if places.start == 0:  # It must be added only once.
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
        """The shared expert's units come first. They are the strongest, since no gate distorts them."""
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
        expert, needed = layer.experts.shape, self.routed_units
        if expert.swiglu != self.dense.swiglu:
            was, now = ("SwiGLU", "GELU") if self.dense.swiglu else ("GELU", "SwiGLU")
            cure = f"Set model.use_swiglu={str(self.dense.swiglu).lower()}"
            if isinstance(layer.config, ProMoEConfig):
                cure = "ProMoE has only GELU: choose another router"
            raise UserError(f"its MLPs use {was}, and this model's use {now}.\n{cure}.")
        if expert.width < needed:
            raise UserError(
                f"its MLPs have {self.dense.width} units, of which a shared expert takes "
                f"{self.shared_units} and a routed expert only {expert.width}.\n"
                f"Set model.moe.expert_width to {needed} or more."
            )


def _split(name: str) -> tuple[str, str, str]:
    """`blocks.1.mlp.shared.up.weight` → `blocks.1.mlp`, `shared`, `up.weight`."""
    parts = name.split(".")
    return ".".join(parts[:3]), "".join(parts[3:4]), ".".join(parts[4:])


def _gating(moe: MoEConfig, fresh: InitialWeights, layer: str) -> Gating:
    """Copies of one expert give its output times the sum of a token's gates, which should come to 1."""
    is_softmax = not isinstance(moe, ProMoEConfig) or (moe.score == "softmax" and not moe.experts_choose)
    if is_softmax and moe.experts_per_token == moe.num_experts:
        return Gating(1, 1, EXACT)
    if isinstance(moe, ScheduledCapacityConfig) and moe.capacity_schedule:
        return Gating(1, 1, f"{EXACT} in training, but not in eval mode, which has the final capacity")
    if isinstance(moe, TokenChoiceConfig):
        verdict = "The MoE layers compute what the MLPs did, to within about 0.1%"
        return Gating(moe.num_experts / moe.experts_per_token, ROUTER_DAMPING, verdict)
    gates = _gate_sums(moe, fresh, layer)
    # Least squares. Rounded, so that no host's last bits reach the weights.
    scale = float(f"{gates.mean().clamp(min=0) / gates.square().mean():.2g}")
    error = (scale * gates - 1).square().mean().sqrt()
    verdict = f"This is not exact: on random tokens, the gates leave the routed units off by {error:.0%}"
    return Gating(scale, 1, verdict)


@torch.no_grad()
def _gate_sums(moe: MoEConfig, fresh: InitialWeights, layer: str) -> Tensor:
    """What the new router of `layer` gives each of some random tokens: 0 if no expert takes it."""
    size, length = fresh.config.hidden_size, fresh.config.tokens_per_sample
    with torch.device("meta"):
        router = ROUTERS[moe.router](size, moe).eval()
    state = {
        key: fresh(f"{layer}.router.{key}", 0, tensor.numel()).view(tensor.shape)
        for key, tensor in router.state_dict().items()
    }
    router.load_state_dict(state, assign=True)
    shape = math.ceil(PROBE_TOKENS / length), length, size
    tokens = torch.from_numpy(random_stream(fresh.seed, "upcycling").standard_normal(shape, np.float32))
    choice = router(tokens, torch.ones(len(tokens), dtype=torch.bool, device="cpu"), RoutingContext()).choice
    return (choice.gate.double() * (choice.expert < moe.num_experts)).sum(1)
