"""How many parameters a token uses."""

from torch import nn

from moediff.moe.layer import MoELayer, moe_layers


def active_parameters(model: nn.Module) -> int:
    """The parameters that one token uses on average: all but those of the experts that it does not visit."""
    total = sum(parameter.numel() for parameter in model.parameters())
    return total - round(sum(map(_unused, moe_layers(model))))


def _unused(layer: MoELayer) -> float:
    experts = layer.experts.count + (layer.unconditional is not None)
    size = sum(stack[0].numel() for stack in layer.experts.parameters())
    return (experts - layer.config.experts_per_token) * size
