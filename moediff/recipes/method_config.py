"""The config's `repa` and `tread` sections. Both change how a model trains, but not the model."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from moediff.config.limits import Width
from moediff.config.section import Section


class StoppableMethod(Section):
    stop_step: PositiveInt | None = None
    """After this many steps, training goes on without it. Default: it lasts for the whole run."""

    def has_stopped(self, step: int) -> bool:
        return self.stop_step is not None and step >= self.stop_step

    def steps_in_use(self, steps: int) -> int:
        """How many of a run's first `steps` use it."""
        return min(steps, self.stop_step or steps)


class RepaConfig(StoppableMethod):
    variant: Literal["repa", "irepa"] = "repa"
    """`repa` projects each token with an MLP. `irepa` uses a 3×3 convolution, and normalises the teacher's
    features over each image's tokens.
    """
    teacher: Annotated[str, Field(min_length=1)] = "facebook/dinov2-base"
    """The folder or the Hugging Face name of a transformers `Dinov2Model`."""
    teacher_checksum: str | None = None
    """Checksum of the teacher's weights. A teacher with a different one is refused. Default: filled in."""
    block: NonNegativeInt | None = None
    """The block whose output is aligned, counted from 0.
    Default: the end of the first third, at most 7; for `irepa` with `tread`, the last one before the route.
    """
    weight: PositiveFloat | None = None
    """The loss is multiplied by this. Default: 0.5 for `repa`, 1 for `irepa`."""
    projector_width: Width | None = None
    """The width of the two hidden layers of `repa`'s MLP. Default: 2048."""
    feature_cache: Annotated[str, Field(min_length=1)] | None = None
    """A file on a local disk that keeps each image's features, so that the teacher sees it only once.
    Runs may share it. It suits small data: an image takes 2 bytes for each feature of each token.
    """

    @model_validator(mode="after")
    def _check_projector(self) -> Self:
        if self.variant == "irepa" and self.projector_width is not None:
            raise ValueError("irepa's projector has no hidden layers. Leave out projector_width")
        return self


class TreadConfig(StoppableMethod):
    drop_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """The fraction of each sample's tokens that skip the route's blocks."""
    first_block: NonNegativeInt = 2
    """The first block of the route, counted from 0."""
    last_block: NonNegativeInt | None = None
    """The last block of the route. Default: the depth less 4."""
