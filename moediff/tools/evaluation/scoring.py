"""One pass over each set of images, and the metrics between two sets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from moediff.console import progress_bar
from moediff.distributed.device import tf32_matmuls
from moediff.errors import UserError
from moediff.tools.evaluation.archive import Archive
from moediff.tools.evaluation.inputs import Images
from moediff.tools.evaluation.neighbours import Manifold, precision_and_recall
from moediff.tools.evaluation.network import Features, Network
from moediff.tools.evaluation.statistics import (
    Gaussian,
    RunningGaussian,
    RunningInceptionScore,
    frechet_distance,
)

MAX_BATCH, MAX_BATCH_PIXELS = 64, 2**24
# Precision and recall take quadratic time, and depend on the counts. ADM's references have 10,000 images.
MAX_POINTS, MAX_REFERENCE_FOLDER_POINTS = 100_000, 10_000


@dataclass
class Summary:
    """All that the metrics need of a set. A reference without images has only statistics."""

    images: Images
    pooled: Gaussian
    spatial: Gaussian | None = None
    manifold: Manifold | None = None
    inception_score: float | None = None
    stored: tuple[str, ...] = ()  # The metrics whose statistics were read from the file.


def summarise(images: Images, network: Network, max_points: int = MAX_POINTS) -> Summary:
    pooled = RunningGaussian(network.pooled_width, network.device)
    spatial = RunningGaussian(network.spatial_width or 0, network.device)
    score, points = RunningInceptionScore(), []
    # The subset is random, because every n-th image could hit only a few classes. NumPy guarantees that
    # RandomState's stream never changes.
    is_point = torch.from_numpy(np.random.RandomState(0).permutation(len(images)) < max_points)
    for features in _features(images, network):
        points.append(features.pooled[is_point[pooled.count : pooled.count + len(features.pooled)]])
        pooled.add(features.pooled)
        if features.spatial is not None:
            spatial.add(features.spatial)
        if features.logits is not None:
            score.add(features.logits)
    return Summary(
        images,
        pooled.result(),
        spatial.result() if spatial.count else None,
        Manifold.around(torch.cat(points)),
        score.result() if score.count else None,
    )


def summarise_reference(images: Images, network: Network) -> Summary:
    """Prefer the file's stored statistics, which cover a whole data set, to those of its images."""
    if not isinstance(images, Archive):
        return summarise(images, network, MAX_REFERENCE_FOLDER_POINTS)
    pooled, spatial = stored_statistics(images, network)
    summary = Summary(images, pooled) if pooled and not len(images) else summarise(images, network)
    summary.pooled, summary.spatial = pooled or summary.pooled, spatial or summary.spatial
    summary.stored = tuple(name for name, stored in [("FID", pooled), ("sFID", spatial)] if stored)
    return summary


def compare(samples: Summary, reference: Summary, network: Network) -> dict[str, float]:
    """Every metric that the network and the reference allow."""
    metrics = {network.distance_name: frechet_distance(samples.pooled, reference.pooled)}
    if samples.spatial and reference.spatial:
        metrics["sFID"] = frechet_distance(samples.spatial, reference.spatial)
    if samples.inception_score is not None:
        metrics["IS"] = samples.inception_score
    if samples.manifold and reference.manifold:
        metrics["precision"], metrics["recall"] = precision_and_recall(samples.manifold, reference.manifold)
    return metrics


def stored_statistics(archive: Archive, network: Network) -> tuple[Gaussian | None, Gaussian | None]:
    """Those of the pooled and of the spatial features, if the file has them for this network."""
    pooled = spatial = None
    if network.spatial_width is not None:
        pooled = _stored(archive, "", network.pooled_width, network.device)
        spatial = _stored(archive, "_s", network.spatial_width, network.device)
    if pooled is None and not len(archive):
        raise UserError(
            f"{archive.path} has no images, and its statistics serve Inception only.\n"
            "Give a reference with images, or use Inception's features."
        )
    return pooled, spatial


def batch_size_for(shape: Sequence[int]) -> int:
    """How many images of `shape` [H, W, C] a network takes at once."""
    return min(MAX_BATCH, MAX_BATCH_PIXELS // (shape[0] * shape[1]))


def features_of(images: np.ndarray, network: Network) -> Features:
    """`images` are uint8 [B, H, W, 1 or 3]."""
    # A GPU rounds convolutions by default, and matmuls under `train.tf32`. Scores must depend on neither.
    with torch.no_grad(), tf32_matmuls(False), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        features = network(images.repeat(3, axis=3) if images.shape[3] == 1 else images)
    if not features.pooled.isfinite().all():
        raise UserError(f"{network.identity.name} gives features that are not finite. Check its weights.")
    return features


def _stored(archive: Archive, suffix: str, width: int, device: torch.device) -> Gaussian | None:
    arrays = archive.statistics(suffix, width)
    return Gaussian(*(torch.from_numpy(array).to(device) for array in arrays)) if arrays else None


def _features(images: Images, network: Network) -> Iterator[Features]:
    assert images.shape is not None
    with progress_bar("image") as bar:
        task = bar.add_task(str(images.path), total=len(images))
        for batch in images.batches(batch_size_for(images.shape)):
            yield features_of(batch, network)
            bar.advance(task, len(batch))
