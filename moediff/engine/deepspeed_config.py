"""The DeepSpeed config of a run: a JSON file, completed from the YAML and the model."""

import difflib
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from operator import not_
from pathlib import Path
from typing import Any

from torch import nn

from moediff.config.layout import Layout
from moediff.config.schema import RunConfig
from moediff.config.section import flatten
from moediff.errors import UserError
from moediff.files import bundled_folder, find_settings_file, read_settings_text
from moediff.moe.experts import Experts

logger = logging.getLogger(__name__)

UNLIMITED = 10**15  # More parameters than any model has.
SMALLEST_BUCKET = 25 * 2**20 // 4  # Elements, as in torch's DDP. Stage 3 reduces block by block instead.
# Under autocast, these classes' weights and gradients travel in 16 bits. The routers' stay in fp32.
LOW_PRECISION_MODULES = (nn.Linear, nn.Conv2d, Experts)

_UNTESTED = "it has not been shown to give correct gradients with split experts. Remove it"
_NEEDS_FP32 = "checkpoints hold the optimizer's state in fp32. Remove it"
_NEEDED_BY_EXPERTS = "DeepSpeed needs it to be true for split experts. Remove it"
_NO_NVME = "checkpoints and the EMA need the state in memory. Use cpu"

# Dotted key or section → whether a value there is refused, and why.
_REFUSED: dict[str, tuple[Callable[[Any], bool], str]] = {
    "optimizer": (bool, "the YAML's optimizer section sets the optimizer. Remove it"),
    "scheduler": (bool, "optimizer.schedule in the YAML sets the schedule. Remove it"),
    "fp16.enabled": (bool, "fp16 weights are not supported. Remove it, and set train.precision=fp16"),
    "bfloat16": (bool, "that is an old spelling. Rename it to bf16"),
    "bf16.enabled": (
        lambda enabled: not isinstance(enabled, bool),
        "it should be true or false, without quotes",
    ),
    "bf16.bf16_master_weights_and_grads": (bool, _NEEDS_FP32),
    "bf16.bf16_optimizer_states": (bool, _NEEDS_FP32),
    "zero_optimization.compute_grad_norm": (not_, "clipping and skipping need the norm. Remove it"),
    "zero_optimization.reduce_scatter": (not_, _NEEDED_BY_EXPERTS),
    "zero_optimization.contiguous_gradients": (not_, _NEEDED_BY_EXPERTS),
    "torch_autocast.enabled": (bool, "train.precision in the YAML sets autocast. Remove it"),
    "data_types.buffer_dtype": (lambda dtype: dtype != "fp32", "router thresholds need fp32. Remove it"),
    "data_types.grad_accum_dtype": (bool, "it selects an optimizer that cannot be checkpointed. Remove it"),
    "expert_parallel.enabled": (bool, "parallel.expert_parallel in the YAML splits the experts. Remove it"),
    "sequence_parallel_size": (
        lambda size: size != 1,
        "parallel.sequence_parallel in the YAML sets it. Remove it",
    ),
    "tensor_parallel": (bool, _UNTESTED),
    "zero_optimization.zero_hpz_partition_size": (lambda size: size != 1, _UNTESTED),
    "zero_optimization.mics_shard_size": (lambda size: size != -1, _UNTESTED),
    "zero_optimization.zero_quantized_gradients": (bool, _UNTESTED),
    "zero_optimization.zero_quantized_weights": (bool, _UNTESTED),
    "zero_optimization.offload_optimizer.ratio": (
        lambda ratio: ratio != 1,
        "partial offload is not supported",
    ),
    "zero_optimization.offload_optimizer.device": (lambda device: device == "nvme", _NO_NVME),
    "zero_optimization.offload_param.device": (lambda device: device == "nvme", _NO_NVME),
}

_OWN_GATHER = "moediff gathers each block's weights itself"

# Keys of `zero_optimization` that are left out with a warning, and why.
_SET_ASIDE = {
    "stage3_module_granularity_threshold": "it frees gathered weights that a GPU may still be reading",
    "stage3_allgather_sequential": _OWN_GATHER,
    "stage3_use_all_reduce_for_fetch_params": _OWN_GATHER,
    "zero_quantized_nontrainable_weights": "frozen weights are loaded into their shards unquantized",
}


@dataclass(frozen=True)
class DeepSpeedFile:
    """A user's or a bundled JSON file that has passed our checks."""

    path: Path
    settings: dict[str, Any]

    @property
    def bf16_weights(self) -> bool:
        return bool(self.settings.get("bf16", {}).get("enabled"))


