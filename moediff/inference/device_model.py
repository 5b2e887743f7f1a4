"""A stored model on a device, for sampling: read by range, and if need be sharded over the ranks.

Neither sharding nor 16-bit weights change a sample. A sharded block is gathered whole before it runs, and
only those weights are held in bf16 that autocast would round at every use.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moediff.checkpoint.ranges import read_into
from moediff.diffusion.config import SamplePrecision
from moediff.distributed.cluster import Cluster
from moediff.distributed.collectives import all_gather_into
from moediff.families.base.stored import StoredModel
from moediff.models.matmul_weights import matmul_weights
from moediff.models.modules import innermost_blocks

ALIGNMENT = 512  # In bytes, as torch aligns a GPU's tensors. A matmul's algorithm may depend on it.


class _Member(NamedTuple):
    name: str
    parameter: nn.Parameter
    offset: int  # In bytes, within its block.


class _Block:
    """A block's parameters, one after another in a run of bytes."""

    def __init__(self, parameters: Mapping[str, nn.Parameter]) -> None:
        self.members, self.nbytes = list[_Member](), 0
        for name, parameter in parameters.items():
            self.members.append(_Member(name, parameter, self.nbytes))
            self.nbytes += _aligned(parameter.nbytes)

    def shard_bytes(self, ranks: int) -> int:
        return _aligned(-(-self.nbytes // ranks))

    def read_shard(self, stored: StoredModel, cluster: Cluster) -> Tensor:
        size = self.shard_bytes(cluster.ranks)
        shard, first = torch.zeros(size, dtype=torch.uint8, device=cluster.device), cluster.rank * size
        for name, parameter, offset in self.members:
            low, high = max(offset, first), min(offset + parameter.nbytes, first + size)
            if low < high:
                target = shard[low - first : high - first].view(parameter.dtype)
                read_into(target, stored.read, name, (low - offset) // parameter.element_size())
        return shard

    def point_into(self, gathered: Tensor) -> None:
        for _, parameter, offset in self.members:
            values = gathered[offset : offset + parameter.nbytes]
            parameter.data = values.view(parameter.dtype).view(parameter.shape)

    def release(self) -> None:
        for _, parameter, _ in self.members:
            parameter.data = _absent(parameter.shape, parameter.dtype, parameter.device)


class DeviceModel:
    """`module` is a built-in family's model, which has weights between `load` and `unload`.

    After `shard`, all ranks must call it the same number of times, with batches of any size.
    """

    def __init__(self, stored: StoredModel, precision: SamplePrecision, cluster: Cluster) -> None:
        self._stored, self._cluster, self.device = stored, cluster, cluster.device
        outline = stored.network.build()
        # A user's layer may read its weights outside autocast.
        self._narrow = set() if stored.network.own_classes else _autocast_weights(outline)
        dtypes = {name: _widened(values.dtype) for name, values in outline.state_dict().items()}
        dtypes |= dict.fromkeys(self._narrow if precision == "bf16" else (), torch.bfloat16)
        state = {name: _absent(shape, dtypes[name], cluster.device) for name, shape in stored.shapes.items()}
        self.module: nn.Module = stored.network.load(state).to(cluster.device).eval()

        blocks = set(innermost_blocks(self.module))
        self._blocks = {
            module: _Block(dict(module.named_parameters(prefix, remove_duplicate=False)))
            for prefix, module in self.module.named_modules()
            if module in blocks and next(module.parameters(), None) is not None
        }
        self._tensors = {
            name: values for name, values in self.module.state_dict(keep_vars=True).items() if name in state
        }
        self._in_blocks = {member.name for block in self._blocks.values() for member in block.members}
        self.is_sharded = self._is_loaded = False
        self._shards: dict[_Block, Tensor] = {}
        self._buffers: list[Tensor] = []  # One block computes from the first while the next one arrives.
        self._successors: dict[_Block | None, _Block] = {}  # The order of the last pass, from its start.
        self._latest: _Block | None = None
        self._arriving: tuple[_Block, Any] | None = None

    def bytes_on_rank(self, ranks: int = 1, in_bf16: bool = False) -> int:
        """The memory of the weights if `ranks` share them, also for another precision than the present."""
        sizes = {
            name: 2 * values.numel() if in_bf16 and name in self._narrow else values.nbytes
            for name, values in self._tensors.items()
        }
        blocks = [sum(sizes[member.name] for member in block.members) for block in self._blocks.values()]
        if ranks == 1 or not blocks:
            return sum(sizes.values())
        return sum(sizes.values()) - sum(blocks) + sum(blocks) // ranks + 2 * max(blocks)

    def shard(self) -> None:
        """Keep only this rank's part of each block. Call it before `load`."""
        self.is_sharded = True
        self.module.register_forward_pre_hook(self._begin_pass)
        for module in self._blocks:
            module.register_forward_pre_hook(self._before_block)
            module.register_forward_hook(self._after_block)

    @torch.no_grad()
    def load(self) -> None:
        """It runs no collective, and does nothing if the weights are there already."""
        if self._is_loaded:
            return
        device, ranks = self.device, self._cluster.ranks
        for name, tensor in self._tensors.items():
            if not (self.is_sharded and name in self._in_blocks):
                tensor.data = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
                read_into(tensor.view(-1), self._stored.read, name)
        if self.is_sharded:
            blocks = self._blocks.values()
            self._shards = {block: block.read_shard(self._stored, self._cluster) for block in blocks}
            size = ranks * max(map(len, self._shards.values()), default=0)
            self._buffers = [torch.empty(size, dtype=torch.uint8, device=device) for _ in range(2)]
        self._is_loaded = True

    def unload(self) -> None:
        self._finish_gather()
        for tensor in self._tensors.values():
            tensor.data = _absent(tensor.shape, tensor.dtype, tensor.device)
        self._shards, self._buffers, self._is_loaded = {}, [], False
        torch.cuda.empty_cache()

    def _begin_pass(self, *_: Any) -> None:
        self._latest = None

    def _before_block(self, module: nn.Module, _arguments: Any) -> None:
        block = self._successors[self._latest] = self._blocks[module]
        self._latest = block
        if self._finish_gather() is not block:
            self._start_gather(block)
            self._finish_gather()
        self._buffers.reverse()
        block.point_into(self._buffers[0])
        if following := self._successors.get(block):
            self._start_gather(following)

    def _after_block(self, module: nn.Module, *_: Any) -> None:
        self._blocks[module].release()

    def _start_gather(self, block: _Block) -> None:
        shard = self._shards[block]
        parts = self._buffers[1][: self._cluster.ranks * len(shard)]
        self._arriving = block, all_gather_into(parts, shard, async_op=True)

    def _finish_gather(self) -> _Block | None:
        if self._arriving is None:
            return None
        (block, work), self._arriving = self._arriving, None
        work.wait()
        return block


def _autocast_weights(model: nn.Module) -> set[str]:
    """Outside the blocks, diffusers' models read a weight's dtype to cast timesteps and the like."""
    weights = {weight for block in innermost_blocks(model) for weight in matmul_weights(block)}
    return {name for name, weight in model.named_parameters(remove_duplicate=False) if weight in weights}


def _absent(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor that takes no memory. It is NaN, so that using it by mistake cannot go unnoticed."""
    return torch.full((), math.nan if dtype.is_floating_point else 0, dtype=dtype, device=device).expand(
        shape
    )


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point else dtype


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
