"""The TensorFlow Inception graph of 2015-12-05, through torch-fidelity's port (Obukhov et al.).

That port also has the graph's own resize and input scaling, which others replace with PyTorch's.
"""

import hashlib
import io
import logging
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moediff.console import console
from moediff.errors import UserError, explain_os_errors, summary
from moediff.files import user_path
from moediff.tools.evaluation.network import Features, Identity

logger = logging.getLogger(__name__)

PUBLISHED_SHA256 = "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2"
SIDE = 299
SPATIAL_CHANNELS = 7


class Inception:
    distance_name = "FID"
    pooled_width = 2048
    spatial_width: int | None = 17 * 17 * SPATIAL_CHANNELS

    def __init__(self, weights: str | None, device: torch.device) -> None:
        library = _import_library()
        url = library.feature_extractor_inceptionv3.URL_INCEPTION_V3
        path = _download(url) if weights is None else user_path(weights)
        if not path.is_file():
            raise UserError(
                f"There is no file {path}. For Inception, --model is a copy of {url}\n"
                "For a DINOv2 model, add --features dinov2."
            )
        with explain_os_errors(f"read {path}"), path.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        self.device, self.module = device, _load(library, path, url).to(device)
        # The graph counts its blocks from `mixed`, so `mixed_6/conv` is this branch, after its ReLU.
        self.module.Mixed_6d.branch1x1.register_forward_hook(self._keep_spatial)

        name = "Inception v3 of 2015-12-05"
        if sha256 != PUBLISHED_SHA256:
            name = f"Inception v3 with the weights in {path}"
            logger.warning(f"{path} is not the published file, so the figures may not compare with others'.")
        self.identity = Identity("inception", name, f"torch-fidelity {library.__version__}", sha256, SIDE)

    def __call__(self, images: np.ndarray) -> Features:
        pooled, logits = self.module(torch.tensor(images, device=self.device).permute(0, 3, 1, 2))
        return Features(pooled, self._spatial, logits)

    def _keep_spatial(self, module: Any, inputs: Any, output: Tensor) -> None:
        # Channels go last, to match the `mu_s` and `sigma_s` that were computed with TensorFlow.
        self._spatial = output[:, :SPATIAL_CHANNELS].permute(0, 2, 3, 1).flatten(1)


def _import_library() -> ModuleType:
    try:
        import torch_fidelity
    except Exception as error:  # A torchvision made for another torch fails in many ways.
        raise UserError(
            f"Inception needs torch-fidelity, and a torchvision made for torch {torch.__version__}. "
            f"{summary(error)}.\nInstall moediff's `inception` extra, or use --features dinov2."
        ) from error
    return torch_fidelity


def _download(url: str) -> Path:
    """Download the weights to where torch-fidelity itself would keep them."""
    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path), PUBLISHED_SHA256, progress=console.is_terminal)
        except Exception as error:  # The network, the disk or the checksum may be at fault.
            raise UserError(
                f"Cannot download {url}. {summary(error)}.\nFetch the file elsewhere, and give it as --model."
            ) from error
    return path


def _load(library: ModuleType, path: Path, url: str) -> Any:
    try:
        # torch-fidelity unpickles without restriction, so it gets a copy that holds nothing but tensors.
        copy = io.BytesIO()
        torch.save(dict(torch.load(path, map_location="cpu", weights_only=True)), copy)
        copy.seek(0)
        return library.FeatureExtractorInceptionV3(
            "inception", ["2048", "logits_unbiased"], feature_extractor_weights_path=copy
        )
    except Exception as error:  # torch's messages here advise unrestricted loading, or list every key.
        raise UserError(
            f"{path} is not a whole state dict of the 2015 Inception with its 1008 classes "
            f"({type(error).__name__}).\nReplace it with {url}"
        ) from error
