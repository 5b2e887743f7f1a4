"""A LoRA run's adapter as a folder for peft."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import save_file
from torch import Tensor

from moediff.adapters.lora.layers import peft_config
from moediff.adapters.lora.settings import LoraSettings
from moediff.adapters.lora.targets import Target
from moediff.adapters.lora.weights import read_adapter
from moediff.checkpoint.folders import find_checkpoint
from moediff.checkpoint.reader import Checkpoint
from moediff.errors import UserError
from moediff.families.base.stored import StoredModel, WeightsName
from moediff.inference.loading import OpenOptions, checkpoint_model, is_export, open_base
from moediff.inference.merged_lora import checked_settings


def fits_peft(targets: Iterable[Target], lora: LoraSettings) -> bool:
    return not (lora.dora and any(target.is_stack for target in targets))


def write_peft_folder(run: Path, weights: WeightsName | None, options: OpenOptions, folder: Path) -> None:
    """What `PeftModel.from_pretrained(base, folder)` reads. It needs none of the base's weights."""
    checkpoint = None if is_export(run) else Checkpoint(find_checkpoint(run).resolve())
    if checkpoint is None or not checkpoint.run.config.get("lora"):
        raise UserError(f"{run} is no LoRA run, so it has no adapter for peft. Leave out --format.")
    adapter, base = checkpoint_model(checkpoint, weights, options.trust_code), checkpoint.run.config["base"]
    (lora, found), model = checked_settings(checkpoint, adapter.network), adapter.network.build()
    targets = {target.name: target for target in found}
    if not fits_peft(targets.values(), lora):
        raise UserError(
            f"{run} has DoRA on stacked experts, and peft has only plain LoRA for those.\n"
            "Leave out --format, to export the model with the adapter merged into it."
        )

    config = peft_config(list(targets.values()), lora)
    with torch.device("meta"):  # Only to learn what peft calls each tensor.
        wrapped = get_peft_model(model, config)
    tensors = {
        f"{path}.{key}": values.contiguous()
        for path, layer in wrapped.named_modules()
        if isinstance(layer, LoraLayer)
        for key, values in _layer_tensors(layer, targets[_target_name(path, layer)], adapter, lora)
    }
    config.base_model_name_or_path = open_base(checkpoint, options).origin if options.base else base["path"]
    config.inference_mode = True
    config.save_pretrained(str(folder))
    save_file(tensors, folder / SAFETENSORS_WEIGHTS_NAME, {"format": "pt", "base_checksum": base["checksum"]})


def _target_name(path: str, layer: LoraLayer) -> str:
    """For two stacks of one module, peft puts a wrapper inside a wrapper."""
    name = path.removeprefix("base_model.model.").removesuffix(".base_layer")
    return f"{name}.{layer.parameter_name}" if isinstance(layer, ParamWrapper) else name


def _layer_tensors(
    layer: Any, target: Target, adapter: StoredModel, lora: LoraSettings
) -> Iterator[tuple[str, Tensor]]:
    """peft joins the experts' factors along the rank: A's expert by expert, and B's interleaved."""
    parts = [read_adapter(adapter.read, target, lora, index) for index in range(target.count)]
    a, b = torch.cat([part.a for part in parts]), torch.stack([part.b for part in parts], dim=-1)
    yield "lora_A.weight", a.view(layer.lora_A.default.weight.shape)
    yield "lora_B.weight", b.view(layer.lora_B.default.weight.shape)
    if (magnitude := parts[0].magnitude) is not None:
        yield "lora_magnitude_vector", magnitude.view(layer.lora_magnitude_vector.default.weight.shape)
