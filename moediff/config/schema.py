"""The settings that every recipe shares. `make docs` copies keys' docstrings to docs/configuration.md."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from moediff.config.limits import BatchSize, ImageSide, Workers
from moediff.config.optimizer import OptimizerConfig
from moediff.config.section import Fraction, Section

UPSTREAM_ROUTING_GROUP = 64  # The samples on one GPU in ProMoE's published runs.

FeaturesName = Literal["inception", "dinov2", "backbone", "pixels"]

# Pairs of keys that set the same thing. Overriding one of them removes the other.
ALTERNATIVES = (
    ("train.steps", "train.epochs"),
    ("optimizer.warmup_steps", "optimizer.warmup_epochs"),
    ("log.preview_every", "log.preview_every_epochs"),
)


class TrainConfig(Section):
    steps: Annotated[int, Field(gt=0, le=10**10)] | None = None
    """The run's length in updates. Default: required, unless `epochs` is given."""
    epochs: Annotated[float, Field(gt=0, le=10**9)] | None = None
    """The run's length in epochs, in place of `steps`."""
    global_batch_size: BatchSize = 256
    """Samples in one update, over all ranks."""
    routing_group_size: BatchSize | Literal["auto"] = "auto"
    """Samples that share router statistics. `auto` is the batch's largest divisor up to 64."""
    micro_batch_size: BatchSize | Literal["auto"] = "auto"
    """Samples in one pass on one rank.

    Gradient accumulation makes up the global batch. `auto` is the greatest common divisor of a rank's share
    of the batch and the routing group size.
    """
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is bf16 on a GPU or with bf16 weights, and otherwise fp32."""
    tf32: bool = False
    """Let a GPU use TF32 in fp32 matmuls, the routers' included. cuDNN's convolutions do so anyway."""
    fp32_attention: bool = False
    """Compute self-attention scores in fp32, in teachers too. Only for PixArt and Stable Diffusion."""
    batch_reuse: PositiveInt = 1
    """How many consecutive steps train on the same batch, with the same noise."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass."""
    compile: bool = False
    """Compile each block with `torch.compile`."""
    profile: bool = False
    """Write a profiler trace of three steps."""
    time_limit_minutes: PositiveFloat | None = None
    """Save and exit after this long."""
    max_skipped_steps: NonNegativeInt = 25  # More than the 16 halvings that an fp16 loss scale can need.
    """How many consecutive batches may be skipped for a non-finite gradient. One more ends the run."""

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.steps is None and self.epochs is None:
            raise ValueError("train.steps is required, or else train.epochs")
        if self.steps is not None and self.epochs is not None:
            raise ValueError("give steps or epochs, not both")
        return self

    @property
    def routing_group(self) -> int:
        """Samples in a routing group.

        `auto` depends on the batch size alone, so it is the same on any cluster.
        """
        if self.routing_group_size != "auto":
            return self.routing_group_size
        return max(
            size for size in range(1, UPSTREAM_ROUTING_GROUP + 1) if self.global_batch_size % size == 0
        )


class BaseDataConfig(Section):
    """What the `data` sections of all recipes share."""

    workers: Workers = 0
    """Loader processes for each rank."""
    reading: Annotated[int, Field(ge=1, le=2)] = 2
    """The [rules](2-train/checkpoints.md#runs-of-the-first-release) by which files are read; 1 is the first
    release's. Default: 2, or that of the run or the cache that is resumed.
    """


class EmaConfig(Section):
    enabled: bool = True
    """Whether to keep an EMA of the weights.

    Without one, the live weights are used in its place. `lcm` needs it as its target network.
    """
    decay: Fraction = 0.9999
    """The decay in each update of the EMA."""
    warmup: bool | Literal["power"] = True
    """Cap the decay at first, so that a short run has a useful EMA."""
    every: PositiveInt = 1
    """Steps between updates of the EMA."""
    on_cpu: bool = False
    """Keep the EMA in host memory."""


class ParallelConfig(Section):
    zero_stage: Annotated[int, Field(ge=0, le=3)] = 3
    """1 shards the optimizer's state, 2 also the gradients, and 3 also the weights."""
    expert_parallel: PositiveInt = 1
    """Ranks over which the routed experts are split."""
    sequence_parallel: PositiveInt = 1
    """Ranks over which each sample's tokens are split."""
    keep_gathered: bool | Literal["auto"] = "auto"
    """At stage 3, keep gathered weights from the forward to the backward pass. That saves a third of ZeRO's
    traffic, and holds the whole model on every rank. `auto` does so where `moediff plan` finds room.
    """
    deepspeed_config: str | None = None
    """A DeepSpeed JSON file, or a name from `ds_configs/`. Default: the stage's bundled file."""
    timeout_seconds: Annotated[float, Field(ge=1, le=86_400)] = 900
    """How long a rank waits for another, or for a save."""


