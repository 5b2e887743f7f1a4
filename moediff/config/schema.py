"""The settings that every recipe shares. docs/configuration.md explains each key."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from moediff.config.optimizer import OptimizerConfig
from moediff.config.section import Fraction, Section

UPSTREAM_ROUTING_GROUP = 64  # The samples on one GPU in ProMoE's published runs.

# Two ways to say one thing. An override of either takes the place of the other.
ALTERNATIVES = (
    ("train.steps", "train.epochs"),
    ("optimizer.warmup_steps", "optimizer.warmup_epochs"),
    ("log.preview_every", "log.preview_every_epochs"),
)


class TrainConfig(Section):
    steps: PositiveInt | None = None
    epochs: PositiveFloat | None = None
    global_batch_size: PositiveInt = 256
    routing_group_size: PositiveInt | Literal["auto"] = "auto"
    micro_batch_size: PositiveInt | Literal["auto"] = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    tf32: bool = False
    fp32_attention: bool = False
    batch_reuse: PositiveInt = 1
    activation_checkpointing: bool = False
    compile: bool = False
    profile: bool = False
    time_limit_minutes: PositiveFloat | None = None
    max_skipped_steps: NonNegativeInt = 25  # More than the 16 halvings that an fp16 loss scale can need.

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.steps is None and self.epochs is None:
            raise ValueError("train.steps is required, or else train.epochs")
        if self.steps is not None and self.epochs is not None:
            raise ValueError("give steps or epochs, not both")
        return self

    @property
    def routing_group(self) -> int:
        """Samples in a routing group. `auto` looks at the batch alone, so no cluster can change it."""
        if self.routing_group_size != "auto":
            return self.routing_group_size
        return max(
            size for size in range(1, UPSTREAM_ROUTING_GROUP + 1) if self.global_batch_size % size == 0
        )


class EmaConfig(Section):
    enabled: bool = True
    decay: Fraction = 0.9999
    warmup: bool | Literal["power"] = True
    every: PositiveInt = 1
    on_cpu: bool = False


class ParallelConfig(Section):
    zero_stage: Annotated[int, Field(ge=0, le=3)] = 3
    expert_parallel: PositiveInt = 1
    sequence_parallel: PositiveInt = 1
    deepspeed_config: str | None = None
    timeout_seconds: Annotated[float, Field(ge=1, le=86_400)] = 900


class CheckpointConfig(Section):
    every: PositiveInt = 1000
    every_epochs: PositiveInt | None = None
    every_minutes: PositiveFloat | None = None
    keep: PositiveInt = 3
    keep_every: PositiveInt | None = None
    resume_step: PositiveInt | None = None


class SnapshotConfig(Section):
    every: PositiveInt | None = None
    component: Annotated[str, Field(pattern=r"^\w{1,100}$")] = "transformer"


class LogConfig(Section):
    every: PositiveInt = 10
    median: bool = False
    preview_every: NonNegativeInt = 1000
    preview_every_epochs: PositiveInt | None = None
    tensorboard: bool = False
    wandb_project: str | None = None
    peak_tflops: PositiveFloat | None = None


class ValidationConfig(Section):
    samples: NonNegativeInt = 0
    every: PositiveInt = 1000


class RunConfig(Section):
    """A recipe's schema extends this one with its model, data and objective."""

    output_dir: Annotated[str, Field(min_length=1)]
    seed: NonNegativeInt = 0
    train: TrainConfig
    optimizer: OptimizerConfig = OptimizerConfig()
    ema: EmaConfig = EmaConfig()
    parallel: ParallelConfig = ParallelConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    snapshot: SnapshotConfig = SnapshotConfig()
    log: LogConfig = LogConfig()
    validation: ValidationConfig = ValidationConfig()

    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        optimizer, batch, reuse = self.optimizer, self.train.global_batch_size, self.train.batch_reuse
        if optimizer.schedule == "cosine_to_constant" and (
            optimizer.lr_scaling == "none" or batch < optimizer.lr_batch_size
        ):
            raise ValueError(
                "cosine_to_constant falls from the scaled rate to optimizer.lr, so it needs "
                "optimizer.lr_scaling, and a batch of at least "
                f"optimizer.lr_batch_size ({optimizer.lr_batch_size})"
            )
        if (self.checkpoint.keep_every or 0) % reuse:
            raise ValueError(f"checkpoint.keep_every must be a multiple of train.batch_reuse ({reuse})")
        return self
