"""Checksums of stored tensors, and of whole models."""

import hashlib
import zlib
from collections.abc import Iterable

import torch
from torch import Tensor


def tensor_checksum(values: Tensor) -> int:
    return zlib.crc32(values.view(torch.uint8).numpy().data)


def weights_checksum(tensors: Iterable[Tensor]) -> str:
    """Of a whole model in fp32, so that it survives a move and an export."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.float().cpu().contiguous().numpy().data)
    return digest.hexdigest()[:16]
