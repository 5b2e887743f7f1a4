"""Train the heads, choose one on the validation split, and test only that one."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from moediff.checkpoint.folders import find_checkpoint
from moediff.checkpoint.reader import Checkpoint
from moediff.config.dotted import UntrustedCodeError
from moediff.config.section import Section, validate
from moediff.convert.downloading import model_folder
from moediff.data.config import DataConfig
from moediff.diffusion.config import DdpmConfig, EdmConfig
from moediff.distributed.cluster import Cluster
from moediff.errors import UserError
from moediff.families.base.stored import StoredModel, WeightsName
from moediff.files import prepare_out_file, write_json
from moediff.inference.loading import OpenOptions, is_export, open_model
from moediff.tools.probe.features import GRID_LEVELS, PUBLISHED_TAP, Encoder, decoder_blocks
from moediff.tools.probe.heads import Heads, Training
from moediff.tools.probe.splits import open_splits

logger = logging.getLogger(__name__)

NEEDS_UNET = "The probe needs an unconditional UNet for pixels, as recipe=pixel trains."
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Request:
    run: str
    training: Training
    weights: WeightsName | None = None
    base: str | None = None
    is_untrained: bool = False
    is_grid: bool = False
    levels: tuple[int, ...] = ()
    blocks: tuple[int, ...] = ()
    data_kind: str | None = None
    data_path: str | None = None
    test_path: str | None = None
    train_samples: int | None = None
    out: Path | None = None


class _Data(Section):
    data: DataConfig


def probe(request: Request, cluster: Cluster) -> dict[str, Any]:
    """All ranks call this together, and get the same result."""
    with cluster.together():
        if request.out and cluster.is_main:
            prepare_out_file(request.out, ".json")
        stored = _open(request)
        encoder, data = _encoder(stored, request, cluster), _data(stored, request)
        shape, must_choose = stored.network.sample_shape, len(encoder.taps) > 1
        train, validation, test = open_splits(
            data, request.test_path, shape, request.train_samples, must_choose
        )
    views = cluster.gather([stored.step, train.source.fingerprint, test.source.fingerprint])
    if any(view != views[0] for view in views):
        raise UserError("The hosts see different checkpoints or data. Give all of them the same files.")
    weights = "untrained" if request.is_untrained else stored.weights
    logger.info(
        "Training %d head(s) on %s images, with the %s weights.",
        len(encoder.taps),
        f"{len(train):,}",
        weights,
    )

    heads = Heads(encoder, train.source.num_classes, request.training, cluster)
    heads.fit(train)
    scores = heads.accuracies(validation) if validation else []
    if scores:
        heads.keep_only(scores.index(max(scores)))
    result = {
        "format_version": FORMAT_VERSION,
        "model": stored.origin,
        "weights": weights,
        **request.training._asdict(),
        "pictures": {"train": len(train), "validation": len(validation or ()), "test": len(test)},
        "validation": [
            {**tap._asdict(), "accuracy": score} for tap, score in zip(encoder.taps, scores, strict=False)
        ],
        **heads.encoder.taps[0]._asdict(),
        "accuracy": heads.accuracies(test)[0],
    }
    with cluster.together():
        if cluster.is_main:
            logger.info("%s", _describe(result))
            if request.out:
                write_json(request.out, result)
    return result


def _open(request: Request) -> StoredModel:
    try:
        return open_model(request.run, request.weights, OpenOptions(base=request.base))
    except UntrustedCodeError:
        raise UserError(f"{request.run} holds a model with classes of your own. {NEEDS_UNET}") from None


def _encoder(stored: StoredModel, request: Request, cluster: Cluster) -> Encoder:
    objective = stored.usage.objective
    if (
        not stored.network.has_decoder_blocks
        or stored.usage.vae
        or not isinstance(objective, DdpmConfig | EdmConfig)
    ):
        raise UserError(
            f"{stored.origin} holds a {stored.network.class_name} for {objective.kind}. {NEEDS_UNET}"
        )
    if request.is_untrained:
        stored = replace(stored, read=stored.network.initial_weights(request.training.seed))
    model, published = stored.load().to(cluster.device), PUBLISHED_TAP[objective.kind]
    levels = request.levels or (GRID_LEVELS[objective.kind] if request.is_grid else [published.level])
    blocks = request.blocks or (
        range(1, len(decoder_blocks(model)) + 1) if request.is_grid else [published.block]
    )
    return Encoder(model, objective, levels, blocks)


def _data(stored: StoredModel, request: Request) -> DataConfig:
    folder = model_folder(stored.origin)
    values = {} if is_export(folder) else dict(Checkpoint(find_checkpoint(folder)).run.config["data"])
    if request.data_kind not in (None, values.get("kind")):
        values = {"kind": request.data_kind, "workers": values.get("workers", 0)}
    if not values:
        raise UserError(
            f"{stored.origin} does not say what it was trained on. Give --data-kind and --data-path."
        )
    return validate(_Data, {"data": values | ({"path": request.data_path} if request.data_path else {})}).data


def _describe(result: dict[str, Any]) -> str:
    lines, counts = [], result["pictures"]
    if rows := result["validation"]:
        lines.append(f"Accuracy on {counts['validation']:,} images held out of the training set:")
        lines += [f"  level {row['level']:3}  block {row['block']:2}  {row['accuracy']:7.2%}" for row in rows]
    chosen = f"level {result['level']}, block {result['block']}"
    return "\n".join(
        [*lines, f"Test accuracy: {result['accuracy']:.2%} of {counts['test']:,} images, at {chosen}"]
    )
