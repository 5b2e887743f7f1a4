"""Taking a user's model apart, so that the engine can shard it, and putting snapshots of it together."""

import zlib
from pathlib import Path
from typing import Any

import torch
from diffusers.configuration_utils import ConfigMixin
from safetensors.torch import save_file
from torch import Tensor, nn

from moediff.checkpoint.reader import Checkpoint
from moediff.convert.diffusers_folder import WEIGHTS_FILE
from moediff.engine.zero.placement import stored_buffers
from moediff.errors import UserError
from moediff.families.base.stored import WeightsName
from moediff.inference.loading import stored_key


def take_weights(model: nn.Module) -> dict[str, Tensor]:
    """Leave the model's parameters on the meta device, and return their values with the buffers'."""
    taken = {name: buffer.detach().clone() for name, buffer in stored_buffers(model).items()}
    empty: dict[Tensor, nn.Parameter] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if nn.parameter.is_lazy(parameter) or not parameter.is_floating_point():
            raise UserError(f"The model's {name} is lazy or quantised, and cannot be sharded.")
        if parameter not in empty:
            if parameter.is_meta:
                raise UserError(f"The model's {name} lies on the meta device. It needs its initial values.")
            taken[name] = parameter.detach().contiguous()
            empty[parameter] = nn.Parameter(taken[name].to("meta"), parameter.requires_grad)
            vars(empty[parameter]).update(vars(parameter))  # Marks such as `lr_scale`.
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, empty[parameter])
    return taken


def frozen_weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight.detach() for name, weight in model.named_parameters() if not weight.requires_grad}


def checksum(tensors: dict[str, Tensor]) -> str | None:
    value = 0
    for name in sorted(tensors):
        value = zlib.crc32(tensors[name].float().contiguous().numpy(force=True).data, value)
    return f"{value:08x}" if tensors else None


class SnapshotWriter:
    """Made while the model is whole. It keeps the frozen weights that a snapshot needs."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.names = _adapter_names(model) if hasattr(model, "peft_config") else _first_names(model)
        wanted = set(self.names.values())
        self.frozen = {name: weight for name, weight in frozen_weights(model).items() if name in wanted}

    def write(self, source: Path, weights: WeightsName, folder: Path) -> None:
        model, checkpoint = self.model, Checkpoint(source)
        if hasattr(model, "peft_config"):
            file = "adapter_model.safetensors"
            next(iter(model.peft_config.values())).save_pretrained(str(folder))
        elif isinstance(model, ConfigMixin):
            file = WEIGHTS_FILE
            model.save_config(folder)
        else:
            file = "model.safetensors"
            if hasattr(getattr(model, "config", None), "save_pretrained"):  # One of transformers'.
                model.config.save_pretrained(folder)

        def read(name: str) -> Tensor:
            if name in self.frozen:
                return self.frozen[name].to("cpu", torch.float32, copy=True).contiguous()
            return checkpoint.read_whole(stored_key(checkpoint, name, weights))

        save_file({key: read(name) for key, name in self.names.items()}, folder / file, {"format": "pt"})


def _first_names(model: nn.Module) -> dict[str, str]:
    """For each key of the state dict, the name under which a tied tensor is saved."""
    first: dict[Tensor, str] = {}
    state = model.state_dict(keep_vars=True)
    return {
        key: first.setdefault(values, key)
        for key, values in state.items()
        if isinstance(values, Tensor) and values.numel()
    }


def _adapter_names(model: Any) -> dict[str, str]:
    from peft import PeftModel, get_peft_model_state_dict  # Slow to import.

    by_address = {values.data_ptr(): name for name, values in reversed(model.state_dict().items())}
    adapter = get_peft_model_state_dict(
        model, adapter_name=next(iter(model.peft_config)), save_embedding_layers=False
    )
    prefix = "" if isinstance(model, PeftModel) else "base_model.model."
    names = {prefix + key: by_address[values.data_ptr()] for key, values in adapter.items()}
    trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
    if left_out := trained - set(names.values()):
        raise UserError(
            f"A snapshot of a peft model holds one adapter, and would lack the trained {min(left_out)}.\n"
            "Freeze it, list its module in peft's modules_to_save, or remove snapshot.every."
        )
    return names
