"""A recipe that is set up for one run, and how the engine calls it."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from moediff.checkpoint.reader import RangeReader
from moediff.config.layout import Layout
from moediff.config.schema import RunConfig
from moediff.data.stream import Batch, Example, Examples
from moediff.distributed.cluster import Cluster
from moediff.engine.models import Models
from moediff.engine.recipe import Recipe
from moediff.engine.recipe_outputs import Preview, as_preview, named_values
from moediff.errors import UserError
from moediff.families.base.family import Family
from moediff.families.base.stored import WeightsName
from moediff.inference.loading import OpenOptions
from moediff.kernels.names import KernelName
from moediff.moe.context import RoutingContext

# A run's own checkpoints name only classes that its config has imported already.
OWN_CHECKPOINT = OpenOptions(trust_code=True)


class FrozenSource(NamedTuple):
    module: nn.Module  # Its parameters are on the meta device.
    read: RangeReader


class Compute(NamedTuple):
    """FLOPs for one sample of each step, summed over the steps."""

    model: float  # Forward and backward.
    teacher: float = 0  # A frozen network that only supplies targets.


class BatchResult(NamedTuple):
    """Means over one micro-batch. The engine averages them over accumulation steps and ranks."""

    losses: dict[str, Tensor]  # Training minimises their sum.
    router_statistics: dict[str, Tensor]
    metrics: dict[str, Tensor]  # These are only logged.


class Scorer(Protocol):
    """Scores the model's samples for `eval.every`. All ranks call its methods together."""

    name: str  # Of the score, for the log.
    settings: dict[str, Any]  # JSON values. Only scores with equal settings can be compared.

    def rounds(self, models: Models, layout: Layout) -> Generator[None, None, None]:
        """Make the samples, and yield after each batch, where the engine may stop."""

    def distance(self) -> float:
        """The score of those samples, the same on all ranks. Lower is better."""


@dataclass(kw_only=True)
class TrainingJob:
    """All that the engine needs from a recipe, so that it knows no recipe or family by name.

    Every rank makes one.
    """

    recipe: Recipe
    config: RunConfig  # Complete with the values that come from the data and from stored models.
    network: Family  # The description of the model that checkpoints record.
    examples: Examples
    held_out_example: Callable[[int], Example]  # Returns the same held-out sample at every call.
    # Returns a model with its parameters on the meta device. Frozen ones are sharded too, but never saved.
    build_model: Callable[[], nn.Module]
    # Read for a new run, and at every start for the tensors that checkpoints leave out.
    initial_weights: Callable[[], RangeReader]
    describe: Callable[[], Sequence[str]]  # Lines for the log, on the model and the data.
    defines_run: Callable[[str], bool]  # Whether a resumed run must keep the value of this config key.

    # Losses [B] of each held-out sample, with `loss` among them. By default, the recipe's own losses.
    sample_losses: Callable[[Any, Batch], dict[str, Tensor]] | None = None
    # The frozen weights, if a resumed run can have them without opening `init_from`.
    frozen_weights: Callable[[], RangeReader] | None = None
    frozen_models: Mapping[str, FrozenSource] = field(default_factory=dict)  # Such as a teacher.
    # How rank 0 alone writes a snapshot that is not the whole network, such as an adapter.
    write_snapshot: Callable[[Path, WeightsName, Path], None] | None = None
    forget_initial_weights: Callable[[], None] = lambda: None  # Called once the run has its weights.
    # All ranks call it with the run folder. It returns None if this run is not to be scored.
    check_losses: Callable[[], None] = lambda: None  # Called after the recipe's `losses`, in training.
    open_scorer: Callable[[Cluster, Path], Scorer | None] | None = None
    workers: int = 0  # Loader processes for each rank.
    kernel: KernelName = "auto"
    flops_per_sample: int = 0  # Forward and backward, for the log's TFLOP/s. 0 if unknown.
    # The cost of the first N steps, where that is not `flops_per_sample` times N.
    compute_until: Callable[[int], Compute] | None = None
    base_folder: Path | None = None  # A stored model that the run reads at every start.
    class_names: list[str] | None = None
    constants: Mapping[str, Tensor] = field(default_factory=dict)  # Saved too, such as the null caption.
    saves_buffers: bool = True  # If not, they are read from `initial_weights` at every start.
    # Whether a block's weights may share one flat parameter. If so, they exist only while it is called.
    flattens_blocks: bool = False
    calls_average: bool = False  # Whether the losses need `Models.average`.
    previews_average: bool = True  # Whether previews and held-out losses use the EMA weights.
    # Whether routers follow their schedules. A stored model has finished them already.
    follows_routing_schedule: bool = True
    # Whether the logged total includes losses without a gradient, such as a frozen router's.
    sums_all_losses: bool = False
    # With users' code, the engine checks what ZeRO cannot handle, and restores buffers after a skipped step.
    runs_users_code: bool = False

    _trained_names: Sequence[str] = ()  # The losses that had a gradient in the last step.

    def losses(self, models: Models, batch: Batch, routing: RoutingContext) -> BatchResult:
        """The losses of one micro-batch.

        Their names are the same in every step, even if a loss has a gradient only in some.
        """
        with models.routed(self._context(routing)) as report:
            values = named_values(
                self.recipe.losses(models.handle, batch), _device_of(batch), self.sums_all_losses
            )
        if not values.trained:
            raise UserError(
                "Nothing that losses() returned has a gradient, so nothing would train: "
                f"{list(values.logged)}.\n"
                "A loss must not be detached, turned into a number, or named metric/…"
            )
        self.check_losses()
        self._trained_names = list(values.trained)
        losses, metrics = values.for_training(report.losses)
        # A frozen base keeps the state of its routers.
        return BatchResult(losses, report.statistics if self.saves_buffers else {}, metrics | report.metrics)

    def held_out_losses(self, models: Models, batch: Batch, routing: RoutingContext) -> dict[str, Tensor]:
        """Values [B] for each sample. Like previews, this runs on all ranks, in eval mode."""
        with models.routed(self._context(routing)):
            if self.sample_losses:
                return self.sample_losses(models.handle, batch)
            logged = named_values(self.recipe.losses(models.handle, batch), _device_of(batch)).logged
        # Nothing has a gradient here, so `loss` is the sum of those that had one in the last step.
        total = torch.stack([logged[name] for name in self._trained_names if name in logged]).sum()
        samples = len(next(iter(batch.values())))
        return {name: value.expand(samples) for name, value in ({"loss": total} | logged).items()}

    def compute_after(self, steps: int) -> Compute:
        return self.compute_until(steps) if self.compute_until else Compute(self.flops_per_sample * steps)

    def preview(self, models: Models) -> Preview | None:
        return as_preview(self.recipe.preview(models.handle))

    def _context(self, routing: RoutingContext) -> RoutingContext:
        return routing if self.follows_routing_schedule else replace(routing, step=None)


def job_of(recipe: Recipe) -> TrainingJob:
    return recipe._moediff_job


def _device_of(batch: Batch) -> torch.device:
    return next(value.device for value in batch.values() if isinstance(value, Tensor))
