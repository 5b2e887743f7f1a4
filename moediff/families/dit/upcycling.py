"""Upcycling a dense DiT."""

from moediff.checkpoint.reader import RangeReader
from moediff.kernels.weights import MlpShape
from moediff.models.dit_config import DiTConfig
from moediff.models.dit_weights import InitialWeights
from moediff.moe.shapes import shape_of_kind
from moediff.moe.upcycling import UpcycledLayers


class Upcycling(UpcycledLayers):
    """Reads ranges of the MoE layers of the model `fresh`. `read` gives the weights of the dense `parent`."""

    def __init__(self, parent: DiTConfig, read: RangeReader, fresh: InitialWeights) -> None:
        dense = shape_of_kind(MlpShape(parent.hidden_size, parent.mlp_width, parent.use_swiglu), parent.mlp)
        super().__init__(fresh.moe_layers, dense, read, fresh.config.tokens_per_sample)
