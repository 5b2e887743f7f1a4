"""A null caption from a file, for runs that have no text encoder."""

import torch
from safetensors.torch import load_file
from torch import Tensor

from moediff.data.files.unreadable import check_file_size, decoding
from moediff.errors import UserError, explain_os_errors
from moediff.files import user_path

# The tensors' names in moediff's files, and in PixArt's null_embed_diffusers_<L>token.pth.
NAMES = (("null_caption", "null_mask"), ("uncond_prompt_embeds", "uncond_prompt_embeds_mask"))


def read_null_caption(name: str) -> dict[str, Tensor]:
    """`caption` [L, C] and `mask` [L]."""
    path = user_path(name)
    with explain_os_errors(f"read text_encoder.null_caption {path}"):
        check_file_size(path, path.stat().st_size)
    with decoding(path):
        is_safetensors = path.suffix.lower() == ".safetensors"
        tensors = load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
        for caption_name, mask_name in NAMES if isinstance(tensors, dict) else ():
            if caption_name in tensors and mask_name in tensors:
                caption, mask = tensors[caption_name].squeeze(0), tensors[mask_name].flatten()
                if caption.dim() == 2 and len(caption) == len(mask) and caption.isfinite().all():
                    return {"caption": caption.detach().float(), "mask": mask.long()}
    raise UserError(
        f"{path} should hold a finite caption [L, C] and its mask [L], as "
        f"{' or as '.join(' and '.join(pair) for pair in NAMES)}."
    )