def read_deepspeed_file(config: RunConfig) -> DeepSpeedFile:
    stage, name = config.parallel.zero_stage, config.parallel.deepspeed_config
    path = (
        find_settings_file(name, "ds_configs", ".json")
        if name
        else bundled_folder("ds_configs") / f"zero{stage}.json"
    )
    file = DeepSpeedFile(path, _parse(path))

    for key, value in flatten(file.settings).items():
        for refused_key, (is_refused, reason) in _REFUSED.items():
            if f"{key}.".startswith(f"{refused_key}.") and is_refused(value):
                raise UserError(f"{path} sets {key}, but {reason}.")
    file_stage = file.settings.get("zero_optimization", {}).get("stage", stage)
    if file_stage not in range(4):
        raise UserError(f"{path}: zero_optimization.stage should be 0, 1, 2 or 3, but is {file_stage!r}.")
    if file_stage != stage:
        raise UserError(
            f"{path} is for ZeRO stage {file_stage}, but parallel.zero_stage is {stage}. "
            f"Set parallel.zero_stage={file_stage}, or use a file for stage {stage}."
        )
    for key, lowest_stage in (("offload_optimizer", 1), ("offload_param", 3)):
        if stage < lowest_stage and flatten(file.settings).get(f"zero_optimization.{key}.device") == "cpu":
            raise UserError(
                f"{path} sets {key}, which does nothing below ZeRO stage {lowest_stage}. Remove it."
            )
    if file.bf16_weights and stage == 0:
        raise UserError(
            f"{path} sets bf16.enabled, which at ZeRO stage 0 leaves the experts out of the gradient norm. "
            "Use stage 1, 2 or 3, or remove it and set train.precision=bf16."
        )
    if file.bf16_weights and config.train.precision not in ("auto", "bf16"):
        raise UserError(f"{path} sets bf16.enabled, so train.precision must be bf16 or auto.")
    return file


def complete_settings(
    file: DeepSpeedFile,
    config: RunConfig,
    layout: Layout,
    precision: str,
    block_parameters: int,
    keeps_gathered: bool = False,
    has_flat_weights: bool = False,
) -> dict[str, Any]:
    """What `deepspeed.initialize` gets. `block_parameters` is the size of this rank's largest block."""
    from_yaml = {
        "train_batch_size": layout.global_batch * layout.sequence,  # DeepSpeed counts every rank's samples.
        "train_micro_batch_size_per_gpu": layout.micro_batch,
        "gradient_accumulation_steps": layout.accumulation,
        "gradient_clipping": config.optimizer.max_grad_norm,
    }
    for key, value in from_yaml.items():
        if file.settings.get(key, value) != value:
            logger.warning("%s sets %s, which comes from the YAML alone. Using %s.", file.path, key, value)

    stage = config.parallel.zero_stage
    zero = zero_settings(file, stage, block_parameters, keeps_gathered, has_flat_weights)
    for key, reason in _SET_ASIDE.items():
        if zero.pop(key, None):
            logger.warning("%s sets %s, which is not used: %s.", file.path, key, reason)
    settings = {
        "timers": {"throughput": {"enabled": False}},  # They wait for the device twice a micro-batch.
        **file.settings,
        **from_yaml,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,  # SGD works element by element, so flat shards suit it.
        "zero_force_ds_cpu_optimizer": False,  # torch has a fused AdamW for CPUs that needs no compiler.
    }
    if stage == 0:
        settings["gradient_clipping"] = 0.0  # `Replicated.apply_step` clips.
    if file.bf16_weights:
        settings["bf16"] = {**file.settings["bf16"], "check_grad_overflow": True}
    if precision != "fp32":
        settings["torch_autocast"] = {
            "enabled": True,
            "dtype": {"bf16": "bfloat16", "fp16": "float16"}[precision],
            "lower_precision_safe_modules": [
                f"{kind.__module__}.{kind.__name__}" for kind in LOW_PRECISION_MODULES
            ],
        }
    return settings


def zero_settings(
    file: DeepSpeedFile,
    stage: int,
    block_parameters: int,
    keeps_gathered: bool,
    has_flat_weights: bool = False,
) -> dict[str, Any]:
    """The file's `zero_optimization` section, over our defaults."""
    # DeepSpeed's defaults allocate buffers larger than most models, and keep all weights gathered.
    zero = {"stage": stage, "reduce_bucket_size": max(2 * block_parameters, SMALLEST_BUCKET * (stage < 3))}
    if stage == 3:
        zero |= {
            "stage3_prefetch_bucket_size": block_parameters,
            "stage3_max_live_parameters": UNLIMITED if keeps_gathered else 2 * block_parameters,
            "stage3_max_reuse_distance": UNLIMITED if keeps_gathered else 0,
            "stage3_param_persistence_threshold": 0,
        }
    if stage == 3 and has_flat_weights:
        # Flat weights need neither DeepSpeed's slower `F.linear` nor a copy of their gradient in a bucket.
        zero |= {"memory_efficient_linear": False, "contiguous_gradients": False}
    return zero | file.settings.get("zero_optimization", {})


def _parse(path: Path) -> dict[str, Any]:
    def without_auto(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise UserError(f"{path} sets {repeated[0]} twice. Keep one.")
        # Files written for Hugging Face's Trainer leave values to the caller in this way.
        return {key: value for key, value in pairs if value not in ("auto", None)}

    try:
        settings = json.loads(read_settings_text(path), object_pairs_hook=without_auto)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}, is not valid JSON: {error.msg}.") from None
    if not isinstance(settings, dict):
        raise UserError(f"{path} should hold one JSON object.")
    for section in ("zero_optimization", "bf16"):
        # DeepSpeed passes over top-level keys that it does not know.
        if misspelt := difflib.get_close_matches(section, settings.keys() - {section}, cutoff=0.85):
            raise UserError(f"{path}: unknown key {misspelt[0]}. Did you mean {section}?")
        if not isinstance(settings.get(section, {}), dict):
            raise UserError(f"{path}: {section} should be a JSON object.")
    return settings
