"""Features of the null caption and of the prompts that are saved in a checkpoint or in a file."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from moediff.checkpoint.reader import readable_checkpoints
from moediff.config.section import validate
from moediff.data.config import TextEncoderConfig
from moediff.errors import DamagedCheckpointError, UserError
from moediff.families.base.text_conditioning import TextConditioning
from moediff.files import user_path


class Saved(NamedTuple):
    """Features by name, with the `text_encoder` section that they were saved under."""

    constants: Mapping[str, Tensor] = {}
    config: TextEncoderConfig = TextEncoderConfig()

    def suiting(self, conditioning: TextConditioning, length: int | None) -> "Saved":
        """These features, or none if they were made for another model or another length."""
        if any(f"null_{name}" not in self.constants for name in conditioning.names):
            return Saved()
        tokens, width = self.constants["null_caption"].shape
        return self if length in (None, tokens) and width == conditioning.width else Saved()


def saved_by_run(run: Path, data_fingerprint: str) -> Saved:
    """The features in the run's newest readable checkpoint. Resuming reports damage and changed data."""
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
        return  # The file is gone, but a checkpoint has both its content and its path.
    conditioning.read_null(path)
    names = [f"null_{name}" for name in conditioning.names] if own.constants else []
    if not all(torch.equal(conditioning.constants[name], own.constants[name]) for name in names):
        raise UserError(
            f"Cannot resume: {path} is not the null caption that the run was trained with.\nSet "
            "text_encoder.null_caption=null to continue with the run's own, or use another output_dir."
        )
