"""The schema of a run with a user's recipe. It is one for all, so reading a stored run imports nothing."""

from typing import Annotated, Any

from pydantic import Field

from moediff.config.schema import BaseDataConfig, RunConfig
from moediff.config.section import Section


class CustomDataConfig(BaseDataConfig):
    name: Annotated[str, Field(min_length=1)] | None = None
    """The path of a data set's class, for a recipe that does not write its own `dataset`."""
    arguments: dict[str, Any] = Field(default_factory=dict)
    """That class's keyword arguments."""


class ComponentConfig(Section):
    path: str | None = None
    """Take the component from this folder or Hugging Face name. Default: the pipeline's."""
    subfolder: str | None = None
    """Its folder inside that path. Default: NAME, or none if it has a `path` of its own."""
    config: dict[str, Any] = Field(default_factory=dict)
    """Replaces entries of its config."""


class PipelineConfig(Section):
    path: str | None = None
    """A diffusers pipeline, as a folder or a Hugging Face name."""
    components: dict[str, ComponentConfig | None] = Field(default_factory=dict)
    """Changes to its components, by name. `NAME: null` drops one."""


class CustomConfig(RunConfig):
    recipe: str
    """A subclass of `moediff.Recipe`."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """The keys that the recipe's `Settings` declares. Default: those of `Settings`."""
    data: CustomDataConfig = CustomDataConfig()
    pipeline: PipelineConfig = PipelineConfig()
    frozen_checksum: str | None = None
    """Of the frozen parameters. A model with other ones is refused. Default: filled in."""
