"""`moediff.ExtraLoss`, and how such losses are attached to a model in training."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from moediff.errors import UserError

# The losses' weights are trained and saved under this prefix, but left out of the model for sampling.
PREFIX = "extra_losses."


class ExtraLoss(nn.Module):
    """A loss on a model's hidden states, added to a built-in recipe under the config's `extra_losses`.

    A nested class `Settings` declares the keys of its `settings`. It may have parameters of its own.
    """

    def __init__(self, hidden_size: int | None, settings: Any) -> None:
        """`hidden_size` is the width of a token, or `None` for a UNet."""
        super().__init__()
        self.hidden_size, self.settings = hidden_size, settings

    def forward(self, hidden_states: list[Tensor], batch: dict[str, Tensor]) -> Tensor:
        """One number: the mean over the batch. `hidden_states` are the outputs of the config's `blocks`.

        `batch` holds `clean`, `noise`, the condition, and the model's `noisy` input, `timestep` and `output`.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a forward(hidden_states, batch).")


class Attachment(NamedTuple):
    loss: ExtraLoss
    blocks: Sequence[int]
    weight: float


class ExtraLosses(nn.ModuleDict):
    """A child of the model. The losses run in its forward hook, and so under its autocast and sharding."""

    def __init__(self, attachments: Mapping[str, Attachment]) -> None:
        super().__init__({name: each.loss for name, each in attachments.items()})
        self.uses = {name: (each.blocks, each.weight) for name, each in attachments.items()}
        self._batch: dict[str, Tensor] | None = None
        self._hidden: dict[int, Tensor] = {}
        self._found: dict[str, Tensor] = {}

    def attach(self, model: nn.Module, blocks: Sequence[nn.Module], read: Callable[[Any], Tensor]) -> None:
        """`read` takes the hidden state out of a block's output."""
        model.add_module(PREFIX.rstrip("."), self)
        for index in {index for indices, _ in self.uses.values() for index in indices}:
            blocks[index].register_forward_hook(partial(self._keep, index, read))
        model.register_forward_hook(self._compute)

    @contextmanager
    def collecting(self, batch: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """Yields a dict that gets the weighted losses of the one model call inside the context."""
        self._batch, self._found = batch, {}
        try:
            yield self._found
        finally:
            self._batch, self._hidden, self._found = None, {}, {}

    def _keep(
        self, index: int, read: Callable[[Any], Tensor], _block: Any, _inputs: Any, output: Any
    ) -> None:
        if self._batch is not None:
            self._hidden[index] = read(output)

    def _compute(self, _model: nn.Module, _inputs: Any, output: Any) -> None:
        if self._batch is None:
            return
        batch = self._batch | {"output": output if isinstance(output, Tensor) else output.sample}
        for name, (indices, weight) in self.uses.items():
            loss = self[name]
            dtype = next(loss.parameters(), batch["noisy"]).dtype
            value = loss([self._hidden[index].to(dtype) for index in indices], batch)
            if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
                raise UserError(f"extra_losses.{name} should return one number, as a tensor with a gradient.")
            self._found[name] = weight * value.float().reshape(())
