"""The `pipeline` section: the pretrained parts that a user's recipe loads."""

from typing import Any

from pydantic import Field

from moediff.config.section import Section


class ComponentConfig(Section):
    path: str | None = None
    """Take the component from this folder or Hugging Face name. Default: the pipeline's."""
    subfolder: str | None = None
    """The component's folder inside that path. Default: NAME, or none if it has a `path` of its own."""
    config: dict[str, Any] = Field(default_factory=dict)
    """Replaces entries of the component's config."""


class PipelineConfig(Section):
    path: str | None = None
    """A diffusers pipeline, as a folder or a Hugging Face name."""
    components: dict[str, ComponentConfig | None] = Field(default_factory=dict)
    """Changes to its components, by name. `NAME: null` drops one."""
