"""Mixture-of-experts diffusion transformers on DeepSpeed.

The names in `__all__` are public; the sub-packages are internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moediff.engine.recipe import Recipe
    from moediff.families.base.family import Family
    from moediff.inference.loading import load_model
    from moediff.inference.pipeline import MoEDiffPipeline
    from moediff.models.dit import build_model
    from moediff.models.extra_losses import ExtraLoss
    from moediff.moe.layer import MoELayer
    from moediff.moe.routers.base import Router
    from moediff.recipes.denoise.recipe import DenoisingRecipe

__version__ = "0.1.0"
__all__ = [
    "DenoisingRecipe",
    "ExtraLoss",
    "Family",
    "MoEDiffPipeline",
    "MoELayer",
    "Recipe",
    "Router",
    "build_model",
    "load_model",
]

_HOMES = {
    "DenoisingRecipe": "moediff.recipes.denoise.recipe",
    "ExtraLoss": "moediff.models.extra_losses",
    "Family": "moediff.families.base.family",
    "build_model": "moediff.models.dit",
    "load_model": "moediff.inference.loading",
    "MoEDiffPipeline": "moediff.inference.pipeline",
    "MoELayer": "moediff.moe.layer",
    "Router": "moediff.moe.routers.base",
    "Recipe": "moediff.engine.recipe",
}


def __getattr__(name: str) -> Any:
    # torch and diffusers take seconds to import, and `--help` or a config error needs neither.
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'moediff' has no attribute {name!r}")
