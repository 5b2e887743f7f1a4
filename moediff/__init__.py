"""Mixture-of-experts diffusion transformers on DeepSpeed.

`build_model`, `load_model`, `MoEDiffPipeline`, `Recipe`, `Router` and `MoELayer` are public.
The sub-packages are internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moediff.inference.loading import load_model
    from moediff.inference.pipeline import MoEDiffPipeline
    from moediff.models.dit import build_model
    from moediff.moe.layer import MoELayer
    from moediff.moe.routers.base import Router
    from moediff.recipes.own.base import Recipe

__version__ = "0.1.0"
__all__ = ["MoEDiffPipeline", "MoELayer", "Recipe", "Router", "build_model", "load_model"]

_HOMES = {
    "build_model": "moediff.models.dit",
    "load_model": "moediff.inference.loading",
    "MoEDiffPipeline": "moediff.inference.pipeline",
    "MoELayer": "moediff.moe.layer",
    "Router": "moediff.moe.routers.base",
    "Recipe": "moediff.recipes.own.base",
}


def __getattr__(name: str) -> Any:
    # torch and diffusers take seconds to import, and `--help` or a config error needs neither.
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'moediff' has no attribute {name!r}")
