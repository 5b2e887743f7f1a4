"""A PixArt with experts that starts from a dense one."""

import logging

from torch import Tensor

from moediff.checkpoint.reader import RangeReader
from moediff.errors import UserError
from moediff.families.base.family import Family
from moediff.families.base.stored import StoredModel
from moediff.families.pixart.initial_weights import PixArtInitialWeights
from moediff.kernels.weights import MlpShape
from moediff.moe.upcycling import UpcycledLayers

logger = logging.getLogger(__name__)


def upcycled(
    parent: StoredModel, network: Family, fresh: PixArtInitialWeights, read_others: RangeReader
) -> RangeReader:
    """`read_others` gives the tensors outside the MoE layers."""

    def read_mlp(name: str, start: int, stop: int) -> Tensor:
        name = name.replace(".ff.up.", ".ff.net.0.proj.").replace(".ff.down.", ".ff.net.2.")
        return parent.read(name, start, stop)

    size, width = parent.shapes["transformer_blocks.0.ff.net.2.weight"]
    dense = MlpShape(size, width, swiglu=False)
    try:
        layers = UpcycledLayers(fresh.moe_layers, dense, read_mlp, network.tokens_per_sample)
    except UserError as error:
        raise UserError(f"init_from {parent.origin} cannot be upcycled: {error}") from None
    logger.info("%s", layers.describe(parent.shapes))
    return lambda name, start, stop: (layers if layers.replaces(name) else read_others)(name, start, stop)
