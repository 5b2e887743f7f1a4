"""Checks that diffusers and transformers omit when they load a model: unused tensors and absurd sizes."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from typing import Any

from torch import nn

from moediff.config.limits import MAX_TENSORS
from moediff.errors import UserError

logger = logging.getLogger(__name__)

INDEX_FILE = "model_index.json"
WEIGHTS_FILE = "diffusion_pytorch_model.safetensors"


def spare_tensors(module: nn.Module, report: Mapping[str, Any]) -> list[str]:
    """The stored tensors that `module` did not load.

    Parts that it lacks entirely, such as T5's decoder, do not count.
    """
    parts = {name for name, _ in module.named_children()}
    prefix = f"{getattr(module, 'base_model_prefix', '')}."
    inside = (
        name
        for name in report["unexpected_keys"]
        if {name.partition(".")[0], name.removeprefix(prefix).partition(".")[0]} & parts
    )
    return sorted(inside)


def check_spare_tensors(spare: list[str], source: object, is_expected: bool = False) -> None:
    """Refuse weights with unused tensors, or only warn if they are expected.

    They are expected if a run was trained with these very weights, or if the user removed layers.
    """
    if not spare:
        return
    finding = f"{source} holds {len(spare)} tensor(s) that its model has no place for, such as {spare[0]}"
    if not is_expected:
        raise UserError(f"{finding}, so its config does not describe its weights")
    logger.warning("%s. They are not used.", finding)


@contextmanager
def limiting_tensors() -> Iterator[None]:
    """A config.json of a few lines can ask for a million layers, which would take hours to build."""
    made = count(1)

    def check(*_: Any) -> None:
        # Loading registers each parameter again.
        if next(made) > 2 * MAX_TENSORS:
            raise UserError(f"The network has more than {MAX_TENSORS:,} tensors, which is the limit.")

    with nn.modules.module.register_module_parameter_registration_hook(check):
        yield
