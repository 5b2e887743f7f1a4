"""Bringing tokens to experts on other ranks, and back."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moediff.distributed.collectives import AllToAll, exchange_counts
from moediff.kernels.plan import Choice
from moediff.moe.experts import Experts


class Exchange:
    """One round trip, in three stages. Between them the rows travel, and the caller is free to compute.

    Rank r of `group` holds the r-th share of the experts. Every stage also runs with zero rows, since
    a rank that skipped one would leave the others waiting.
    """

    def __init__(
        self, x: Tensor, choice: Choice, is_null: Tensor, experts: Experts, group: ProcessGroup
    ) -> None:
        """Send each token of `x` [N, D] to its experts' ranks."""
        self.experts, self.backend, ranks = experts, experts.backend(x), group.size()
        plan = self.backend.plan(choice._replace(max_rows=choice.expert.numel()))

        sent_counts = plan.offsets.diff()
        self.counts = exchange_counts(sent_counts, group)
        # This is the layer's only wait for the device, so it also counts the null samples.
        values = torch.cat([sent_counts, self.counts, is_null]).tolist()
        totals = [sum(values[index * experts.count :][: experts.count]) for index in range(2 * ranks)]
        send, receive, self.nulls = totals[:ranks], totals[ranks:], sum(values[2 * len(sent_counts) :])
        self.plan = plan.head(sum(send))

        # The gates travel with the rows, so that the backward pass need not keep the experts' outputs.
        gate = self.plan.gate.to(torch.promote_types(x.dtype, self.plan.gate.dtype)).unsqueeze(1)
        self.rows = AllToAll([self.backend.permute(x, self.plan), gate], send, receive, group)

    def apply_experts(self) -> None:
        """Run this rank's experts on the rows that it has received, and send the results back."""
        (rows, gate), count = self.rows.wait(), self.experts.count
        # The rows arrive sorted by the sending rank, and within that by expert.
        expert = torch.repeat_interleave(self.counts, output_size=len(rows)).long() % count
        self.rows = self.rows.send_back(
            self.experts(rows, Choice(expert.unsqueeze(1), gate, count, len(rows)))
        )

    def combine(self, base: Tensor | None) -> Tensor:
        """`base` plus, for each token, the gated sum of its experts' outputs."""
        (rows,) = self.rows.wait()
        return self.backend.combine(rows, self.plan, base)
