"""The shapes of a model's MLPs under `model.mlp`."""

import math

from moediff.kernels.weights import MlpShape
from moediff.moe.config import MlpKind

# Tensor cores want multiples of 64. In a narrow model, rounding to those would change the cost too much.
COARSE_MULTIPLE, FINE_MULTIPLE, LEAST_COARSE_SIZE = 64, 8, 768


def shape_of_kind(shape: MlpShape, kind: MlpKind) -> MlpShape:
    """A SwiGLU (Shazeer) has three matrices where a GELU has two, so it gets two thirds of the width."""
    if kind == "standard":
        return shape
    width = shape.width
    if not shape.swiglu:
        # It is rounded up, so that two experts of half an MLP's width can still hold it when upcycled.
        multiple = COARSE_MULTIPLE if shape.hidden_size >= LEAST_COARSE_SIZE else FINE_MULTIPLE
        width = multiple * math.ceil(2 * width / (3 * multiple))
    return MlpShape(shape.hidden_size, width, swiglu=True, bias=True)