class CheckpointConfig(Section):
    every: PositiveInt = 1000
    """Steps between saves. The last step is always saved."""
    every_epochs: PositiveInt | None = None
    """Also save after every so many epochs."""
    every_minutes: PositiveFloat | None = None
    """Also save when this long has passed since the last save."""
    keep: PositiveInt = 3
    """How many of the newest checkpoints are kept."""
    keep_every: PositiveInt | None = None
    """Also save at the multiples of this step, and never delete those checkpoints."""
    keep_steps: tuple[PositiveInt, ...] = ()
    """Also save at these steps, and never delete those checkpoints."""
    resume_step: PositiveInt | None = None
    """Roll back to this step."""


class SnapshotConfig(Section):
    every: PositiveInt | None = None
    """Steps between snapshots, with one more at the end. `conditional_lora` refuses it."""
    component: Annotated[str, Field(pattern=r"^\w{1,100}$")] = "transformer"
    """The name of a snapshot's model folder."""


class LogConfig(Section):
    every: PositiveInt = 10
    """Steps between lines of metrics. The last step is always logged."""
    median: bool = False
    """Add each value's median and mean since the last line."""
    preview_every: NonNegativeInt = 1000
    """Steps between previews, with one more at the end; 0 for none."""
    preview_every_epochs: PositiveInt | None = None
    """Takes the place of `preview_every`, unless that is 0."""
    tensorboard: bool = False
    """Also log to TensorBoard."""
    wandb_project: str | None = None
    """Also log to this wandb project."""
    peak_tflops: PositiveFloat | None = None
    """One rank's peak TFLOP/s, for computing MFU. Default: the GPU's, if it is known."""


class ValidationConfig(Section):
    samples: NonNegativeInt = 0
    """Samples to keep out of training, for the held-out loss."""
    every: PositiveInt = 1000
    """Steps between measurements of the held-out loss."""


class EvalConfig(Section):
    """[Quality during training](5-results/evaluation.md#during-training), for the denoising recipes."""

    every: NonNegativeInt | None = None
    """Steps between scores, with one more at the end. 0 turns them off, whatever the other keys say."""
    samples: Annotated[int, Field(ge=2, le=10**7)] = 10_000
    """The images that are sampled for one score."""
    seed: NonNegativeInt = 0
    """Sets their noise. The run's own seed does not, so that runs are scored alike."""
    solver: str | None = None
    """The solver. Default: `sample.solver`."""
    steps: PositiveInt | None = None
    """The solver's steps. Default: `sample.steps`."""
    guidance: float | None = None
    """The guidance scale. Default: `sample.guidance`."""
    batch_size: BatchSize | None = None
    """Images that a rank samples at once. Default: `sample.batch_size`; with captions, a preview's."""
    features: FeaturesName = "inception"
    """The [feature network](5-results/evaluation.md#networks)."""
    model: str | None = None
    """Its weights: a file for `inception`, a folder or a Hugging Face name for `dinov2` and `backbone`.
    Default: the published Inception, `facebook/dinov2-large` or `microsoft/resnet-50`.
    """
    input_size: ImageSide | None = None
    """The side to which images are resized for it. Default: the network's own; 8 for `pixels`."""
    reference: Annotated[str, Field(min_length=1)] | dict[str, Any] | None = None
    """The real images: an npz file, a folder of images, or the keys of a `data` section.
    Default: the training data.
    """
    reference_samples: Annotated[int, Field(ge=2)] = 10_000
    """The size of the fixed sample that is taken from the training data or from a `data` section."""
    statistics: Annotated[str, Field(min_length=1)] | None = None
    """The file that keeps the reference's statistics. Runs may share it.
    Default: `eval-reference.safetensors` in the run folder.
    """

    @model_validator(mode="after")
    def _check_effect(self) -> Self:
        # A stored config spells out every key, so only a value other than the default counts as set.
        given = self.model_dump(exclude_defaults=True)
        if given and self.every is None:
            raise ValueError(f"eval.{min(given)} has no effect without eval.every; 0 turns scores off")
        if "reference_samples" in given and isinstance(self.reference, str):
            raise ValueError("all images of a file or folder are used. Remove eval.reference_samples")
        return self


class RunConfig(Section):
    """A recipe's schema extends this one with its model, data and objective."""

    output_dir: Annotated[str, Field(min_length=1)]
    """The run folder."""
    seed: NonNegativeInt = 0
    """Sets the initial weights, the data order and all noise."""
    code_folders: tuple[str, ...] = ()
    """Further folders to import your own classes from. Default: filled in with the folders used."""
    train: TrainConfig
    optimizer: OptimizerConfig = OptimizerConfig()
    ema: EmaConfig = EmaConfig()
    parallel: ParallelConfig = ParallelConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    snapshot: SnapshotConfig = SnapshotConfig()
    log: LogConfig = LogConfig()
    validation: ValidationConfig = ValidationConfig()
    eval: EvalConfig = EvalConfig()

    @property
    def has_bf16_base(self) -> bool:
        """Whether the frozen weights of matmuls are held in bf16."""
        return False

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
        if any(step % reuse for step in self.checkpoint.keep_steps):
            raise ValueError(f"checkpoint.keep_steps must be multiples of train.batch_reuse ({reuse})")
        return self
