"""What other tools call the layers that an adapter changes."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from peft import get_peft_model
from peft.tuners.lora import LoraLayer, ParamWrapper

from moediff.adapters.lora.layers import peft_config
from moediff.adapters.lora.settings import LoraSettings
from moediff.adapters.lora.targets import Target
from moediff.families.base.family import Family
from moediff.families.pixart.family import PixArtFamily
from moediff.families.stable_diffusion import StableDiffusionFamily, is_sdxl

PEFT_PREFIX = "base_model.model."
_PREFIX = re.compile(
    r"base_model\.model\.|(unet|transformer|diffusion_model)\.|lora_(unet|transformer)_|lycoris_"
)

# The names of diffusers' UNet in the original latent diffusion (LDM) code.
_LDM_OUTER = {
    "conv_in": "input_blocks.0.0",
    "conv_out": "out.2",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
}
_LDM_RESNET = {
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
_IN_BLOCK = re.compile(r"(down|mid|up)_blocks?(?:\.(\d+))?\.(resnets|attentions|\w+samplers)\.(\d+)\.(.+)")


def kohya_names(network: Family, layers: Iterable[str]) -> dict[str, str]:
    """The names under which ComfyUI finds these layers. Those that it does not know are left out."""
    if isinstance(network, PixArtFamily):  # kohya's trainer has no PixArt, and ComfyUI wants these dots.
        return {layer: f"transformer.{layer}" for layer in layers}
    # kohya's trainer has diffusers' names for Stable Diffusion 1 and 2, and LDM's for SDXL.
    return {
        layer: f"lora_unet_{_flat(ldm if is_sdxl(network.architecture) else layer)}"
        for layer, ldm in _ldm_names(network, layers).items()
    }


def peft_layers(
    network: Family, targets: Sequence[Target], settings: LoraSettings
) -> dict[str, tuple[str, Any]]:
    """By target: the path of its adapter in peft's files, and peft's layer on the meta device."""
    model = network.file_model()
    with torch.device("meta"):
        wrapped = get_peft_model(model, peft_config(targets, settings))
    layers = {}
    for path, layer in wrapped.named_modules():
        if isinstance(layer, LoraLayer):
            # For two stacks of one module, peft puts a wrapper inside a wrapper.
            name = path.removeprefix(PEFT_PREFIX).removesuffix(".base_layer")
            layers[f"{name}.{layer.parameter_name}" if isinstance(layer, ParamWrapper) else name] = (
                path,
                layer,
            )
    return layers


class LayerFinder:
    """Finds a network's layer by the name that an adapter's file has for it, in any of the formats."""

    def __init__(self, network: Family, targets: Sequence[Target], stacks: Sequence[Target]) -> None:
        """`stacks` are those that the file adapts, since peft's name for one depends on the others."""
        layers = {target.name: target for target in targets if not target.is_stack}
        self._targets = {_flat(ldm): layers[name] for name, ldm in _ldm_names(network, layers).items()}
        self._targets |= {_flat(name): target for name, target in layers.items()} | layers
        paths = peft_layers(network, stacks, LoraSettings()) if stacks else {}
        self._targets |= {paths[stack.name][0].removeprefix(PEFT_PREFIX): stack for stack in stacks}

    def find(self, name: str) -> Target | None:
        # diffusers once kept adapters in its attention processors, and wrote to_out for to_out.0.
        name = re.sub(r"\.to_out$", ".to_out.0", name.replace(".processor.", "."))
        spellings = (spelling for rest in _without_prefixes(name) for spelling in (rest, _flat(rest)))
        return next((self._targets[each] for each in spellings if each in self._targets), None)


def _without_prefixes(name: str) -> Iterator[str]:
    yield name
    if prefix := _PREFIX.match(name):
        yield from _without_prefixes(name[prefix.end() :])


def _flat(name: str) -> str:
    return name.replace(".", "_")


def _ldm_names(network: Family, layers: Iterable[str]) -> dict[str, str]:
    if not isinstance(network, StableDiffusionFamily):
        return {}
    return {layer: name for layer in layers if (name := _ldm_name(layer, network.architecture))}


def _ldm_name(layer: str, architecture: Mapping[str, Any]) -> str | None:
    """LDM numbers the layers of each half of the UNet in one row, where diffusers groups them by level."""
    if not (match := _IN_BLOCK.fullmatch(layer)):
        return _LDM_OUTER.get(layer)
    half, level, kind, number, rest = match[1], int(match[2] or 0), match[3], int(match[4]), match[5]
    if kind == "resnets":
        if rest not in _LDM_RESNET:
            return None
        rest = _LDM_RESNET[rest]
    elif kind == "attentions" and not rest.startswith(("proj_in", "proj_out", "transformer_blocks.")):
        return None
    place = int(kind == "attentions")
    if half == "mid":
        return f"middle_block.{2 * number + place}.{rest}"

    depths = architecture["layers_per_block"]
    depths = [depths] * len(architecture["block_out_channels"]) if isinstance(depths, int) else list(depths)
    depths = depths if half == "down" else depths[::-1]
    first = sum(depth + 1 for depth in depths[:level])
    if kind.endswith("samplers"):
        if rest != "conv":
            return None
        number = depths[level]
        has_attention = "Attn" in architecture["up_block_types"][level]
        place, rest = (0, "op") if half == "down" else (1 + has_attention, "conv")
    if half == "down":
        return f"input_blocks.{1 + first + number}.{place}.{rest}"
    return f"output_blocks.{first + number}.{place}.{rest}"
