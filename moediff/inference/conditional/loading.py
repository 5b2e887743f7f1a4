"""Opening a run of adapters for sampling."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from moediff.adapters.conditional.config import CONTROLNET, Controls
from moediff.adapters.conditional.model import AdaptedModel
from moediff.checkpoint.folders import find_checkpoint
from moediff.checkpoint.reader import Checkpoint
from moediff.config.section import validate
from moediff.errors import UserError, either
from moediff.families.base.stored import StoredModel, WeightsName
from moediff.inference.conditional.adapter_setup import AdapterSetup, ConditionedModel
from moediff.inference.conditional.weights import adapter_tensors, stored_adapters
from moediff.inference.generation import ImageMaker, image_maker_of
from moediff.inference.loading import (
    DEFAULT_OPTIONS,
    OpenOptions,
    checkpoint_model,
    open_base,
    with_moved_parts,
)


@dataclass(frozen=True)
class Changes:
    """Changes to a run's adapters and its ControlNet, by name."""

    scales: Mapping[str, float] = field(default_factory=dict)
    encoders: Mapping[str, str] = field(default_factory=dict)  # Encoders' new paths, if they have moved.
    controlnet: str | None = None


class AdaptedRun(NamedTuple):
    stored: StoredModel  # The base, with the run's settings, step and kind of weights.
    model: AdaptedModel
    conditioned: ConditionedModel
    maker: ImageMaker  # On its own, it generates the base model's images.


def open_adapted(
    path: Path,
    device: torch.device,
    weights: WeightsName | None = None,
    options: OpenOptions = DEFAULT_OPTIONS,
    changes: Changes | None = None,
) -> AdaptedRun:
    checkpoint = Checkpoint(find_checkpoint(path).resolve())
    controls = _controls(checkpoint.run.config, changes or Changes())
    base, own = open_base(checkpoint, options), checkpoint_model(checkpoint, weights, options.trust_code)
    stored = replace(
        own, network=base.network, read=base.read, class_names=base.class_names or own.class_names
    )
    stored = with_moved_parts(replace(stored, constants={**base.constants, **own.constants}), options)
    maker = image_maker_of(stored, base.network.build(), device)  # It gets the loaded model below.

    setup = AdapterSetup(controls, base.network.at_size(*maker.shape[1:]), maker.vae)
    model, sources = setup.build_model(), stored_adapters(checkpoint, stored.weights)
    state = {f"base.{name}": base.tensor(name) for name in base.shapes}
    for name in setup.adapters:
        state |= adapter_tensors(setup, model, name, sources[name], seed=0)
    model.load_state_dict(state, assign=True)
    model.requires_grad_(False).eval().to(device)
    helpers = {name: module.to(device) for name, module in setup.helpers.items()}
    return AdaptedRun(
        stored, model, ConditionedModel(setup, model, helpers), replace(maker, model=model.base)
    )


def _controls(config: dict[str, Any], changes: Changes) -> Controls:
    # Nothing is trained here, so a scale may be 0.
    adapters = {
        name: each | {"optimize": False} for name, each in config["adapters"].items() if each["enable"]
    }
    sections = adapters | ({CONTROLNET: dict(config[CONTROLNET])} if config.get(CONTROLNET) else {})
    for name in (*changes.scales, *changes.encoders, *([CONTROLNET] if changes.controlnet else [])):
        if name not in sections:
            raise UserError(f"The run has nothing called {name}. Name {either(sections)}.")
    for name, scale in changes.scales.items():
        sections[name]["scale" if name == CONTROLNET else "lora_scale"] = scale
    for name, path in changes.encoders.items():
        encoder = sections[name]["encoder"]
        if "path" not in encoder:
            raise UserError(f"The {encoder['kind']} encoder of {name} has no weights. Leave out --encoder.")
        sections[name]["encoder"] = encoder | {"path": path}
    if changes.controlnet:
        sections[CONTROLNET]["path"] = changes.controlnet
    return validate(Controls, {"adapters": adapters, CONTROLNET: sections.get(CONTROLNET)})
