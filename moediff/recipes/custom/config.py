"""The schema of a run with a user's recipe. It is one for all, so reading a stored run imports nothing."""

from typing import Annotated, Any

from pydantic import Field, NonNegativeInt

from moediff.config.schema import RunConfig
from moediff.config.section import Section


class CustomDataConfig(Section):
    name: Annotated[str, Field(min_length=1)] | None = None
    arguments: dict[str, Any] = Field(default_factory=dict)
    workers: NonNegativeInt = 0


class ComponentConfig(Section):
    path: str | None = None
    subfolder: str | None = None
    config: dict[str, Any] = Field(default_factory=dict)


class PipelineConfig(Section):
    path: str | None = None
    components: dict[str, ComponentConfig | None] = Field(default_factory=dict)


class CustomConfig(RunConfig):
    recipe: str
    settings: dict[str, Any] = Field(default_factory=dict)
    data: CustomDataConfig = CustomDataConfig()
    pipeline: PipelineConfig = PipelineConfig()
    frozen_checksum: str | None = None
