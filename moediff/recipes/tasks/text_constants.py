"""The null caption and the prompts' features that a run has saved, and a null caption that it is given."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from moediff.checkpoint.reader import readable_checkpoints
from moediff.config.section import validate
from moediff.data.text.config import TextEncoderConfig
from moediff.errors import DamagedCheckpointError, UserError
from moediff.families.base.text_conditioning import TextConditioning
from moediff.files import user_path


class Saved(NamedTuple):
    """Constants, with the `text_encoder` section that they were saved under."""

    constants: Mapping[str, Tensor] = {}
    config: TextEncoderConfig = TextEncoderConfig()

    def suiting(self, conditioning: TextConditioning, length: int | None) -> "Saved":
        """Itself, or nothing if it was made for another model or length."""
        if any(f"null_{name}" not in self.constants for name in conditioning.names):
            return Saved()
        tokens, width = self.constants["null_caption"].shape
        return self if length in (None, tokens) and width == conditioning.width else Saved()


def saved_by_run(run: Path, data_fingerprint: str) -> Saved:
    """From its newest readable checkpoint. The engine reports damaged ones, and refuses other data."""
    for checkpoint in readable_checkpoints(run):
        if checkpoint.run.data_fingerprint != data_fingerprint:
            break
        try:
            constants = checkpoint.constants("null_", "prompt_")
        except DamagedCheckpointError:
            continue
        return Saved(constants, validate(TextEncoderConfig, checkpoint.run.config.get("text_encoder") or {}))
    return Saved()


def take_null_file(conditioning: TextConditioning, base: Saved, own: Saved) -> None:
    """`text_encoder.null_caption` replaces a base's or a cache's null caption, but never the run's own."""
    if not (path := conditioning.config.null_caption):
        return
    if path in (base.config.null_caption, own.config.null_caption) and not user_path(path).exists():
        return  # What it held was saved with its name.
    conditioning.read_null(path)
    names = [f"null_{name}" for name in conditioning.names] if own.constants else []
    if not all(torch.equal(conditioning.constants[name], own.constants[name]) for name in names):
        raise UserError(
            f"Cannot resume: {path} is not the null caption that the run was trained with.\nSet "
            "text_encoder.null_caption=null to go on with the run's own, or start anew in another output_dir."
        )
