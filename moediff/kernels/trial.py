"""Comparing a backend with the reference on the run's own device, before it is used for training."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moediff.errors import summary
from moediff.kernels.backend import Backend
from moediff.kernels.plan import Choice
from moediff.kernels.weights import MlpShape, Weights

# The largest error that a tensor may have, relative to its largest value.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
NULL_EVERY = 10
QKV = "query", "key", "value"


class Routed(NamedTuple):
    """The routed experts of a trial. The choice is fixed, or rounding would move tokens between them."""

    shape: MlpShape
    num_experts: int
    expert: Tensor  # [N, K], as in `Choice`
    has_unconditional: bool
    exchanges: bool  # Whether to also run permute and combine on their own, as expert parallelism does.


class Rotation(NamedTuple):
    """One call of `Backend.rotate`."""

    heads: int
    head_dim: int
    has_gains: bool
    has_angles: bool


class Trial:
    """A block, forward and backward, on random values. Of its attention it has at most QK-norm and RoPE."""

    def __init__(
        self,
        stream_shape: tuple[int, int, int],
        mlps: Sequence[MlpShape],
        routed: Routed | None,
        device: torch.device,
        dtype: torch.dtype,
        has_rms_norm: bool = False,
        rotations: Sequence[Rotation] = (),
    ) -> None:
        self.dtype, self.num_mlps, self.routed = dtype, len(mlps), routed
        self._generator = torch.Generator(device).manual_seed(0)
        samples, length, size = stream_shape
        self.dy = {"the output": self._random(*stream_shape)}
        self.inputs = {"stream": self._random(*stream_shape)}
        self.inputs |= {name: self._random(samples, size) / 2 for name in ("shift", "scale", "gate")}
        for index, shape in enumerate(mlps):
            self._add_weights(f"mlp {index}", shape)
        if routed is not None:
            self.expert = routed.expert.to(device)
            self.filled = int((routed.expert < routed.num_experts).sum())
            self.inputs["scores"] = self._random(*routed.expert.shape)
            self._add_weights("experts", routed.shape, routed.num_experts)
            if routed.has_unconditional:
                self._add_weights("unconditional", routed.shape, 1)
        if has_rms_norm:
            self.inputs["gain"] = self._random_gain(size)
        self.angles: dict[str, Tensor | None] = {}  # By the name of the rotation.
        for index, rotation in enumerate(rotations):
            self._add_rotation(f"rotation {index}", rotation, samples, length)
        for tensor in self.inputs.values():
            tensor.requires_grad_()

    def run(self, backend: Backend, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
        outputs = self.forward(backend, dtype)
        dy = [self.dy[name].to(output.dtype) for name, output in outputs.items()]
        gradients = torch.autograd.grad(list(outputs.values()), list(self.inputs.values()), dy)
        names = (f"the gradient of {name}" for name in self.inputs)
        results = {name: output.detach() for name, output in outputs.items()}
        return results | dict(zip(names, gradients, strict=True))

    def forward(self, backend: Backend, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
        dtype = dtype or self.dtype
        outputs = {"the output": self._block(backend, dtype)}
        for name, angles in self.angles.items():
            query_gain, key_gain = (self.inputs.get(f"{name} {part} gain") for part in QKV[:2])
            parts = backend.rotate(self.inputs[f"{name} qkv"].to(dtype), query_gain, key_gain, angles)
            outputs |= {f"{name} {part}": output for part, output in zip(QKV, parts, strict=True)}
        return outputs

    def _block(self, backend: Backend, dtype: torch.dtype) -> Tensor:
        inputs = self.inputs
        stream = inputs["stream"]
        x = backend.modulate(stream, inputs["shift"], inputs["scale"], dtype, inputs.get("gain")).flatten(
            0, 1
        )
        branch = x
        for index in range(self.num_mlps):
            branch = branch + backend.mlp(x, self._weights(f"mlp {index}"))
        if self.routed is not None:
            tokens, scores = len(x), inputs["scores"]
            if self.routed.has_unconditional:
                expert = (torch.arange(tokens, device=x.device) % NULL_EVERY > 0).long()[:, None]
                plan = backend.plan(Choice(expert, torch.ones_like(scores[:, :1]), 1, tokens))
                branch = backend.experts(x, plan, self._weights("unconditional"), branch, sparse=True)
            # Some rows are spare, as null labels leave them.
            max_rows = min(scores.numel(), self.filled + tokens // NULL_EVERY)
            plan = backend.plan(Choice(self.expert, scores, self.routed.num_experts, max_rows))
            branch = backend.experts(x, plan, self._weights("experts"), branch)
            if self.routed.exchanges:
                plan = plan.head(self.filled)
                branch = backend.combine(backend.permute(x, plan), plan, branch)
        return backend.add_gated(stream, inputs["gate"], branch.view(stream.shape))

    def fault(self, backend: Backend, repeats: int = 0) -> str | None:
        """What is wrong with `backend`, or `None`.

        `repeats` further runs must give the same bits, which catches races.
        """
        try:
            results = self.run(backend)
            errors = {name: relative_error(results[name], want) for name, want in self._wanted.items()}
            for _ in range(repeats):
                for name, values in self.run(backend).items():
                    if math.isfinite(errors[name]) and not torch.equal(values, results[name]):
                        return f"{name} changes from run to run"
        except Exception as error:  # On an unknown card, a kernel may raise any kind of error.
            return summary(error)
        worst = max(errors, key=errors.__getitem__)
        return f"{worst} is off by {errors[worst]:.2g}" if errors[worst] > TOLERANCES[self.dtype] else None

    @cached_property
    def _wanted(self) -> dict[str, Tensor]:
        return self.run(Backend(), torch.float32)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._generator.device)

    def _random_gain(self, size: int) -> Tensor:
        return 1 + self._random(size) / 4

    def _add_rotation(self, name: str, rotation: Rotation, samples: int, length: int) -> None:
        heads, width = rotation.heads, rotation.head_dim
        self.inputs[f"{name} qkv"] = self._random(samples, length, 3, heads, width)
        self.dy |= {
            f"{name} {part}": self._random(samples, length, heads, width).transpose(1, 2) for part in QKV
        }
        if rotation.has_gains:
            self.inputs |= {f"{name} {part} gain": self._random_gain(width) for part in QKV[:2]}
        turns = F.normalize(self._random(samples, length, width // 2, 2), dim=-1)
        self.angles[name] = turns if rotation.has_angles else None

    def _add_weights(self, name: str, shape: MlpShape, *stack: int) -> None:
        for part, rows, columns in (
            ("up", shape.up_width, shape.hidden_size),
            ("down", shape.hidden_size, shape.width),
        ):
            self.inputs[f"{name} {part}"] = self._random(*stack, rows, columns) / math.sqrt(columns)
            if shape.has_bias:
                self.inputs[f"{name} {part}_bias"] = self._random(*stack, rows)

    def _weights(self, name: str) -> Weights:
        return Weights._make(self.inputs.get(f"{name} {part}") for part in Weights._fields)


def relative_error(got: Tensor, want: Tensor) -> float:
    """The largest error over the largest value.

    It is infinite if `got` holds a NaN, or is nonzero while `want` is all zeros.
    """
    if want.numel() == 0 or torch.equal(got, want):
        return 0.0
    return ((got - want).abs().max() / want.abs().max()).nan_to_num(math.inf, math.inf).item()


def random_experts(tokens: int, num_experts: int, per_token: float, by_expert: bool) -> Tensor:
    """A random `Choice.expert`, as token choice gives it or, with `by_expert`, as expert choice does."""
    scores = torch.rand(tokens, num_experts, generator=torch.Generator().manual_seed(0))
    if by_expert:
        return torch.where(scores < per_token / num_experts, torch.arange(num_experts), num_experts)
    return scores.topk(min(int(per_token), num_experts)).indices


def awkward_experts(tokens: int, num_experts: int) -> dict[str, Tensor]:
    """Routing edge cases that kernels tend to get wrong. They need four experts or more."""
    scores = torch.rand(tokens, num_experts, generator=torch.Generator().manual_seed(0))
    demand = torch.linspace(0, 1, tokens)[:, None]
    return {
        "top-2": scores.topk(2).indices,
        "taken by some, none or all": torch.where(scores < demand, torch.arange(num_experts), num_experts),
        "empty and one-token experts": torch.tensor([1] + [3] * (tokens - 1))[:, None],
        "no token chosen": torch.full((tokens, 1), num_experts),
    }
