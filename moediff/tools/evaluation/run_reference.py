"""A run's `eval.reference`, and the file that keeps its statistics."""

import json
import logging
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from moediff.config.schema import EvalConfig
from moediff.config.section import section_schema, validate
from moediff.console import progress_bar
from moediff.data.config import DataConfig
from moediff.data.shapes import Shape
from moediff.data.source import Source, open_source
from moediff.distributed.cluster import Cluster
from moediff.errors import UserError, explain_os_errors
from moediff.files import json_checksum, replacing, user_path
from moediff.tools.evaluation.archive import Archive
from moediff.tools.evaluation.data_images import DataImages
from moediff.tools.evaluation.inputs import Images, open_reference
from moediff.tools.evaluation.network import Network
from moediff.tools.evaluation.scoring import batch_size_for, features_of, stored_statistics
from moediff.tools.evaluation.statistics import Gaussian, RunningGaussian

logger = logging.getLogger(__name__)

Reference = Images | DataImages

STATISTICS_FILE = "eval-reference.safetensors"
ORIGIN_KEY = "moediff_reference_1"  # In the file's metadata. Its number is the format's version.


def open_run_reference(config: EvalConfig, training: Source, shape: Shape, device: torch.device) -> Reference:
    """`shape` [C, H, W] is that of the images that the run samples."""
    try:
        if isinstance(config.reference, str):
            return open_reference(user_path(config.reference), (*shape[1:], shape[0]))
        source = training
        if config.reference is not None:
            schema = section_schema("data", DataConfig)
            model = training.model._replace(condition="none")
            source = open_source(validate(schema, {"data": config.reference}).data, model)
        if len(source) < 2:
            raise UserError("It has only one image. Give at least two.")
        return DataImages(source, config.reference_samples, shape, device)
    except UserError as error:
        raise UserError(f"eval.reference: {error}") from error


def identify(reference: Reference) -> str:
    """A checksum that stays the same when the reference is copied or moved."""
    return f"{json_checksum({'is': [reference.fingerprint, len(reference), reference.shape]}):08x}"


def reference_statistics(
    reference: Reference, network: Network, path: Path, cluster: Cluster
) -> Gaussian | None:
    """The statistics on rank 0, from `path` if they are there. All ranks call this together."""
    origin = {**network.identity.settings(), "reference": identify(reference), "modified": reference.modified}
    found = None
    with cluster.together():
        if cluster.is_main:
            if isinstance(reference, Archive):
                found = stored_statistics(reference, network)[0]
            found = found or _read(path, origin, network.device)
    if cluster.gather(found is not None)[0]:
        return found

    logger.info("Computing the features of %s reference images, once.", f"{len(reference):,}")
    statistics = _compute(reference, network, cluster)
    with cluster.together():
        if cluster.is_main:
            tensors = {"mean": statistics.mean.cpu(), "covariance": statistics.covariance.cpu()}
            with replacing(path) as draft:
                draft.write_bytes(save(tensors, {ORIGIN_KEY: json.dumps(origin)}))
    return statistics if cluster.is_main else None


def _compute(reference: Reference, network: Network, cluster: Cluster) -> Gaussian:
    assert reference.shape is not None
    size, running = batch_size_for(reference.shape), RunningGaussian(network.pooled_width, network.device)
    own = reference.batches(size, cluster.rank, cluster.ranks)
    with progress_bar("batch", cluster.is_main) as bar:
        for _ in bar.track(range(0, len(reference), size * cluster.ranks), description="reference features"):
            # The ranks meet after each batch, so that none waits long enough to time out.
            with cluster.together():
                if (batch := next(own, None)) is not None:
                    running.add(features_of(batch, network).pooled)
    return running.result_over_ranks()


def _read(path: Path, origin: dict[str, Any], device: torch.device) -> Gaussian | None:
    with explain_os_errors(f"use {path} as eval.statistics"):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            return None
    try:
        with safe_open(path, "pt") as file:
            stored = json.loads(file.metadata()[ORIGIN_KEY])
            statistics = Gaussian(
                *(file.get_tensor(name).to(device).clone() for name in ("mean", "covariance"))
            )
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{path} is damaged, or is no statistics file of moediff.\n"
            "Delete it, or set eval.statistics to another file."
        ) from error
    if stored != origin:
        logger.warning("%s was made from other images or features, and is replaced.", path)
        return None
    logger.info("The reference's statistics are those in %s.", path)
    return statistics
