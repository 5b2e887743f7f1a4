"""Snapshots of a user's model, in the layout that its own library loads."""

from pathlib import Path
from typing import Any

import torch
from diffusers.configuration_utils import ConfigMixin
from safetensors.torch import save_file
from torch import Tensor

from moediff.checkpoint.pretrained import WEIGHTS_FILE
from moediff.checkpoint.reader import Checkpoint
from moediff.errors import UserError
from moediff.families.base.stored import WeightsName
from moediff.inference.loading import stored_key
from moediff.models.modules import first_names, frozen_names


class SnapshotWriter:
    """Create it before the model is sharded, because it keeps the frozen weights that a snapshot needs."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.names = _adapter_names(model) if hasattr(model, "peft_config") else first_names(model)
        wanted = set(self.names.values())
        self.frozen = {
            name: model.get_parameter(name).detach() for name in wanted.intersection(frozen_names(model))
        }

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
            if hasattr(getattr(model, "config", None), "save_pretrained"):  # A model from transformers.
                model.config.save_pretrained(folder)

        def read(name: str) -> Tensor:
            if name in self.frozen:
                return self.frozen[name].to("cpu", torch.float32, copy=True).contiguous()
            return checkpoint.read_whole(stored_key(checkpoint, name, weights))

        save_file({key: read(name) for key, name in self.names.items()}, folder / file, {"format": "pt"})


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
