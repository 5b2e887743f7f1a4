"""Writing a run's adapter for peft, for diffusers and for ComfyUI."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from moediff.adapters.lora.layers import peft_config
from moediff.adapters.lora.settings import LoraSettings
from moediff.adapters.lora.stored import StoredAdapter
from moediff.adapters.lora.targets import Target
from moediff.convert.lora import layouts
from moediff.convert.lora.files import (
    DIFFUSERS_CONFIG_KEY,
    DIFFUSERS_FILE,
    KOHYA_FILE,
    PEFT_FILE,
    AdapterNotes,
    split_revision,
)
from moediff.convert.lora.names import kohya_names, peft_layers
from moediff.errors import UserError
from moediff.families.base.stored import StoredModel

EXPORT_MERGED = "Leave out --format, to export the model with the adapter merged into it."


@dataclass(frozen=True)
class TrainedAdapter:
    stored: StoredModel  # Its `read` gives only the adapter.
    targets: Sequence[Target]
    settings: LoraSettings
    notes: AdapterNotes

    @cached_property
    def file_targets(self) -> list[Target]:
        """The targets as other tools know them."""
        return layouts.file_targets(self.stored.network.layout, self.targets)

    @cached_property
    def layers(self) -> dict[str, tuple[str, dict[str, Tensor]]]:
        """By target: its path in peft's files, and its tensors by the ends of their names there."""
        stored = self.stored
        factors = StoredAdapter.of_run(stored.origin, stored.read, self.targets, self.settings).layers
        factors, layers = layouts.to_file(stored.network.layout, self.targets, factors), {}
        for name, (path, layer) in peft_layers(stored.network, self.file_targets, self.settings).items():
            a, b, magnitude, _ = factors[name]
            # peft joins the experts' factors along the rank: A's expert by expert, and B's interleaved.
            tensors = {
                "lora_A.weight": a.reshape(layer.lora_A.default.weight.shape),
                "lora_B.weight": b.permute(1, 2, 0).reshape(layer.lora_B.default.weight.shape).contiguous(),
            }
            if magnitude is not None:
                shape = layer.lora_magnitude_vector.default.weight.shape
                tensors["lora_magnitude_vector"] = magnitude.view(shape)
            layers[name] = path, tensors
        return layers


def fits_peft(targets: Iterable[Target], lora: LoraSettings) -> bool:
    return not (lora.dora and any(target.is_stack for target in targets))


def write_peft(adapter: TrainedAdapter, folder: Path) -> None:
    """Write peft's two files, and diffusers' own beside them, since neither library reads the other's."""
    if not fits_peft(adapter.file_targets, adapter.settings):
        raise UserError(
            f"{adapter.stored.origin} has DoRA on stacked experts, and peft has only plain LoRA for those.\n"
            f"{EXPORT_MERGED}"
        )
    config = peft_config(adapter.file_targets, adapter.settings)
    config.base_model_name_or_path, config.revision = split_revision(str(adapter.notes.base))
    config.inference_mode = True
    config.save_pretrained(str(folder))
    tensors = {
        f"{path}.{end}": each for path, parts in adapter.layers.values() for end, each in parts.items()
    }
    save_file(tensors, folder / PEFT_FILE, replace(adapter.notes, base=None).as_metadata())
    if not any(target.is_stack for target in adapter.file_targets):  # diffusers adapts only whole layers.
        _write_diffusers(adapter, folder)


def _write_diffusers(adapter: TrainedAdapter, folder: Path) -> None:
    """B includes the scale, because a loader that gets only the tensors takes alpha to be the rank."""
    component, settings = adapter.stored.network.component, adapter.settings
    tensors = {
        f"{component}.{name}.{end}": values * settings.scale if end == "lora_B.weight" else values
        for name, (_, parts) in adapter.layers.items()
        for end, values in parts.items()
    }
    config = {
        "r": settings.rank,
        "lora_alpha": settings.rank,
        "target_modules": list(adapter.layers),
        "use_dora": settings.dora,
    }
    described = json.dumps({f"{component}.{key}": value for key, value in config.items()})
    save_file(
        tensors, folder / DIFFUSERS_FILE, adapter.notes.as_metadata() | {DIFFUSERS_CONFIG_KEY: described}
    )


def write_kohya(adapter: TrainedAdapter, folder: Path) -> None:
    origin, network, settings = adapter.stored.origin, adapter.stored.network, adapter.settings
    layers = [target.name for target in adapter.file_targets]
    names = kohya_names(network, layers)
    if unnamed := [layer for layer in layers if layer not in names]:
        raise UserError(
            f"kohya's format has no name for {unnamed[0]} of the {network.class_name} in {origin}. It serves "
            "the usual layers of Stable Diffusion, SDXL and PixArt.\nUse --format peft."
        )
    if settings.dora:
        raise UserError(
            f"{origin} is a DoRA, which kohya's format cannot hold: ComfyUI would divide by other norms than "
            f"training did, and diffusers would drop the magnitudes.\nUse --format peft. {EXPORT_MERGED}"
        )
    alpha = settings.scale * settings.rank  # The format always scales by alpha / rank, also for rsLoRA.
    tensors = {}
    for layer, (_, parts) in adapter.layers.items():
        tensors[f"{names[layer]}.lora_down.weight"] = parts["lora_A.weight"]
        tensors[f"{names[layer]}.lora_up.weight"] = parts["lora_B.weight"]
        tensors[f"{names[layer]}.alpha"] = torch.tensor(alpha)
    described = {
        "ss_network_module": "networks.lora",
        "ss_network_dim": str(settings.rank),
        "ss_network_alpha": f"{alpha:.12g}",
    }
    save_file(tensors, folder / KOHYA_FILE, adapter.notes.as_metadata() | described)
