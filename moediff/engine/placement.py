"""From a model on the meta device to one rank's share of it."""

from collections.abc import Callable

import torch
from torch import nn

from moediff.engine.internals import ExpertGroups, mark_split_expert
from moediff.engine.shards import Placement


def place_model(
    model: nn.Module,
    whole_shapes: dict[str, torch.Size],
    expert_groups: ExpertGroups | None,
    device: torch.device,
    dtype: torch.dtype,
    partition: Callable[[nn.Parameter], None] | None,
) -> list[Placement]:
    """Give every parameter zeroed storage. Each is partitioned before the next one is made."""
    moved: dict[torch.Tensor, torch.Tensor] = {}  # A buffer that modules share stays one tensor.
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        module, attribute = _owner(model, name)
        if buffer not in moved:
            moved[buffer] = torch.zeros_like(buffer, device=device) if buffer.is_meta else buffer.to(device)
        setattr(module, attribute, moved[buffer])

    placements, made = [], {}
    for name, meta in list(model.named_parameters(remove_duplicate=False)):
        module, attribute = _owner(model, name)
        if attribute in getattr(module, "fixed_tables", ()):
            # As a buffer it stays whole, and is never rounded.
            delattr(module, attribute)
            module.register_buffer(attribute, torch.zeros_like(meta, device=device))
            continue
        if meta not in made:  # A tied parameter is placed under its first name.
            parameter = nn.Parameter(torch.zeros_like(meta, device=device, dtype=dtype), meta.requires_grad)
            is_split, offset = meta.shape != whole_shapes[name], 0
            if is_split:
                assert expert_groups is not None
                mark_split_expert(parameter, expert_groups)
                offset = expert_groups.exchange.rank() * meta.numel()
            if partition is not None:
                partition(parameter)
            made[meta] = parameter
            placements.append(Placement(name, parameter, whole_shapes[name], offset, is_split))
        setattr(module, attribute, made[meta])
    return placements


def stored_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """Those of a state dict. The model has worked out the others by itself."""
    return {
        name: buffer
        for name, buffer in model.named_buffers()
        for module, attribute in [_owner(model, name)]
        if attribute not in module._non_persistent_buffers_set
    }


def _owner(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute
