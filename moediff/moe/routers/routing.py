"""What a router returns, and the checks that a user's router must pass."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moediff.errors import UserError
from moediff.kernels.plan import Choice

# One layer's inputs to losses that span a routing group. The first axis of each is B, G or E.
LossTerms = dict[str, Tensor]

# The log uses these names already.
RESERVED_NAMES = ("step", "loss", "mse", "lr", "grad_norm", "expert_load", "busiest_expert", "idle_experts")


class Routing(NamedTuple):
    """Each token has K slots. Everything after `max_rows` is empty in eval mode."""

    gate: Tensor  # [B, T, K] float32: the weight of each slot's expert.
    expert: Tensor  # [B, T, K] int64: the expert in each slot, or `num_experts` in an empty one.
    num_experts: int
    max_rows: int | None  # An upper bound on the filled slots, if one is known.
    losses: dict[str, Tensor] = {}  # noqa: RUF012  # Scalars, with their weights applied.
    metrics: dict[str, Tensor] = {}  # noqa: RUF012  # Scalars for the log.
    statistic: Tensor | None = None  # For `Router.observe`.
    loss_terms: LossTerms | None = None  # For `Router.group_losses`.

    @property
    def choice(self) -> Choice:
        return Choice(self.expert.flatten(0, 1), self.gate.flatten(0, 1), self.num_experts, self.max_rows)

    def normalized(self) -> "Routing":
        """With each token's gates divided by their sum over its filled slots."""
        gate = torch.where(self.expert < self.num_experts, self.gate, 0)
        total = gate.sum(-1, keepdim=True)
        return self._replace(gate=gate / total.masked_fill(total == 0, 1))


def check_routing(router: str, routing: Any, tokens: Tensor, reads_values: bool) -> None:
    """Refuse what the kernels would crash on or misread. Reading values makes the host wait for a GPU."""
    if fault := _fault_in_form(routing, tokens) or (reads_values and _fault_in_values(routing)):
        raise UserError(f"{router}.route() returned {fault}.")


def _fault_in_form(routing: Any, tokens: Tensor) -> str | None:
    if not isinstance(routing, Routing):
        return (
            f"{_described(routing)}. "
            "It must return self.token_choice(gate, expert) or self.expert_choice(scores, taken)"
        )
    gate, expert, (samples, length, _) = routing.gate, routing.expert, tokens.shape
    if not (
        (gate.dtype, expert.dtype) == (torch.float32, torch.int64)
        and gate.shape == expert.shape
        and gate.shape[:-1] == (samples, length)
        and gate.shape[-1] > 0
    ):
        return (
            f"{_described(gate)} as the gates and {_described(expert)} as the experts. They must be float32 "
            f"and int64, both of the shape [{samples}, {length}, K]: samples, tokens, experts per token"
        )
    if not (routing.statistic is None or isinstance(routing.statistic, Tensor)):
        return f"{_described(routing.statistic)} as the statistic. It must be one tensor"
    return _fault_in_scalars("losses", routing.losses) or _fault_in_scalars("metrics", routing.metrics)


def _fault_in_scalars(kind: str, values: Any) -> str | None:
    if not isinstance(values, Mapping):
        return f"{_described(values)} as the {kind}. They must be a dict of scalar tensors"
    for name, value in values.items():
        if not isinstance(name, str) or not name.isidentifier() or name in RESERVED_NAMES:
            return (
                f"the name {name!r} among the {kind}. "
                f"Use letters, digits and underscores, and none of {', '.join(RESERVED_NAMES)}"
            )
        if not isinstance(value, Tensor) or value.dim() > 0:
            return f"{_described(value)} as {kind}[{name!r}]. It must be a scalar tensor, such as a mean"
    return None


def _fault_in_values(routing: Routing) -> str | None:
    expert, count = routing.expert, routing.num_experts
    if len(outside := expert[(expert < 0) | (expert > count)]):
        return f"the expert {int(outside[0])}. Experts run from 0 to {count - 1}, and {count} means none"
    if routing.max_rows is not None and (rows := int((expert < count).sum())) > routing.max_rows:
        return f"max_rows={routing.max_rows}, but its experts take {rows} tokens. Raise it, or leave it out"
    return None


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of {str(value.dtype).removeprefix('torch.')} and shape {list(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"
