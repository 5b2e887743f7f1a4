"""Reading an adapter that peft, diffusers or kohya's trainer wrote. Every tensor is used, or is reported."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peft.utils.other import get_pattern_key
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from moediff.adapters.lora.stored import StoredAdapter, StoredLayer
from moediff.adapters.lora.targets import Target, find_targets
from moediff.convert.lora import layouts
from moediff.convert.lora.files import AdapterFile
from moediff.convert.lora.names import LayerFinder
from moediff.convert.upstream.checkpoint_file import load_torch_file
from moediff.errors import UserError, summary
from moediff.families.base.family import Family

logger = logging.getLogger(__name__)

# How the name of each tensor ends, after that of its layer.
PARTS = {
    "a": r"(\.lora_A(\.\w+)?|\.lora_down|[._]lora(_linear_layer)?\.down)\.weight",
    "b": r"(\.lora_B(\.\w+)?|\.lora_up|[._]lora(_linear_layer)?\.up)\.weight",
    "alpha": r"\.alpha",
    "magnitude": r"\.lora_magnitude_vector(\.\w+){0,2}",
    "dora_scale": r"\.dora_scale",
}
TEXT_ENCODER = re.compile(r"lora_te\d?_|text_encoder(_\d|s)?\.")
# LyCORIS's other kinds of adapter, by a tensor that only they have.
OTHER_KINDS = {
    r"\.hada_": "LoHa",
    r"\.lokr_": "LoKr",
    r"\.(oft_blocks|oft_diag|oft_R|boft_)": "OFT",
    r"\.[ab][12]\.weight": "GLoRA",
    r"\.(on_input|ia3_l)": "(IA)³",
    r"\.lora_mid\.": "LoCon with a Tucker decomposition",
    r"\.(diff|diff_b|w_norm|b_norm)$": "full-difference",
}
# With any of these options, peft computes something other than W + scale·BA.
OTHER_VARIANTS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "monteclora_config",
    "use_bdlora",
    "use_qalora",
)
PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")  # The others also change the base's weights.
MERGE_IT = "Merge it into its base with the tool that trained it, and start from that model."


def read_adapter_file(file: AdapterFile, network: Family) -> StoredAdapter:
    _check_config(file)
    own_targets = find_targets(network.build(), None)
    targets = layouts.file_targets(network.layout, own_targets)
    endings = tuple(f".{ending}" for ending in file.config.get("target_parameters") or ())
    stacks = [target for target in targets if target.is_stack and f".{target.name}".endswith(endings)]
    finder = LayerFinder(network, targets, stacks)
    grouped = _by_layer(file.path, _denoiser_tensors(file.path))
    found = {name: target for name in grouped if (target := finder.find(name))}
    if unknown := [name for name in grouped if name not in found]:
        raise UserError(
            f"{file.path} adapts {len(unknown)} layer(s) that this {network.class_name} lacks or keeps "
            f"frozen, such as {unknown[0]}.\nGive the base that it was trained on."
        )
    layers = {}
    for name, target in found.items():
        if target.name in layers:
            raise UserError(f"{file.path} adapts {target.name} twice, under two names. Keep one of them.")
        layers[target.name] = _layer(file, target, grouped[name])
    layers = layouts.from_file(network.layout, own_targets, layers)
    return StoredAdapter(str(file.path), layers, bool(file.config.get("use_rslora")))


def _check_config(file: AdapterFile) -> None:
    config = file.config
    if (kind := config.get("peft_type") or "LORA") != "LORA":
        raise UserError(f"{file.path} is peft's {kind}, and moediff reads only LoRA and DoRA.\n{MERGE_IT}")
    if used := [key for key in OTHER_VARIANTS if config.get(key)]:
        raise UserError(f"{file.path} uses peft's {used[0]}, which moediff lacks.\n{MERGE_IT}")
    if (init := config.get("init_lora_weights", True)) not in PLAIN_INITS:
        raise UserError(
            f"{file.path} was initialised by {init}, which changes the base's weights too.\n"
            "Save it as a plain LoRA, with peft's path_initial_model_for_weight_conversion."
        )


def _denoiser_tensors(path: Path) -> dict[str, Tensor]:
    try:
        tensors = load_file(path) if path.suffix == ".safetensors" else load_torch_file(path)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {path}: {error}. Download or export the adapter again.") from error
    is_plain = isinstance(tensors, dict) and all(
        isinstance(key, str) and isinstance(values, Tensor) for key, values in tensors.items()
    )
    if is_plain:
        for pattern, kind in OTHER_KINDS.items():
            if key := next((key for key in tensors if re.search(pattern, key)), None):
                raise UserError(
                    f"{path} is a {kind} adapter, as its {key} shows, and moediff reads only LoRA, LoCon and "
                    f"DoRA.\n{MERGE_IT}"
                )
    if not (is_plain and any("lora" in key for key in tensors)):
        raise UserError(
            f"{path} holds no LoRA. For a whole model, give the folder of its run or its pipeline, "
            "or convert the file with `moediff import`."
        )
    kept = {key: values for key, values in tensors.items() if not TEXT_ENCODER.match(key)}
    if not kept:
        raise UserError(f"{path} adapts only the text encoder, which moediff keeps frozen.\n{MERGE_IT}")
    if left_out := len(tensors) - len(kept):
        logger.warning(
            "%s also adapts the text encoder. moediff keeps that frozen, so these %d tensors are left "
            "out, and images will differ from the whole adapter's. To keep their effect, merge them into "
            "the base's text encoder.",
            path,
            left_out,
        )
    return kept


def _by_layer(path: Path, tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, values in tensors.items():
        matches = ((part, re.fullmatch(f"(.+?){ending}", key)) for part, ending in PARTS.items())
        part, match = next(((part, match) for part, match in matches if match), ("", None))
        if match is None:
            raise UserError(
                f"{path} holds {key}, which is no factor of a LoRA. moediff cannot train biases, embeddings "
                f"or whole layers with an adapter.\n{MERGE_IT}"
            )
        if part in layers[match[1]]:
            raise UserError(f"{path} holds several adapters for {match[1]}. Save one of them alone.")
        if not values.float().isfinite().all():
            raise UserError(f"{path} has values in {key} that are not finite. Use an earlier save of it.")
        layers[match[1]][part] = values
    return layers


def _layer(file: AdapterFile, target: Target, parts: Mapping[str, Tensor]) -> StoredLayer:
    if not {"a", "b"} <= parts.keys():
        raise UserError(f"{file.path} lacks one of the two factors of {target.name}. Save the adapter again.")
    a, b, count = parts["a"], parts["b"], target.count
    rank = len(a) // count if a.ndim > 1 else 0
    shapes = [(len(each), each.shape[1:].numel()) for each in (a, b) if each.ndim > 1]
    if not rank or shapes != [(count * rank, target.columns), (target.rows, rank * count)]:
        raise UserError(
            f"{file.path} does not fit the base: its factors for {target.name} have the shapes "
            f"{list(a.shape)} and {list(b.shape)}, and the layer has {target.columns} inputs and "
            f"{target.rows} outputs.\nGive the base that it was trained on."
        )
    # peft joins the experts' factors along the rank: A's expert by expert, and B's interleaved.
    a, b = a.reshape(count, rank, -1), b.reshape(-1, rank, count).permute(2, 0, 1)
    return StoredLayer(a, b, _magnitude(file, target, parts), _scale(file, target, rank, parts.get("alpha")))


def _magnitude(file: AdapterFile, target: Target, parts: Mapping[str, Tensor]) -> Tensor | None:
    magnitude = parts.get("magnitude", parts.get("dora_scale"))
    if magnitude is None:
        if file.config.get("use_dora"):
            raise UserError(f"{file.path} is a DoRA, but has no magnitudes for {target.name}. Save it again.")
        return None
    is_by_row = "magnitude" in parts or magnitude.shape[:1] == (target.rows,)
    if not is_by_row or magnitude.numel() != target.count * target.rows:
        raise UserError(
            f"{file.path} has DoRA magnitudes of shape {list(magnitude.shape)} for {target.name}. moediff "
            f"needs one for each of its {target.rows} outputs, as with LyCORIS's wd_on_output.\n{MERGE_IT}"
        )
    return magnitude.reshape(target.count, target.rows)


def _scale(file: AdapterFile, target: Target, rank: int, stored: Tensor | None) -> float:
    """Without an alpha the scale is 1 in every tool. kohya's trainer reads an alpha of 0 in that way too."""
    config: Any = file.config
    try:
        if stored is not None:
            alpha = float(stored) or rank
        elif config:
            pattern = config.get("alpha_pattern") or {}
            # 8 is peft's default.
            alpha = float(pattern.get(get_pattern_key(pattern, target.name), config.get("lora_alpha", 8)))
        else:
            alpha = rank
        if not math.isfinite(alpha):
            raise ValueError(f"It is {alpha}")
    except (AttributeError, RuntimeError, TypeError, ValueError, re.error) as error:
        raise UserError(
            f"Cannot read the alpha of {target.name} in {file.path}. {summary(error)}. Save it again."
        ) from error
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
