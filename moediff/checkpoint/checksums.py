"""Checksums of stored tensors, and of whole models."""

import hashlib
import zlib
from collections.abc import Iterable

import torch
from torch import Tensor


def tensor_checksum(values: Tensor) -> int:
    return parts_checksum([values])


def parts_checksum(parts: Iterable[Tensor]) -> int:
    """The `tensor_checksum` of the tensor that consists of these consecutive parts."""
    checksum = 0
    for values in parts:
        checksum = zlib.crc32(values.view(torch.uint8).numpy().data, checksum)
    return checksum


def weights_checksum(tensors: Iterable[Tensor]) -> str:
    """The checksum of a model's weights in fp32, which stays the same after a move or an export."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.float().cpu().contiguous().numpy().data)
    return digest.hexdigest()[:16]
