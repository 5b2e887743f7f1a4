"""`moediff sample --guide` and `--autoguidance`: opening the weaker model."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from moediff.checkpoint.folders import find_checkpoint
from moediff.checkpoint.manifest import read_manifest
from moediff.convert.downloading import model_folder
from moediff.convert.lora.files import is_adapter
from moediff.distributed.cluster import Cluster
from moediff.errors import DamagedCheckpointError, UserError
from moediff.families.base.stored import StoredModel
from moediff.inference.autoguidance import Candidate, require_guide_fit, weights_fingerprint
from moediff.inference.device_model import DeviceModel
from moediff.inference.generation import Denoiser, image_maker_of
from moediff.inference.loading import OpenOptions, is_export, open_model, with_moved_parts
from moediff.tools.sampling.conditioned import ConditionedMaker
from moediff.tools.sampling.from_preview import PreviewMaker
from moediff.tools.sampling.request import Request

logger = logging.getLogger(__name__)


class Guide(NamedTuple):
    denoise: Denoiser
    module: nn.Module
    placed: DeviceModel | None
    record: dict[str, Any]  # For settings.json. It has no path, so that the guide may move.


def open_guide(source: str, model: Candidate, request: Request, cluster: Cluster) -> Guide:
    if isinstance(model.maker, ConditionedMaker | PreviewMaker):
        way = "conditional adapters" if isinstance(model.maker, ConditionedMaker) else "its own preview()"
        raise UserError(
            f"{request.run} samples with {way}, and takes no guide. Leave out --guide and --autoguidance."
        )
    try:
        stored = _open(source, request)
        placed = DeviceModel(stored, request.precision, cluster) if stored.network.is_built_in else None
        module = placed.module if placed else stored.load().to(cluster.device)
        maker, network = image_maker_of(stored, module, cluster.device), stored.network
        maker = maker.at_size(*request.size, network.patch_size if network.takes_any_size else None)
    except DamagedCheckpointError:
        raise
    except UserError as error:
        raise UserError(f"Cannot use the guide {source}. {error}") from error
    fingerprint = weights_fingerprint(module, stored.read if placed else None)
    require_guide_fit(model, Candidate(maker, stored.class_names, fingerprint), f"The guide {source}")
    logger.info("The guide is %s, with its %s weights.", source, stored.weights)
    record = {"step": stored.step, "weights": stored.weights, "model": fingerprint}
    return Guide(replace(maker, vae=None).denoise, module, placed, record)


def _open(source: str, request: Request) -> StoredModel:
    if request.autoguidance:
        return open_model(source, request.weights, request.options)
    given = request.options
    options = OpenOptions(base=given.base if _has_base(source) else None, trust_code=given.trust_code)
    stored = open_model(source, None, options)
    # An export has no fingerprint by which a VAE from elsewhere could be checked, and brings its own.
    may_move = stored.lacks_vae or (stored.usage.vae and stored.usage.vae.fingerprint)
    return with_moved_parts(stored, OpenOptions(vae=given.vae)) if may_move else stored


def _has_base(source: str) -> bool:
    folder = model_folder(source)
    if is_adapter(folder) or is_export(folder):
        return is_adapter(folder)
    return bool(read_manifest(find_checkpoint(folder)).run.config.get("lora"))
