"""What `moediff plan` needs to know about a network, and how to find it out from one traced pass."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from moediff.config.layout import Layout
from moediff.data.shapes import Shape
from moediff.errors import UserError
from moediff.families.base.conditioning import Conditioning
from moediff.families.base.traced_experts import LayerCosts, counting_experts
from moediff.kernels.selection import use_kernel
from moediff.models.modules import innermost_blocks
from moediff.moe.counting import active_parameters
from moediff.moe.layer import MoELayer, moe_layers

FP32 = 4  # Bytes.
IN_16_BITS = (F.linear, F.conv2d, F.scaled_dot_product_attention)
IN_FP32 = (F.layer_norm, F.group_norm)
OPERATIONS_PER_CALL = 4  # What a call of a torch function dispatches, forward and backward, on average.
# Operations that the host dispatches for a block, forward and backward, as `moediff bench host` counts them.
DENSE_BLOCK_OPERATIONS, MOE_BLOCK_OPERATIONS, EXCHANGE_OPERATIONS = 205, 520, 45


class Costs(ABC):
    """A network's compute and memory costs. They are for one sample, unless the method takes a layout.

    `value_bytes` is the size of one element in a matmul.
    """

    @abstractmethod
    def forward_flops(self) -> float: ...

    @abstractmethod
    def operations(self, splits_experts: bool) -> int:
        """How many operations the host dispatches in one forward and backward pass, at any batch size."""

    @abstractmethod
    def activation_bytes(
        self, layout: Layout, value_bytes: int, casts_weights: bool, splits_experts: bool, recomputes: bool
    ) -> int:
        """The activations that one micro-batch keeps for the backward pass."""

    @abstractmethod
    def routed_bytes(self, value_bytes: int) -> float:
        """The bytes that a pass exchanges with routed experts: each row both ways, and its gate one way."""

    def active_parameters(self) -> int | None:
        return None

    def attention_bytes(self, value_bytes: int) -> float:
        """The queries, keys, values and outputs that sequence parallelism exchanges in a pass."""
        return 0

    def check_sequence_parallel(self, size: int) -> None:
        if size > 1:
            raise UserError(
                f"parallel.sequence_parallel is {size}, but `moediff plan` cannot estimate sequence "
                "parallelism for this model."
            )


class Trace(NamedTuple):
    forward_flops: int
    saved_bytes: int  # Saved for the backward pass, not counting weights.
    recomputing_bytes: int  # The same with activation checkpointing.
    operations: int
    routed_rows: float
    routed_values: float


class TracedCosts(Costs):
    """`forward` runs `model` on one sample. A model on the meta device is traced as a GPU would run it."""

    def __init__(self, model: nn.Module, forward: Callable[[], object]) -> None:
        self.model = model
        use_kernel(model, "reference")  # Its matmuls are torch's own, and so can be counted.
        self.trace = cache(partial(_trace, model, forward))

    @classmethod
    def of_denoiser(
        cls, model: nn.Module, conditioning: Conditioning, shape: Shape, caption_tokens: int = 0
    ) -> "TracedCosts":
        device = next(model.parameters()).device
        placeholder = getattr(conditioning, "placeholder", None)
        condition = (
            placeholder(caption_tokens, device) if placeholder else conditioning.encode([0], shape, device)
        )
        x, t = torch.zeros(1, *shape, device=device), torch.zeros(1, device=device)
        return cls(model, partial(conditioning.predict, model, x, t, condition))

    def forward_flops(self) -> float:
        return self.trace(True).forward_flops

    def operations(self, splits_experts: bool) -> int:
        return self.trace(True).operations + splits_experts * EXCHANGE_OPERATIONS * len(
            moe_layers(self.model)
        )

    def active_parameters(self) -> int | None:
        return active_parameters(self.model) if moe_layers(self.model) else None

    def activation_bytes(
        self, layout: Layout, value_bytes: int, casts_weights: bool, splits_experts: bool, recomputes: bool
    ) -> int:
        trace = self.trace(value_bytes < FP32)
        kept = layout.micro_batch * (trace.recomputing_bytes if recomputes else trace.saved_bytes)
        if splits_experts:  # A layer also keeps the rows that arrive from other ranks.
            layers = len(moe_layers(self.model)) if recomputes else 1
            kept += round(layout.micro_batch * value_bytes * trace.routed_values / max(layers, 1))
        parts = innermost_blocks(self.model) if recomputes else [self.model]
        cast = max(map(_cast_weights, parts), default=0)
        return kept // layout.sequence + casts_weights * value_bytes * cast

    def routed_bytes(self, value_bytes: int) -> float:
        trace = self.trace(True)
        return 2 * value_bytes * trace.routed_values + FP32 * trace.routed_rows


def _cast_weights(part: nn.Module) -> int:
    """Autocast keeps a 16-bit copy of this many weights. The kernels of MoE layers keep none."""
    fused = {weight for layer in moe_layers(part) for weight in layer.parameters()}
    return sum(weight.numel() for weight in part.parameters() if weight not in fused)


class _AsOnGpu(TorchFunctionMode):
    """Imitates CUDA's autocast and fused attention, which the meta device lacks, and counts calls."""

    def __init__(self, is_16_bit: bool, is_meta: bool) -> None:
        super().__init__()
        self.is_16_bit, self.is_meta, self.calls = is_16_bit and is_meta, is_meta, 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_16_bit and function in IN_16_BITS + IN_FP32:
            dtype = torch.bfloat16 if function in IN_16_BITS else torch.float32
            args, kwargs = tree_map_only(Tensor, partial(_cast, dtype), (args, kwargs))
        if self.is_meta and function is F.scaled_dot_product_attention:
            inputs = [*args[:3], *(kwargs[name] for name in ("query", "key", "value") if name in kwargs)]
            result = torch.ops.aten._scaled_dot_product_efficient_attention(*inputs, None, True)[0]
        else:
            result = function(*args, **kwargs)
        self.calls += isinstance(result, Tensor)
        return result


