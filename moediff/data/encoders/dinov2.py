"""Loading a frozen DINOv2 (Oquab et al.), as a teacher in training or for scoring samples."""

from typing import Any

import torch

from moediff.checkpoint.pretrained import check_spare_tensors, limiting_tensors, spare_tensors
from moediff.console import quiet_transformers
from moediff.errors import UserError, summary
from moediff.files import located

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # Of the pixels, from 0 to 1.


def load_dinov2(name: str, key: str) -> Any:
    """`key` is the option or the config key that gives the `name`."""
    cure = f"Set {key} to the folder or the Hugging Face name of a transformers Dinov2Model."
    source = located(name)
    try:
        with quiet_transformers() as transformers, limiting_tensors():
            kind = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False).model_type
            if kind == "dinov2":
                module, report = transformers.Dinov2Model.from_pretrained(
                    source, dtype=torch.float32, output_loading_info=True
                )
                check_spare_tensors(spare_tensors(module, report), name)
    except Exception as error:  # transformers and the hub report a missing model in many ways.
        raise UserError(f"Cannot load {name}. {summary(error)}.\n{cure}") from error
    if kind != "dinov2":
        raise UserError(f"{name} is a model of type {kind}.\n{cure}")
    if report["missing_keys"]:
        raise UserError(f"{name} is no whole DINOv2: it lacks {min(report['missing_keys'])}.\n{cure}")
    return module.eval().requires_grad_(False)
