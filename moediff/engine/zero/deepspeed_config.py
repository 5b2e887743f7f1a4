"""The DeepSpeed config of a run: a JSON file, completed from the YAML and the model."""

import logging
from typing import Any

from moediff.config.layout import Layout
from moediff.config.schema import RunConfig
from moediff.engine.zero.deepspeed_file import DeepSpeedFile
from moediff.models.matmul_weights import LOW_PRECISION_MODULES

logger = logging.getLogger(__name__)

UNLIMITED = 10**15  # More parameters than any model has.
# 25 MiB of fp32 elements, as in torch's DDP. Stage 3 reduces block by block instead.
SMALLEST_BUCKET = 25 * 2**20 // 4


def complete_settings(
    file: DeepSpeedFile,
    config: RunConfig,
    layout: Layout,
    precision: str,
    block_parameters: int,
    keeps_gathered: bool = False,
    has_flat_weights: bool = False,
) -> dict[str, Any]:
    """The config for `deepspeed.initialize`. `block_parameters` is the size of this rank's largest block."""
    from_yaml = {
        "train_batch_size": layout.global_batch * layout.sequence,  # DeepSpeed counts every rank's samples.
        "train_micro_batch_size_per_gpu": layout.micro_batch,
        "gradient_accumulation_steps": layout.accumulation,
        "gradient_clipping": config.optimizer.max_grad_norm,
    }
    stage = config.parallel.zero_stage
    zero = zero_settings(file, stage, block_parameters, keeps_gathered, has_flat_weights)
    for note in file.notes:
        logger.warning("%s", note)
    for key, value in from_yaml.items():
        if file.settings.get(key, value) != value:
            logger.warning("%s sets %s, which comes from the YAML alone. Using %s.", file.path, key, value)

    settings = {
        # These timers would synchronise the device twice per micro-batch.
        "timers": {"throughput": {"enabled": False}},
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
    """The file's `zero_optimization` section, with our defaults for the keys that it omits."""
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
