"""Loading the trained networks that adapters work with: encoders, and a ControlNet."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from moediff.adapters.conditional.config import (
    CannyConfig,
    DepthConfig,
    EncoderConfig,
    HedConfig,
    IdentityConfig,
    VisionConfig,
)
from moediff.adapters.conditional.encoders import (
    CannyEncoder,
    DepthEncoder,
    Encoder,
    Hed,
    HedEncoder,
    VisionEncoder,
)
from moediff.checkpoint.checksums import weights_checksum
from moediff.checkpoint.pretrained import check_spare_tensors, limiting_tensors, spare_tensors
from moediff.console import quiet_transformers
from moediff.convert.upstream.checkpoint_file import load_torch_file
from moediff.errors import UserError, summary
from moediff.families.base.family import Family
from moediff.files import located

HED_FILE = "ControlNetHED.pth"
SHARED_WITH_UNET = (
    "in_channels",
    "block_out_channels",
    "layers_per_block",
    "cross_attention_dim",
    "addition_embed_type",
)


def load_encoder(key: str, config: EncoderConfig, zoom: float) -> tuple[Encoder, EncoderConfig]:
    """The encoder of the section `key`, and `config` with its fingerprint and an absolute path."""
    if isinstance(config, IdentityConfig):
        return Encoder(config.transforms, zoom), config
    if isinstance(config, CannyConfig):
        return CannyEncoder(config, zoom), config
    encoder: Encoder
    source = located(config.path)
    if isinstance(config, HedConfig):
        with _explained(key, source, f"{HED_FILE}, or a folder or Hugging Face repository that holds it"):
            encoder = HedEncoder(config.transforms, zoom, _load_hed(source))
    elif isinstance(config, DepthConfig):
        wanted = "the folder or Hugging Face name of a DPTForDepthEstimation"
        with _explained(key, source, wanted), quiet_transformers() as library:
            encoder = DepthEncoder(config.transforms, zoom, _load_depth(library, source))
    else:
        wanted = "the folder or Hugging Face name of a transformers vision model"
        with _explained(key, source, wanted), quiet_transformers() as library:
            encoder = _load_vision(library, key, source, config)
    found = checked_sum(f"{key}.fingerprint", config.fingerprint, encoder.state_dict(), source)
    return encoder, config.model_copy(update={"path": source, "fingerprint": found})


def load_controlnet(source: str, network: Family) -> nn.Module:
    from diffusers import ControlNetModel

    if not network.takes_controlnet:
        raise UserError(f"A ControlNet needs a UNet, and the base is a {network.class_name}. Remove it.")
    with _explained("controlnet", source, "the folder or Hugging Face name of a diffusers ControlNetModel"):
        module = _whole(ControlNetModel, source, low_cpu_mem_usage=False)
    for key in SHARED_WITH_UNET:
        own, wanted = (
            list(value) if isinstance(value, tuple) else value
            for value in (module.config[key], network.architecture[key])
        )
        if own != wanted:
            raise UserError(
                f"The ControlNet {source} has {key} {own}, but the base has {wanted}. "
                "Set controlnet.path to one that was made for this base."
            )
    return module


def checked_sum(key: str, recorded: str | None, tensors: Mapping[str, Tensor], origin: object) -> str:
    """The checksum of `tensors`. It must equal the one `recorded` under the config's `key`, if any."""
    found = weights_checksum(tensor for _, tensor in sorted(tensors.items()))
    if recorded not in (None, found):
        raise UserError(
            f"{origin} has other weights than this run was made with: their checksum is {found}, and "
            f"{key} is "
            f"{recorded}.\nGive the path of the right ones."
        )
    return found


def emptied(module: nn.Module) -> nn.Module:
    """A copy of `module` with its parameters on the meta device."""
    stand_ins = {id(each): nn.Parameter(each.to("meta"), False) for each in module.parameters()}
    return copy.deepcopy(module, stand_ins)


@contextmanager
def _explained(key: str, source: str, wanted: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The libraries and the hub report a missing or wrong model in many ways.
        raise UserError(f"Cannot load {source}. {summary(error)}.\nSet {key}.path to {wanted}.") from error


def _load_hed(source: str) -> Hed:
    from huggingface_hub import hf_hub_download

    file = Path(source if Path(source).exists() else hf_hub_download(source, HED_FILE))
    network = Hed()
    network.load_state_dict(load_torch_file(file / HED_FILE if file.is_dir() else file))
    return network


def _load_depth(library: Any, source: str) -> Any:
    if (kind := library.AutoConfig.from_pretrained(source, trust_remote_code=False).model_type) != "dpt":
        raise ValueError(f"it is a model of type {kind}")
    # The first fusion layer has nothing to fuse, so published files lack the weights for that.
    unused = "neck.fusion_stage.layers.0.residual_layer1"
    return _whole(library.DPTForDepthEstimation, source, unused, dtype=torch.float32)


def _load_vision(library: Any, key: str, source: str, config: VisionConfig) -> VisionEncoder:
    whole = library.AutoConfig.from_pretrained(source, trust_remote_code=False)
    settings = getattr(whole, "vision_config", None) or whole
    model_class = library.AutoModel
    if config.output == "projected":
        if settings.model_type != "clip_vision_model":
            raise UserError(
                f"{source} is not a CLIP model, so it has no projection. Set {key}.output to pooled."
            )
        model_class, settings.projection_dim = library.CLIPVisionModelWithProjection, whole.projection_dim
    unused = "pooler" if config.output == "class_token" else None
    try:
        network = _whole(
            model_class, source, unused, config=settings, dtype=torch.float32, trust_remote_code=False
        )
    except _MissingWeightError as error:
        if not error.name.startswith("pooler."):
            raise
        raise UserError(f"{source} has no trained pooler. Set {key}.output to class_token.") from None
    processor = library.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    return VisionEncoder(config, network, processor)


class _MissingWeightError(ValueError):
    def __init__(self, name: str) -> None:
        super().__init__(f"it lacks {name}")
        self.name = name


def _whole(model_class: Any, source: str, unused: str | None = None, **options: Any) -> Any:
    """Load a model and refuse missing tensors, which the libraries would leave random.

    Only the submodule `unused` may lack its tensors, and it is then removed.
    """
    with limiting_tensors():
        module, report = model_class.from_pretrained(source, output_loading_info=True, **options)
    # Spare tensors are expected, as an encoder is often only a part of the stored model. Its fingerprint
    # covers the part that is used.
    check_spare_tensors(spare_tensors(module, report), source, is_expected=True)
    missing = sorted(report["missing_keys"])
    if unused and any(name.startswith(f"{unused}.") for name in missing):
        parent, _, child = unused.rpartition(".")
        setattr(module.get_submodule(parent), child, None)
        missing = [name for name in missing if not name.startswith(f"{unused}.")]
    if missing:
        raise _MissingWeightError(missing[0])
    return module.eval().requires_grad_(False)
