"""Upstream's state dict for one of our models: its keys and shapes, and how they make up our tensors."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from moediff.models.dit import DiT
from moediff.moe.config import DiffMoEConfig, ProMoEConfig
from moediff.moe.layer import MoELayer

RENAMES = [
    (r"^position_table", "pos_embed"),
    (r"^patch_embedding", "x_embedder.proj"),
    (r"^timestep_embedding\.up", "t_embedder.mlp.0"),
    (r"^timestep_embedding\.down", "t_embedder.mlp.2"),
    (r"^label_embedding", "y_embedder.embedding_table"),
    (r"^head", "final_layer"),
    (r"\.modulation", ".adaLN_modulation.1"),
    (r"\.attention", ".attn"),
    (r"router\.predictor", "capacity_predictor"),
    (r"router\.threshold", "expert_threshold"),
]
ROUTER_WEIGHTS = {
    "token_choice": "gate.weight",
    "expert_choice": "gate_weight",
    "diffmoe": "gate_weight",
    "promoe_tc": "cluster_centers",
    "promoe_ec": "cluster_centers",
}
MLP_TENSOR = re.compile(r"(blocks\.\d+\.mlp)\.(?:(\w+)\.)?(up|down)[._](weight|bias)")


class UpstreamLayout:
    """Maps upstream's tensors to those of `model`, which may be on the meta device."""

    def __init__(self, model: DiT) -> None:
        self.model, self.config = model, model.settings
        self.own_shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        # Each of our tensors is these keys, flattened and concatenated.
        self.parts: dict[str, list[str]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}  # By upstream's key.
        for name, shape in self.own_shapes.items():
            parts = dict(self._parts_of(name, shape))
            self.parts[name] = list(parts)
            self.shapes |= parts
        for name, module in model.named_modules():
            if isinstance(module, MoELayer) and isinstance(module.config, DiffMoEConfig):
                self.shapes[f"{name}.ema_decay"] = (1,)  # We keep this as a constant, not as a tensor.

    def assemble(self, name: str, upstream: Mapping[str, Tensor]) -> Tensor:
        """Our tensor `name`, in fp32 and in storage of its own."""
        parts = [upstream[key].detach().flatten().float() for key in self.parts[name]]
        return torch.cat(parts).view(self.own_shapes[name])

    def hints(self, upstream: Mapping[str, Any]) -> list[str]:
        """Overrides for the sizes that a state dict reveals, where they differ from the model's."""
        config = self.config
        found: dict[str, int] = {}
        shapes = {key: list(value.shape) for key, value in upstream.items() if isinstance(value, Tensor)}
        if len(patch := shapes.get("x_embedder.proj.weight", [])) == 4:
            found |= {"hidden_size": patch[0], "in_channels": patch[1], "patch_size": patch[2]}
            if len(positions := shapes.get("pos_embed", [])) == 3:
                found["input_size"] = math.isqrt(positions[1]) * patch[2]
        if len(labels := shapes.get("y_embedder.embedding_table.weight", [])) == 2:
            found["num_classes"] = labels[0] - (config.null_label is not None)
        if depth := sum(key.endswith(".attn.qkv.weight") for key in shapes):
            found |= {"depth": depth, "qk_norm": "blocks.0.attn.q_norm.weight" in shapes}
        return [
            f"model.{key}={str(value).lower()}"
            for key, value in found.items()
            if value != getattr(config, key)
        ]

    def _parts_of(self, name: str, shape: tuple[int, ...]) -> Iterator[tuple[str, tuple[int, ...]]]:
        moe = self.config.moe
        if (match := MLP_TENSOR.fullmatch(name)) is None:
            for pattern, replacement in RENAMES:
                name = re.sub(pattern, replacement, name)
            yield name.replace("router.weight", ROUTER_WEIGHTS[moe.router]) if moe else name, shape
            return

        layer, role, matrix, kind = match.groups()
        is_promoe = isinstance(moe, ProMoEConfig)
        if role is None:
            owners = [layer]
        elif role == "shared":
            owners = [f"{layer}.shared_expert" if is_promoe else f"{layer}.shared_experts"]
        else:
            assert moe is not None
            first = moe.num_experts if role == "unconditional" else 0
            owners, shape = [f"{layer}.experts.{first + index}" for index in range(shape[0])], shape[1:]

        mlp: Any = self.model.get_submodule(f"{layer}.{role}" if role else layer)
        if mlp.shape.swiglu and matrix == "up":
            linears, shape = ["gate_proj", "up_proj"], (shape[0] // 2, shape[1])
        elif mlp.shape.swiglu or (is_promoe and (role or self.config.use_swiglu)):
            linears = [f"{matrix}_proj"]
        else:
            linears = ["fc1" if matrix == "up" else "fc2"]
        for owner in owners:
            for linear in linears:
                yield f"{owner}.{linear}.{kind}", shape
