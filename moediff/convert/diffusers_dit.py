"""diffusers' `DiTTransformer2DModel` as our DiT, which computes the same and can gain experts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import Tensor

from moediff.checkpoint.pretrained import limiting_tensors
from moediff.checkpoint.reader import RangeReader
from moediff.config.section import validate
from moediff.convert.diffusers_tensors import StoredTensors
from moediff.errors import UserError, explanation
from moediff.families.dit.diffusers_names import EMBEDDINGS, NULL_LABEL, diffusers_names
from moediff.families.dit.family import DiTFamily
from moediff.models.dit_config import DiTConfig
from moediff.models.embeddings import position_table
from moediff.models.modules import empty_parameters

LABEL_TABLE = "label_embedding.weight"


def dit_network(config: Mapping[str, Any], folder: Path) -> DiTFamily:
    """From the config alone. All blocks are taken to share their embeddings, as in the published models."""
    theirs = _outline(config, folder).config
    return _network(theirs, folder, theirs.num_embeds_ada_norm, block_embeddings=False)


def open_dit(config: Mapping[str, Any], folder: Path) -> tuple[DiTFamily, RangeReader]:
    outline, tensors = _outline(config, folder), StoredTensors(folder)
    tensors.require({name: values.shape for name, values in outline.state_dict().items()})
    theirs, is_shared = outline.config, _shares_embeddings(tensors, outline.config.num_layers)
    classes = _used_classes(tensors) if is_shared else theirs.num_embeds_ada_norm
    network = _network(theirs, folder, classes, block_embeddings=not is_shared)

    def read(name: str, start: int, stop: int) -> Tensor:
        keys = diffusers_names(name)
        if not keys:
            whole = position_table(theirs.sample_size // theirs.patch_size, network.settings.hidden_size)
        elif name.endswith("qkv.bias") and not theirs.attention_bias:
            whole = torch.zeros(network.shapes[name])
        elif name == LABEL_TABLE:
            whole = tensors.whole(keys[0])[[*range(classes), -1]]
        elif len(keys) == 1:
            return tensors.read(keys[0], start, stop)
        else:
            whole = torch.cat([tensors.whole(key) for key in keys])
        return whole.flatten()[start:stop]

    return network, read


def _outline(config: Mapping[str, Any], folder: Path) -> Any:
    """diffusers' own model without its weights. It knows the defaults and the tensors' shapes."""
    try:
        with empty_parameters(), limiting_tensors():
            return diffusers.DiTTransformer2DModel.from_config(dict(config))
    except Exception as error:  # A value of the wrong kind may fail in any way.
        raise UserError(f"{folder / 'config.json'} does not describe a DiT. {explanation(error)}.") from error


def _network(theirs: Any, folder: Path, classes: int, block_embeddings: bool) -> DiTFamily:
    channels = theirs.in_channels
    if theirs.out_channels not in (None, channels, 2 * channels):
        raise UserError(
            f"The DiT in {folder} is not a denoiser: it makes {theirs.out_channels} channels from {channels}."
        )
    kept = {key: theirs[key] for key in ("activation_fn", "norm_eps", "norm_elementwise_affine")}
    keys = {
        "input_size": theirs.sample_size,
        "patch_size": theirs.patch_size,
        "in_channels": channels,
        "hidden_size": theirs.num_attention_heads * theirs.attention_head_dim,
        "depth": theirs.num_layers,
        "num_heads": theirs.num_attention_heads,
        "learn_sigma": theirs.out_channels == 2 * channels,
        "num_classes": classes,
        "diffusers": {**kept, "block_embeddings": block_embeddings},
    }
    try:
        return DiTFamily.from_settings(validate(DiTConfig, keys))
    except UserError as error:
        raise UserError(f"The DiT in {folder} is not supported: {error}") from None


def _shares_embeddings(tensors: StoredTensors, depth: int) -> bool:
    """A DiT that was converted has copies of one embedding. One that was trained in diffusers does not."""
    prefix = EMBEDDINGS.format(0)
    for name in tensors.shapes:
        if name.startswith(prefix):
            first = tensors.whole(name)
            copies = (name.replace(prefix, EMBEDDINGS.format(index)) for index in range(1, depth))
            if not all(torch.equal(first, tensors.whole(copy)) for copy in copies):
                return False
    return True


def _used_classes(tensors: StoredTensors) -> int:
    """`export --format dit` fills a smaller label table up with copies of the null label's row."""
    table = tensors.whole(diffusers_names(LABEL_TABLE)[0])
    used = (table != table[-1]).any(1).nonzero()
    return int(used[-1]) + 1 if len(table) == NULL_LABEL + 1 and len(used) else len(table) - 1
