"""Autoguidance (Karras et al. 2024): which weaker models can guide a model."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from moediff.checkpoint.reader import RangeReader, reader_of
from moediff.data.encoders.vae import Vae
from moediff.data.shapes import spell_shape
from moediff.errors import UserError
from moediff.families.base.conditioning import Conditioning, LabelConditioning
from moediff.families.base.stored import renamed_class
from moediff.families.base.text_conditioning import TextConditioning
from moediff.inference.generation import ImageMaker

DEFAULT_SCALE = 2.0


class Candidate(NamedTuple):
    """A model or its guide, at the size that is sampled."""

    maker: ImageMaker
    class_names: Sequence[str] | None
    fingerprint: str


def weights_fingerprint(model: nn.Module, read: RangeReader | None = None) -> str:
    """Training changes every tensor, so a few values of each tell two models apart.

    `read` gives the weights of a model that has not loaded them.
    """
    digest, state = hashlib.sha256(), model.state_dict()
    read = read or reader_of(state)
    for name, values in sorted(state.items()):
        if isinstance(values, torch.Tensor) and values.numel():
            first = read(name, 0, min(values.numel(), 1024)).cpu().contiguous()
            digest.update(first.view(torch.uint8).numpy().tobytes())  # numpy has no bf16.
    return digest.hexdigest()[:16]


def require_guide_fit(model: Candidate, guide: Candidate, name: str) -> None:
    """The two may differ in width, depth and experts, but their inputs and outputs must mean the same."""
    if misfits := list(_misfits(model, guide)):
        raise UserError(
            f"{name} does not fit the model: {'; '.join(misfits)}.\n"
            "Give an earlier checkpoint of the model, or a smaller model that was trained in the same way."
        )
    if guide.fingerprint == model.fingerprint:
        raise UserError(
            f"{name} has the model's own weights, so it would change nothing. "
            "Give a weaker model, such as an early checkpoint."
        )


def _misfits(model: Candidate, guide: Candidate) -> Iterator[str]:
    wanted, found = _traits(model.maker), _traits(guide.maker)
    for trait, value in found.items():
        if wanted.get(trait, value) != value:
            yield f"its {trait} is {value}, not {wanted[trait]}"
    if _latent_space(model.maker.vae) != _latent_space(guide.maker.vae):
        yield "it has another VAE, or scales the latents differently"
    if renamed := renamed_class(model.class_names, guide.class_names):
        yield renamed
    own, other = model.maker.conditioning, guide.maker.conditioning
    if isinstance(own, TextConditioning) and isinstance(other, TextConditioning):
        yield from _text_misfits(own, other)


def _traits(maker: ImageMaker) -> Mapping[str, Any]:
    objective = maker.objective
    return {
        "sample shape": spell_shape(maker.shape),
        "condition": _condition(maker.conditioning),
        "kind": "a consistency model" if maker.settings.solver == "lcm" else "a diffusion model",
        **{f"objective.{key}": getattr(objective, key) for key in ("kind", *objective.defining_keys)},
    }


def _condition(conditioning: Conditioning) -> str:
    if isinstance(conditioning, LabelConditioning):
        return f"one of {conditioning.num_classes} classes"
    return "a caption" if isinstance(conditioning, TextConditioning) else "none"


def _latent_space(vae: Vae | None) -> object:
    return vae and (
        weights_fingerprint(vae.module),
        vae.scaling,
        vae.shift,
        vae.latents_mean,
        vae.latents_std,
    )


def _text_misfits(own: TextConditioning, guide: TextConditioning) -> Iterator[str]:
    """The guide gets the features of the model's text encoder. Only runs record an encoder's fingerprint."""
    given, needed = (
        {name: values.shape for name, values in each.placeholder(1, torch.device("cpu")).items()}
        for each in (own, guide)
    )
    fingerprints = {own.config.fingerprint, guide.config.fingerprint} - {None}
    if own.encoding is not guide.encoding or own.width != guide.width or len(fingerprints) > 1:
        yield "it has another text encoder"
    elif lacking := [name for name, shape in needed.items() if given.get(name) != shape]:
        yield f"it needs the input {lacking[0]}, which the model's conditions lack"
