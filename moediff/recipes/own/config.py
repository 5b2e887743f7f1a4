"""The schema of a run with a user's recipe. All recipes share it, so reading a run imports no user code."""

from typing import Annotated, Any, Literal

from pydantic import Field

from moediff.config.pipeline import PipelineConfig
from moediff.config.schema import BaseDataConfig, RunConfig
from moediff.config.section import Section


class OwnDataConfig(BaseDataConfig):
    name: Annotated[str, Field(min_length=1)] | None = None
    """The path of a data set's class, for a recipe that does not write its own `dataset`."""
    arguments: dict[str, Any] = Field(default_factory=dict)
    """The keyword arguments of the data set's class."""


class RecipeKeys(Section):
    recipe: str
    """A subclass of `moediff.Recipe`."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """The keys that the recipe's `Settings` declares. Default: those of `Settings`."""
    pipeline: PipelineConfig = PipelineConfig()
    frozen_checksum: str | None = None
    """Checksum of the frozen parameters. A model with different ones is refused. Default: filled in."""


class OwnRecipeConfig(RecipeKeys, RunConfig):
    init_from: str | None = None
    """A run, a checkpoint or an export with the same tensors, to start from. A run of the same recipe also
    brings its `settings` along.
    """
    init_weights: Literal["ema", "live"] | None = None
    """Which weights of `init_from` to start from. Default: `ema`."""
    data: OwnDataConfig = OwnDataConfig()
