"""From an encoder's output to the conditions of the layers. Tensors have LoRAdapter's names."""

from collections.abc import Collection, Iterable

from torch import Tensor, nn

from moediff.adapters.conditional.layers import Levels
from moediff.kernels.weights import matmul_dtype

WIDTH = 128
# The width and the stride of each convolution before level 0.
STEMS = {
    "pyramid": ((16, 1), (16, 1), (32, 2), (32, 1), (64, 2), (64, 1), (WIDTH, 2), (WIDTH, 1)),
    "pyramid_xl": ((32, 1), (32, 1), (WIDTH, 2), (WIDTH, 1)),
}


class VectorMapper(nn.Module):
    def __init__(self, width: int, c_dim: int) -> None:
        super().__init__()
        self.ls = nn.Sequential(nn.Linear(width, c_dim), nn.LayerNorm(c_dim))

    def forward(self, vectors: Tensor) -> Levels:
        condition = self.ls(vectors.to(matmul_dtype(self.get_parameter("ls.0.weight"))))
        return (condition[:, None, None],)


class PyramidMapper(nn.Module):
    """Each level has half the side of the one before.

    Only the outputs for `levels` are built, so that every parameter gets a gradient.
    """

    def __init__(self, kind: str, c_dim: int, levels: Collection[int]) -> None:
        super().__init__()
        self.levels = sorted(levels)
        self.down = _convolutions(3, STEMS[kind])
        for level in range(1, self.levels[-1] + 1):
            self.add_module(f"block{level}", _convolutions(WIDTH, [(WIDTH, 2), (WIDTH, 1)]))
        for level in self.levels:
            self.add_module(f"out{level}", nn.Sequential(nn.Conv2d(WIDTH, c_dim, 1)))

    def forward(self, maps: Tensor) -> Levels:
        features, outputs = maps.to(matmul_dtype(self.get_parameter("down.0.weight"))), {}
        for level in range(self.levels[-1] + 1):
            features = self.get_submodule(f"block{level}" if level else "down")(features)
            if level in self.levels:
                outputs[level] = self.get_submodule(f"out{level}")(features).movedim(1, -1)
        return tuple(outputs.get(level) for level in range(self.levels[-1] + 1))


def stem_stride(kind: str) -> int:
    return 2 ** sum(stride == 2 for _, stride in STEMS[kind])


def _convolutions(channels: int, plan: Iterable[tuple[int, int]]) -> nn.Sequential:
    layers = nn.Sequential()
    for width, stride in plan:
        layers.extend([nn.Conv2d(channels, width, 3, stride, padding=1), nn.SiLU()])
        channels = width
    return layers
