"""From a checkpoint of PixArt's own trainer to a run folder."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from moediff.checkpoint.writer import Piece
from moediff.config.loading import as_literal, read_yaml, resolve
from moediff.config.section import validate
from moediff.convert.upstream.checkpoint_file import (
    UpstreamCheckpoint,
    read_pixart_checkpoint,
)
from moediff.convert.upstream.pixart_layout import (
    NOT_WEIGHTS,
    NULL_CAPTION,
    PixArtLayout,
    has_micro_conditions,
    unsupported_features,
)
from moediff.errors import UserError
from moediff.recipes.denoise.presets import PixArtConfig
from moediff.recipes.start import start
from moediff.tools.importing.run_folder import write_run
from moediff.tools.importing.shape_check import require_fit


def import_checkpoint(
    file: Path, name: str, overrides: Sequence[str], out: Path, trust_code: bool = False
) -> list[str]:
    source = read_pixart_checkpoint(file)
    state = next(iter(source.states.values()))
    if features := unsupported_features(state):
        raise UserError(
            f"{file} has {' and '.join(features)}, which diffusers' PixArt lacks. It cannot be imported."
        )
    from_file = [f"model.micro_conditions={has_micro_conditions(state)}"]
    written = read_yaml(name)[1] | as_literal({"output_dir": str(out)})
    found = start(
        validate(PixArtConfig, resolve(PixArtConfig, written, [*overrides, *from_file])), trust_code
    )
    if found.network.moe:
        raise UserError(
            f"{file} holds a dense PixArt. Import it without model.moe, and then upcycle it with init_from."
        )
    layout = PixArtLayout(found.network)
    cure = "Set model.preset, or single model keys, as it was trained."
    for part, held in source.states.items():
        weights = {key: value for key, value in held.items() if key not in NOT_WEIGHTS}
        require_fit(weights, layout.shapes, part=part, file=file, config=name, cure=cure)
    config, constants = _with_null_caption(found.config, state.get(NULL_CAPTION), file)
    config = config.model_copy(update={"init_from": None})
    write_run(out, config, found.network, source.step, _pieces(source, layout, constants))

    model = config.model
    null = f"the file's {NULL_CAPTION}" if constants else config.text_encoder.null_caption
    return [
        f"{file} is {source.origin}.",
        f"Model: depth {model.depth}, width {model.hidden_size}, "
        f"{'with' if model.micro_conditions else 'no'} micro-conditions",
        f"From the config, as the file does not say: {model.num_heads} heads, input size {model.input_size}, "
        f"interpolation scale {model.interpolation_scale:g}",
        source.describe_weights(),
        f"Null caption: {null or 'the empty prompt'}",
        f"Run: {out}",
    ]


def _with_null_caption(
    config: PixArtConfig, stored: object, file: Path
) -> tuple[PixArtConfig, dict[str, Tensor]]:
    """Take the caption length from the file's null caption, and use that caption only if there is no other.

    In Sigma's files it is T5's empty prompt. In α's it is random, and diffusers' own pipelines ignore it.
    """
    if not (isinstance(stored, Tensor) and stored.shape[1:] == (config.model.caption_channels,)):
        return config, {}
    encoder = config.text_encoder
    encoder = encoder.model_copy(update={"max_length": encoder.max_length or len(stored)})
    config = config.model_copy(update={"text_encoder": encoder})
    if encoder.path or encoder.null_caption:
        return config, {}
    if encoder.max_length != len(stored):
        raise UserError(
            f"The null caption in {file} has {len(stored)} tokens, but text_encoder.max_length is "
            f"{encoder.max_length}. Remove that key, or set text_encoder.path."
        )
    first_token = (torch.arange(len(stored)) == 0).long()  # The empty prompt's mask.
    return config, {"null_caption": stored.float(), "null_mask": first_token}


def _pieces(
    source: UpstreamCheckpoint, layout: PixArtLayout, constants: Mapping[str, Tensor]
) -> Iterator[Piece]:
    for prefix, state in zip(("weights", "ema"), source.states.values(), strict=False):
        for key in layout.parts:
            for name, tensor in layout.split(key, state[key]).items():
                yield Piece(f"{prefix}/{name}", tensor.shape, 0, tensor)
    for name, tensor in constants.items():
        yield Piece(f"constants/{name}", tensor.shape, 0, tensor)
