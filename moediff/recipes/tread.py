"""TREAD in a denoising recipe: which tokens each example keeps, and until when."""

import math
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from moediff.config.layout import divisors
from moediff.data.stream import Batch, Example
from moediff.errors import UserError, either
from moediff.families.base.family import Family
from moediff.models.token_route import TokenRoute
from moediff.recipes.method_config import TreadConfig

KEPT = "kept_tokens"  # The key in an example, and in the batch of an extra loss.


class Tread:
    def __init__(self, config: TreadConfig, network: Family) -> None:
        self.network, depth = network, network.routable_blocks()
        last = depth - 4 if config.last_block is None else config.last_block
        if not config.first_block <= last < depth:
            origin = " (its default is the depth less 4)" if config.last_block is None else ""
            raise UserError(
                f"tread.first_block is {config.first_block} and tread.last_block is {last}{origin}, but the "
                f"model's blocks run from 0 to {depth - 1}.\nSet both to blocks of the model, in order."
            )
        self.blocks = range(config.first_block, last + 1)
        self.config = config.model_copy(update={"last_block": last})

    def kept_count(self, tokens: int) -> int:
        return tokens - math.floor(tokens * self.config.drop_fraction)

    def require_fit(self, token_counts: Iterable[int], ranks: int) -> None:
        """`token_counts` are those of the data's sizes, and `ranks` share each sample's tokens."""
        counts = {tokens: self.kept_count(tokens) for tokens in token_counts}
        if all(tokens == kept for tokens, kept in counts.items()):
            raise UserError(
                f"tread.drop_fraction is {self.config.drop_fraction}, which drops none of a sample's "
                f"{max(counts)} tokens. Raise it, or leave tread out."
            )
        for tokens, kept in counts.items():
            if kept % ranks:
                raise UserError(
                    f"TREAD keeps {kept} of {tokens} tokens, which parallel.sequence_parallel ({ranks}) must "
                    "divide.\nChange tread.drop_fraction, or set parallel.sequence_parallel to "
                    f"{either(divisors(math.gcd(*counts, *counts.values())))}."
                )

    def draw(self, example: Example, random: np.random.Generator) -> Example:
        tokens = math.prod(example["noise"].shape[1:]) // self.network.patch_size**2
        return {KEPT: np.sort(random.permutation(tokens)[: self.kept_count(tokens)])}

    def route(self, batch: Batch, step: int) -> TokenRoute | None:
        """`step` updates are done."""
        if self.config.has_stopped(step):
            return None
        return TokenRoute(batch[KEPT], self.blocks[0], self.blocks[-1])

    @cached_property
    def saved_flops(self) -> int:
        """How much cheaper the route makes one sample."""
        return self.network.flops_saved(self.blocks, self.kept_count(self.network.tokens_per_sample))
