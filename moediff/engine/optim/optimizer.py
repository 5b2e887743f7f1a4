"""The optimizer, and its groups of parameters."""

import inspect
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import nn

from moediff.config.dotted import import_class, instantiate
from moediff.config.optimizer import OptimizerConfig
from moediff.engine.optim.muon import Muon
from moediff.errors import UserError


class GroupSettings(NamedTuple):
    """The settings that define an optimizer group."""

    lr_scale: float
    decays: bool
    has_matrices: bool = False  # Whether Muon orthogonalises its updates.

    def as_group(self) -> dict[str, Any]:
        name = f"lr × {self.lr_scale:g}"
        settings: dict[str, Any] = {"lr_scale": self.lr_scale}
        if not self.decays:
            name += ", no decay"
            settings["weight_decay"] = 0.0
        if self.has_matrices:
            name += ", matrices"
            settings["has_matrices"] = True
        return {"name": name, "treatment": name, **settings}


def group_settings(
    model: nn.Module, config: OptimizerConfig, matrices: Collection[str] = ()
) -> dict[str, GroupSettings]:
    """Each trained parameter's group settings, from the config and its `lr_scale` and `no_weight_decay`."""
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    for key in "lr_scales", "no_decay", "no_muon":
        for pattern in getattr(config, key):
            if trained and not any(fnmatchcase(name, pattern) for name in trained):
                raise UserError(
                    f"optimizer.{key} has {pattern!r}, which matches no trained parameter. "
                    f"A pattern matches a whole name, such as {next(iter(trained))}; * stands for any text."
                )
    in_norms = {
        parameter
        for module in model.modules()
        if not config.decay_norms and _is_norm(module)
        for parameter in module.parameters(recurse=False)
    }
    return {
        name: GroupSettings(
            _first_match(name, config.lr_scales, default=float(getattr(parameter, "lr_scale", 1))),
            decays=parameter not in in_norms
            and not getattr(parameter, "no_weight_decay", False)
            and not matches_any(name, config.no_decay),
            has_matrices=name in matrices,
        )
        for name, parameter in trained.items()
    }


def matches_any(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _first_match(name: str, scales: Mapping[str, float], default: float) -> float:
    return next((scale for pattern, scale in scales.items() if fnmatchcase(name, pattern)), default)


def _is_norm(module: nn.Module) -> bool:
    """Norms are recognised by class name, because diffusers, transformers and users each have an RMSNorm."""
    return any(kind.__name__.rstrip("123d").endswith("Norm") for kind in type(module).__mro__)


def build_optimizer(config: OptimizerConfig, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    shared: dict[str, Any] = {"lr": config.lr, "weight_decay": config.weight_decay}
    betas: Any = config.betas
    eps: Any = config.eps
    if config.name == "sgd":
        return torch.optim.SGD(groups, momentum=config.momentum, **shared)
    if config.name == "adamw":
        return torch.optim.AdamW(groups, betas=betas, eps=eps, fused=True, **shared)
    if config.name == "muon":
        return Muon(groups, config.momentum, betas=betas, eps=eps, **shared)
    if config.name in ("lion", "came"):
        from pytorch_optimizer import CAME, Lion  # Slow to import.

        if config.name == "lion":
            return Lion(groups, betas=betas, **shared)
        return CAME(groups, betas=betas, eps1=eps[0], eps2=eps[1], **shared)
    found = import_class("optimizer.name", config.name, torch.optim.Optimizer)
    if not config.weight_decay and "weight_decay" not in inspect.signature(found).parameters:
        del shared["weight_decay"]
    return instantiate("optimizer.arguments", found, shared | config.arguments, groups)