def _cast(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter):  # It stays a parameter, so that it is not counted as an activation.
        return nn.Parameter(tensor.to(dtype))
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def _trace(model: nn.Module, forward: Callable[[], object], is_16_bit: bool) -> Trace:
    saved: dict[torch.UntypedStorage, nn.Module | None] = {}  # With the block that saved each.
    inputs: set[torch.UntypedStorage] = set()
    running: list[nn.Module | None] = [None]
    routed: list[tuple[float, int]] = []  # The rows of each MoE layer, and their width.
    counted: list[LayerCosts] = []  # Of the MoE layers, on the meta device.
    is_meta = next(model.parameters()).is_meta

    def enter(block: nn.Module, arguments: Any, options: Any) -> None:
        running.append(block)
        inputs.add([*arguments, *options.values()][0].untyped_storage())

    def leave(*_: Any) -> None:
        running.pop()

    def count_rows(layer: MoELayer, arguments: Any) -> None:
        tokens = arguments[0]
        routed.append((tokens.shape[:-1].numel() * layer.config.experts_per_token, tokens.shape[-1]))

    def record(tensor: Tensor) -> None:
        if not isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
            saved.setdefault(tensor.untyped_storage(), running[-1])

    def count_layer(costs: LayerCosts) -> None:
        counted.append(costs)
        record(torch.empty(costs.saved_bytes, dtype=torch.uint8, device="meta"))

    with (
        ExitStack() as hooks,
        torch.enable_grad(),
        torch.autocast("cpu", torch.bfloat16, enabled=is_16_bit and not is_meta),
        torch.autograd.graph.saved_tensors_hooks(record, lambda _: torch.empty(0)),
        FlopCounterMode(display=False) as flops,
        _AsOnGpu(is_16_bit, is_meta) as mode,
    ):
        for block in innermost_blocks(model):
            hooks.enter_context(block.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(leave))
        for layer in moe_layers(model):
            hooks.enter_context(layer.register_forward_pre_hook(count_rows))
        if is_meta:
            dtype = torch.bfloat16 if is_16_bit else torch.float32
            hooks.enter_context(counting_experts(model, dtype, count_layer))
        forward()

    by_block: Counter[nn.Module | None] = Counter()
    for storage, owner in saved.items():
        by_block[owner] += storage.nbytes()
    total, outside = by_block.total(), by_block.pop(None, 0)
    recomputing = outside + sum(storage.nbytes() for storage in inputs) + max(by_block.values(), default=0)
    return Trace(
        flops.get_total_flops() + sum(each.flops for each in counted),
        total,
        recomputing,
        OPERATIONS_PER_CALL * mode.calls + len(counted) * (MOE_BLOCK_OPERATIONS - DENSE_BLOCK_OPERATIONS),
        sum(rows for rows, _ in routed),
        sum(rows * width for rows, width in routed),
    )
