"""How a global batch and the routed experts are spread over ranks."""

import math
from dataclasses import dataclass

from moediff.config.schema import RunConfig
from moediff.errors import UserError, either


@dataclass(frozen=True)
class Layout:
    """Micro-batches fill the global batch rank by rank, one gradient accumulation step after another.

    The `sequence` ranks of a sequence-parallel group get the same micro-batch, so they count as one.
    """

    ranks: int
    micro_batch: int
    accumulation: int
    routing_group: int
    sequence: int = 1

    @property
    def data_ranks(self) -> int:
        return self.ranks // self.sequence

    @property
    def global_batch(self) -> int:
        return self.data_ranks * self.micro_batch * self.accumulation

    @property
    def ranks_per_group(self) -> int:
        """How many neighbouring ranks share a routing group."""
        return max(1, self.routing_group // self.micro_batch)

    def first_example(self, rank: int) -> int:
        """Where in the global batch the first micro-batch of `rank` starts."""
        return rank // self.sequence * self.micro_batch

    def describe(self) -> str:
        takers = f"sequence group(s) of {self.sequence} ranks" if self.sequence > 1 else "rank(s)"
        groups = f", in routing groups of {self.routing_group}" if self.routing_group > 1 else ""
        return (
            f"{self.global_batch} = {self.data_ranks} {takers} × {self.micro_batch} samples × "
            f"{self.accumulation} accumulated{groups}"
        )


def plan_layout(config: RunConfig, ranks: int, *, routed_experts: int, uses_routing_groups: bool) -> Layout:
    """The layout of `config` on `ranks` ranks, or a `UserError` with the values that would work."""
    train, sequence = config.train, config.parallel.sequence_parallel
    check_expert_parallel("parallel.expert_parallel", config.parallel.expert_parallel, ranks, routed_experts)
    if ranks % sequence:
        raise UserError(
            f"parallel.sequence_parallel is {sequence}, but it must divide the number of ranks ({ranks}).\n"
            f"Values that work: {either(divisors(ranks))}."
        )
    data_ranks, takers = ranks // sequence, "ranks" if sequence == 1 else "sequence groups"
    # A model without statistics across samples can be split anywhere.
    group = train.routing_group if uses_routing_groups else 1
    _check_global_batch(train.global_batch_size, data_ranks, group, takers)

    share = train.global_batch_size // data_ranks
    micro_batch = (
        math.gcd(share, train.routing_group) if train.micro_batch_size == "auto" else train.micro_batch_size
    )
    _check_micro_batch(micro_batch, share, data_ranks, group)
    return Layout(ranks, micro_batch, share // micro_batch, group, sequence)


def divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def check_expert_parallel(key: str, size: int, ranks: int, routed_experts: int) -> None:
    if routed_experts == 0 and size > 1:
        raise UserError(f"{key} is {size}, but the model has no experts. Set it to 1.")
    valid = divisors(math.gcd(ranks, routed_experts))
    if size not in valid:
        raise UserError(
            f"{key} is {size}, but it must divide both the number of ranks ({ranks}) "
            f"and the number of routed experts ({routed_experts}).\nValues that work: {either(valid)}."
        )


def check_sequence_parallel(size: int, *, tokens: int | None = None, heads: int | None = None) -> None:
    if tokens is not None and tokens % size:
        raise UserError(
            f"parallel.sequence_parallel is {size}, but it must divide a sample's {tokens} tokens.\n"
            f"Values that do: {either(divisors(tokens))}."
        )
    if heads is not None and heads < size:
        raise UserError(
            f"parallel.sequence_parallel is {size}, but each rank needs an attention head, and the model "
            f"has {heads}. Lower it."
        )


def _check_global_batch(batch: int, ranks: int, group: int, takers: str) -> None:
    unit = math.lcm(ranks, group)
    if batch % unit == 0:
        return
    below = batch // unit * unit
    nearest = either([below, below + unit] if below else [unit, 2 * unit])
    if batch % ranks:
        cause, other_cure = f"the number of {takers} ({ranks})", ""
    else:
        cause = f"train.routing_group_size ({group})"
        other_cure = f" Or set train.routing_group_size to {either(divisors(batch))}."
    raise UserError(
        f"train.global_batch_size is {batch}, which {cause} does not divide.\n"
        f"Batches that work are the multiples of {unit}, such as {nearest}.{other_cure}"
    )


def micro_batch_sizes(share: int, ranks: int, group: int) -> list[int]:
    """The valid micro-batch sizes in ascending order, if each of `ranks` ranks has `share` samples."""
    return [
        size
        for size in divisors(share)
        if size % group == 0 or (group % size == 0 and ranks % (group // size) == 0)
    ]


def _check_micro_batch(micro_batch: int, share: int, ranks: int, group: int) -> None:
    valid = micro_batch_sizes(share, ranks, group)
    if micro_batch in valid:
        return
    cure = f"Values that work: {either(valid)}."
    if share % micro_batch:
        cause = f"does not divide a rank's share of the batch ({share})"
    else:
        cause = (
            f"cuts through routing groups of {group} samples. A micro-batch holds whole groups, or a "
            "group spans neighbouring ranks; a group cannot span accumulation steps"
        )
        cure += f" Or set train.routing_group_size to {micro_batch}, which changes the run's results."
    raise UserError(f"train.micro_batch_size is {micro_batch}, which {cause}.\n{cure}")
