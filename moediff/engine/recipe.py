"""What the engine asks of a recipe. The engine knows no recipe by name."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn

from moediff.checkpoint.reader import RangeReader
from moediff.config.schema import RunConfig
from moediff.convert.export_notes import write_network
from moediff.data.source import spell_shape
from moediff.data.stream import Batch, Example, Examples
from moediff.families.base.conditioning import Forward
from moediff.families.base.family import Network
from moediff.families.base.stored import WeightsName
from moediff.inference.loading import open_model
from moediff.kernels.names import KernelName
from moediff.moe.config import BaseMoEConfig
from moediff.moe.context import RoutingContext


@dataclass(frozen=True)
class Models:
    """What a recipe computes with. Calling this calls the model in training.

    They are sharded, so every rank must call each of them equally often.
    """

    trained: Forward
    module: nn.Module  # Behind `trained`, for its switches. Outside a call its weights may be empty.
    frozen: Mapping[str, Forward] = field(default_factory=dict)  # Those of `Recipe.frozen_models`.
    average: Forward | None = None  # The EMA weights in eval mode, if `Recipe.calls_average`.

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.trained(*arguments, **options)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode, and no gradients."""
        modes = {module: module.training for module in self.module.modules()}  # Frozen parts may differ.
        self.module.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for module, was_training in modes.items():
                module.training = was_training


class FrozenSource(NamedTuple):
    module: nn.Module  # Its parameters lie on the meta device.
    read: RangeReader


class BatchResult(NamedTuple):
    """Means over one micro-batch. The engine averages them over accumulation steps and ranks."""

    losses: dict[str, Tensor]  # Their plain sum is what is minimised.
    router_statistics: dict[str, Tensor]
    metrics: dict[str, Tensor]  # Logged, and no more.


class Preview(NamedTuple):
    grid: Image.Image
    captioned: Sequence[tuple[str, Image.Image]] = ()  # Dashboards show these under their captions.


class Recipe(ABC):
    """Built on every rank, from its config and the notes on how that was read."""

    config: RunConfig  # With everything filled in that the recipe learned from its data.
    examples: Examples
    workers: int = 0  # Loader processes for each rank.
    kernel: KernelName = "auto"
    tokens_per_sample: int = 0
    flops_per_sample: int = 0  # Forward and backward, for the log's TFLOP/s. 0 if unknown.
    base_folder: Path | None = None  # A stored model that the run reads at every start.
    class_names: list[str] | None = None
    constants: Mapping[str, Tensor] = {}  # Saved with every checkpoint, such as the null caption.
    saves_buffers: bool = True  # If not, they are read from `initial_weights` at every start.
    changes_buffers: bool = False  # Whether a call of the model may, so that a skipped step must undo it.
    # Whether a block's weights may share one flat parameter. Its modules then have them only during a call.
    flattens_blocks: bool = False
    calls_average: bool = False  # Whether `losses` needs `Models.average`.
    previews_average: bool = True  # Whether previews and held-out losses use the EMA weights.

    @classmethod
    def experts_of(cls, config: Any) -> BaseMoEConfig | None:
        """Asked before the data are opened, so that a layout that cannot work is refused at once."""
        return None

    def describe(self) -> list[str]:
        """Lines for the log, on the model and the data."""
        return []

    def describe_batch(self, batch: Batch) -> str:
        """For the log's line on a step. With buckets, the size differs from one to the next."""
        return spell_shape(batch["data"].shape[1:]) if torch.is_tensor(batch.get("data")) else ""

    @abstractmethod
    def defines_run(self, key: str) -> bool:
        """Whether a resumed run must keep the value of this key from the recipe's own sections."""

    @abstractmethod
    def build_model(self) -> nn.Module:
        """A model whose parameters lie on the meta device. Its `_no_split_modules` are gathered one by one.

        Parameters that need no gradient are sharded like the rest, but never saved.
        `train.compile` calls its `compile_blocks()`, and `parallel.sequence_parallel` its
        `configure_sequence_parallel(group)`.
        """

    def may_gather_whole(self, block: nn.Module) -> bool:
        """ZeRO-3 can do that only if the block takes its input, a float tensor, as its first argument."""
        return True

    def saved_network(self, model: Any) -> Network:
        """What checkpoints say that the result of `build_model` is."""
        return Network.of(model)

    @abstractmethod
    def initial_weights(self) -> RangeReader:
        """For a new run, and at every start for what checkpoints leave out."""

    def follow_step(self, step: int) -> None:  # noqa: B027
        """Called with the number of updates done, at the start and after each."""

    def forget_initial_weights(self) -> None:  # noqa: B027
        """Called once the run has its weights, for a recipe that holds the initial ones in memory."""

    def write_snapshot(self, checkpoint: Path, weights: WeightsName, folder: Path) -> None:
        """Fill the empty `folder` for the model's `from_pretrained`. Runs on rank 0 alone."""
        write_network(open_model(checkpoint, weights), folder)

    def frozen_models(self) -> Mapping[str, FrozenSource]:
        """Further models, such as a teacher. They are sharded like the trained one, and never saved."""
        return {}

    @abstractmethod
    def losses(self, models: Models, batch: Batch, routing: RoutingContext) -> BatchResult: ...

    def held_out_example(self, number: int) -> Example:
        """One of the `validation.samples` that `examples` leaves out. It is the same at every call."""
        raise NotImplementedError

    def held_out_losses(self, models: Models, batch: Batch, routing: RoutingContext) -> dict[str, Tensor]:
        """Values [B] for each sample, with `loss` among them. Runs like `preview`."""
        raise NotImplementedError

    def preview(self, models: Models, device: torch.device) -> Preview | None:
        """Runs on all ranks, in eval mode."""
        return None
