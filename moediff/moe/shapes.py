"""The shapes of a model's MLPs under `model.mlp`."""

from moediff.kernels.weights import MlpShape
from moediff.moe.config import MlpKind

# Tensor cores want multiples of 64. In a narrow MLP, rounding to those would change the cost too much.
COARSE_MULTIPLE, FINE_MULTIPLE, LEAST_COARSE_WIDTH = 64, 8, 512


def shape_of_kind(shape: MlpShape, kind: MlpKind) -> MlpShape:
    """A SwiGLU (Shazeer) has three matrices where a GELU has two, so it gets two thirds of the width."""
    if kind == "standard":
        return shape
    width = shape.width
    if not shape.swiglu:
        width = 2 * width // 3
        multiple = COARSE_MULTIPLE if width >= LEAST_COARSE_WIDTH else FINE_MULTIPLE
        width = max(1, round(width / multiple)) * multiple
    return MlpShape(shape.hidden_size, width, swiglu=True, bias=True)
