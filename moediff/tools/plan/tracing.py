"""The cost of one of diffusers' networks, from a pass over one sample on the meta device."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from moediff.families.base.family import Network, innermost_blocks
from moediff.inference.families import conditioning_of

IN_16_BITS = (F.linear, F.conv2d, F.scaled_dot_product_attention)
IN_FP32 = (F.layer_norm, F.group_norm)
OPERATIONS_PER_CALL = 4  # What a call of a torch function dispatches, forward and backward, on average.


class Trace(NamedTuple):
    """For one sample."""

    forward_flops: int
    saved_bytes: int  # For backward, without weights.
    recomputing_bytes: int  # The same with activation checkpointing.
    operations: int


class _AsOnGpu(TorchFunctionMode):
    """CUDA's autocast and fused attention, neither of which the meta device has."""

    def __init__(self, is_16_bit: bool) -> None:
        super().__init__()
        self.is_16_bit, self.calls = is_16_bit, 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_16_bit and function in IN_16_BITS + IN_FP32:
            dtype = torch.bfloat16 if function in IN_16_BITS else torch.float32
            args, kwargs = tree_map_only(Tensor, partial(_cast, dtype), (args, kwargs))
        if function is F.scaled_dot_product_attention:
            result = torch.ops.aten._scaled_dot_product_efficient_attention(*args[:3], None, True)[0]
        else:
            result = function(*args, **kwargs)
        self.calls += isinstance(result, Tensor)
        return result


def _cast(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter):  # It stays a parameter, so that it is not counted as an activation.
        return nn.Parameter(tensor.to(dtype))
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def trace_pass(network: Network, caption_tokens: int, is_16_bit: bool) -> Trace:
    model = network.build().to("meta")
    saved: dict[torch.UntypedStorage, nn.Module | None] = {}  # With the block that saved each.
    inputs: set[torch.UntypedStorage] = set()
    running: list[nn.Module | None] = [None]

    def enter(block: nn.Module, arguments: Any, options: Any) -> None:
        running.append(block)
        inputs.add([*arguments, *options.values()][0].untyped_storage())

    def leave(*_: Any) -> None:
        running.pop()

    def record(tensor: Tensor) -> None:
        if not isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
            saved.setdefault(tensor.untyped_storage(), running[-1])

    for block in innermost_blocks(model):
        block.register_forward_pre_hook(enter, with_kwargs=True)
        block.register_forward_hook(leave)
    forward = _one_pass(network, model, caption_tokens)
    with (
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(record, lambda _: torch.empty(0)),
        FlopCounterMode(display=False) as flops,
        _AsOnGpu(is_16_bit) as mode,
    ):
        forward()

    by_block: Counter[nn.Module | None] = Counter()
    for storage, owner in saved.items():
        by_block[owner] += storage.nbytes()
    total, outside = by_block.total(), by_block.pop(None, 0)
    recomputing = outside + sum(storage.nbytes() for storage in inputs) + max(by_block.values(), default=0)
    return Trace(flops.get_total_flops(), total, recomputing, OPERATIONS_PER_CALL * mode.calls)


def _one_pass(network: Network, model: nn.Module, caption_tokens: int) -> Callable[[], object]:
    conditioning: Any = conditioning_of(network, None, {})
    empty, condition = partial(torch.empty, device="meta"), {}
    if network.family.condition == "text":
        given = network.architecture
        condition = {
            "caption": empty(1, caption_tokens, conditioning.width),
            "mask": empty(1, caption_tokens),
        }
        condition |= conditioning.sizes(empty(1, 2), empty(1, 1), (1, 1))
        if "pooled" in conditioning.names:
            times = condition["time_ids"].shape[1] * given["addition_time_embed_dim"]
            condition["pooled"] = empty(1, given["projection_class_embeddings_input_dim"] - times)
    return partial(conditioning.predict, model, empty(1, *network.sample_shape), empty(1), condition)
