"""Helpers for any torch model: finding its blocks, and separating its weights from its structure."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from moediff.errors import UserError


def innermost_blocks(model: nn.Module) -> list[nn.Module]:
    """The modules that ZeRO-3 gathers at once. Outer blocks will not do, as a UNet calls them by keyword."""
    names = _block_names(model)
    return [
        module
        for module in model.modules()
        if type(module).__name__ in names
        and sum(type(part).__name__ in names for part in module.modules()) == 1
    ]


def _block_names(model: nn.Module) -> set[str]:
    """The model's `_no_split_modules`, or else those of the models that it wraps."""
    own = getattr(model, "_no_split_modules", None)
    return set(own or ()) or {name for part in model.children() for name in _block_names(part)}


@contextmanager
def empty_parameters() -> Iterator[None]:
    """Modules that are made inside get their parameters on the meta device, and real buffers."""

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


def require_module(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise UserError(f"model() returned a {type(model).__name__}, not a torch.nn.Module.")
    return model


def stored_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that a state dict holds. The model computes the others by itself."""
    return {
        name: buffer
        for name, buffer in model.named_buffers()
        for path, _, attribute in [name.rpartition(".")]
        if attribute not in model.get_submodule(path)._non_persistent_buffers_set
    }


def take_weights(model: nn.Module) -> dict[str, Tensor]:
    """Move the model's parameters to the meta device, and return their values with those of its buffers."""
    taken = {name: buffer.detach().clone() for name, buffer in stored_buffers(model).items()}
    empty: dict[Tensor, nn.Parameter] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if nn.parameter.is_lazy(parameter) or not parameter.is_floating_point():
            raise UserError(f"The model's {name} is lazy or quantised, and cannot be sharded.")
        if parameter not in empty:
            if parameter.is_meta:
                raise UserError(f"The model's {name} is on the meta device. It needs its initial values.")
            taken[name] = parameter.detach().contiguous()
            empty[parameter] = nn.Parameter(taken[name].to("meta"), parameter.requires_grad)
            vars(empty[parameter]).update(vars(parameter))  # This keeps attributes such as `lr_scale`.
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, empty[parameter])
    return taken


def first_names(model: nn.Module) -> dict[str, str]:
    """For each tensor of the state dict, the name that it is saved under. Tied tensors share one."""
    first: dict[Tensor, str] = {}
    state = model.state_dict(keep_vars=True)
    return {
        key: first.setdefault(values, key)
        for key, values in state.items()
        if isinstance(values, Tensor) and values.numel()
    }


def is_fixed_table(model: nn.Module, name: str) -> bool:
    """Whether this parameter is among its module's `fixed_tables`: never trained, and yet saved."""
    path, _, attribute = name.rpartition(".")
    return attribute in getattr(model.get_submodule(path), "fixed_tables", ())


def frozen_names(model: nn.Module) -> list[str]:
    return [
        name
        for name, weight in model.named_parameters()
        if not (weight.requires_grad or is_fixed_table(model, name))
    ]
