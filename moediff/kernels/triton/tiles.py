"""How the grouped products are cut into tiles, and the parts that their kernels share."""

from typing import NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl

from moediff.kernels.plan import RoutingPlan

# These aliases document a kernel's arguments. To Triton they are all tensors, and an optional pointer may be
# None.
Block: TypeAlias = tl.tensor
Integer: TypeAlias = tl.tensor
Pointer: TypeAlias = tl.tensor

IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Tile(NamedTuple):
    """A kernel's launch arguments. One program sums ROWS × COLUMNS results, DEPTH terms at a time."""

    ROWS: int
    COLUMNS: int
    DEPTH: int
    num_warps: int
    num_stages: int


# The tiles for 16-bit values. 128 columns divide the widths of all presets, and 256 do not.
TILES = {
    "project": Tile(128, 128, 64, num_warps=8, num_stages=3),
    # Its epilogue holds several tiles at once, and would spill registers at 128 columns.
    "hidden backward": Tile(128, 64, 64, num_warps=8, num_stages=3),
    # Loading the tokens to gather takes two stages, which leaves three buffers.
    "weight gradient": Tile(128, 128, 64, num_warps=8, num_stages=5),
}
FP32_TILE = Tile(64, 32, 16, num_warps=4, num_stages=2)

# The register limit of kernels without a matmul. With no limit given, ptxas spills a few values to fit more
# blocks on a card.
MAX_REGISTERS = 128


def tile_for(job: str, dtype: torch.dtype) -> Tile:
    return FP32_TILE if dtype == torch.float32 else TILES[job]


def row_tiles(plan: RoutingPlan, rows_per_tile: int) -> int:
    """An upper bound on the row tiles.

    The host never reads the offsets, so it allows each expert a ragged last tile.
    """
    return len(plan.token) // rows_per_tile + len(plan.offsets) - 1


def expert_arguments(plan: RoutingPlan) -> dict[str, object]:
    """The kernel arguments that `expert_rows` needs."""
    count = len(plan.offsets) - 1
    return {"offsets": plan.offsets, "num_experts": count, "EXPERTS": max(16, triton.next_power_of_2(count))}


@triton.jit
def expert_rows(offsets: Pointer, num_experts: Integer, EXPERTS: tl.constexpr) -> tuple[Block, Block]:
    """Each expert's first row and the end of its rows, padded with empty experts to a power of two."""
    experts = tl.arange(0, EXPERTS)
    exists = experts < num_experts
    return tl.load(offsets + experts, exists, 0), tl.load(offsets + experts + 1, exists, 0)


@triton.jit
def find_tile(
    tile: Integer, offsets: Pointer, num_experts: Integer, EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[Integer, Integer, Integer]:
    """A row tile's expert, its first row, and the end of that expert's rows. A spare tile gets zeros."""
    starts, stops = expert_rows(offsets, num_experts, EXPERTS)
    tiles = tl.cdiv(stops - starts, ROWS)
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    is_own = (within >= 0) & (within < tiles)
    expert = tl.sum(tl.where(is_own, tl.arange(0, EXPERTS), 0))
    start = tl.sum(tl.where(is_own, starts + within * ROWS, 0))
    return expert.to(tl.int64), start, tl.sum(tl.where(is_own, stops, 0))


@triton.jit
def source_rows(rows: Block, stop: Integer, token: Pointer) -> Block:
    """Where `rows` read from: their tokens, if given.

    Rows past `stop` repeat the last one, so loads need no mask.
    """
    rows = tl.minimum(rows, stop - 1)
    if token is not None:
        rows = tl.load(token + rows)
    return rows.to(tl.int64)


@triton.jit
def multiply_add(left: Block, right: Block, total: Block) -> Block:
    if IS_INTERPRETED:  # The interpreter's bf16 arithmetic is silently wrong.
        left, right = left.to(tl.float32), right.to(tl.float32)
    if left.dtype == tl.float32:
        # This gives fp32's accuracy on tensor cores.
        return tl.dot(left, right, total, input_precision="tf32x3")
    return tl.dot(left, right, total)


@triton.jit
def tile_product(
    rows: Block, columns: Block, column_exists: Block, depth: Integer, depth_stride: Integer,
    DEPTH: tl.constexpr,
) -> Block:  # fmt: skip
    """The product of the `rows` and the `columns` that start at these pointers, in fp32."""
    terms = tl.arange(0, DEPTH)
    left, right = rows[:, None] + terms[None, :], columns[None, :] + terms[:, None] * depth_stride
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for done in range(0, depth, DEPTH):
        remains = terms < depth - done
        a = tl.load(left, remains[None, :], 0)
        b = tl.load(right, remains[:, None] & column_exists[None, :], 0)
        total = multiply_add(a, b, total)
        left += DEPTH
        right += DEPTH * depth_stride
    return total
