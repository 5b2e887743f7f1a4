"""How each key of a DeepSpeed file is treated. Only those in `PASSED_ON` ever reach DeepSpeed.

An entry covers its key and all keys nested in it. The longest matching entry applies.
"""

from collections.abc import Callable
from operator import not_
from typing import Any

ZERO = "zero_optimization"


def _in_zero(entries: dict[str, Any]) -> dict[str, Any]:
    return {f"{ZERO}.{key}": value for key, value in entries.items()}


def _all(keys: str, value: Any) -> dict[str, Any]:
    return dict.fromkeys(keys.split(), value)


# tests/engine/test_deepspeed_keys.py trains with each of these, and compares the result with one process's.
PASSED_ON = {
    *_all("bf16.enabled communication_data_type", None),
    *_all("steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers", None),
    *_all("comms_logger csv_monitor tensorboard", None),
    *_in_zero(
        _all(
            """stage overlap_comm contiguous_gradients reduce_scatter reduce_bucket_size
            use_multi_rank_bucket_allreduce allgather_partitions allgather_bucket_size sub_group_size
            memory_efficient_linear stage3_prefetch_bucket_size stage3_param_persistence_threshold
            stage3_model_persistence_threshold stage3_max_live_parameters stage3_max_reuse_distance
            offload_optimizer.device offload_optimizer.pin_memory offload_param.device
            offload_param.pin_memory""",
            None,
        )
    ),
}

FROM_YAML = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "gradient_clipping",
)

# DeepSpeed takes these with and without the prefix `stage3_`.
STAGE_3_KEYS = (
    "prefetch_bucket_size",
    "param_persistence_threshold",
    "model_persistence_threshold",
    "max_live_parameters",
    "max_reuse_distance",
    "gather_16bit_weights_on_model_save",
    "module_granularity_threshold",
    "use_all_reduce_for_fetch_params",
    "allgather_sequential",
)
OLD_OFFLOAD_KEYS = {"cpu_offload": "offload_optimizer", "cpu_offload_param": "offload_param"}

# Each of these does nothing unless its `enabled` is true.
SWITCHED_SECTIONS = _all(
    """fp16 amp torch_autocast expert_parallel hybrid_engine autotuning data_efficiency flops_profiler wandb
    comet curriculum_learning progressive_layer_drop elasticity eigenvalue quantize_training nebula
    low_precision hifloat8""",
    None,
).keys()

_SPEED = "it only affects speed or memory, and has not been shown to keep the result"
_CHECKPOINTS = "moediff writes and reads checkpoints itself"
_OWN_GATHER = "moediff gathers each block's weights itself"
_UNUSED = "it is for a part of DeepSpeed that moediff does not use"

# These are left out with a warning, for the reason given.
SET_ASIDE: dict[str, str] = {
    **_all(
        """prescale_gradients gradient_predivide_factor disable_allgather disable_python_gc
        use_data_before_expert_parallelism seq_parallel_communication_data_type
        bf16.immediate_grad_update""",
        _SPEED,
    ),
    **_all("checkpoint datastates datastates_ckpt nebula", _CHECKPOINTS),
    **_all("aio pipeline vocabulary_size dataloader_drop_last autotuning flops_profiler", _UNUSED),
    **_all("hybrid_engine sparse_gradients graph_harvesting data_types.keep_in_fp32_modules", _UNUSED),
    **_all("wandb comet", "log.wandb_project and log.tensorboard in the YAML set the dashboards"),
    **_all("managed_gradient_accumulation", "moediff accumulates as the YAML says"),
    "bf16.check_grad_overflow": "moediff always skips a step whose gradient is not finite",
    "activation_checkpointing": "train.activation_checkpointing in the YAML sets it",
    "compile": "train.compile in the YAML compiles the blocks",
    "deterministic_mode": "moediff's kernels and seeds already give the same result in every run",
    **_in_zero(
        {
            "round_robin_gradients": "it only affects speed, and reorders the shards that moediff loads",
            "stage3_module_granularity_threshold": "it frees weights that a GPU may still be reading",
            "zero_quantized_nontrainable_weights": "frozen weights are loaded into their shards unquantized",
            **_all(
                "stage3_allgather_sequential stage3_use_all_reduce_for_fetch_params leaf_module", _OWN_GATHER
            ),
            **_all(
                """parameter_alignment retain_gpu_grad_partition_until_step cpu_offload_use_pin_memory
                offload_optimizer.fast_init offload_optimizer.cpuadam_cores_perc""",
                _SPEED,
            ),
            **_all(
                """load_from_fp32_weights elastic_checkpoint pipeline_loading_checkpoint
                stage3_gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save""",
                _CHECKPOINTS,
            ),
            **_all(
                """ignore_unused_parameters legacy_stage1 override_module_apply log_trace_cache_warnings
                enable_sanity_checks save_muon_momentum_buffer_in_memory mics_hierarchical_params_gather
                offload_optimizer.nvme_path offload_optimizer.buffer_count offload_optimizer.pipeline_read
                offload_optimizer.pipeline_write offload_param.nvme_path offload_param.buffer_count
                offload_param.buffer_size offload_param.max_in_cpu""",
                _UNUSED,
            ),
        }
    ),
}

_UNTESTED = "it has not been shown to give correct gradients with split experts. Remove it"
_NEEDS_FP32 = "checkpoints hold the optimizer's state in fp32. Remove it"
_NEEDED_BY_EXPERTS = "DeepSpeed needs it to be true for split experts. Remove it"
_NO_NVME = "checkpoints and the EMA need the state in memory. Use cpu"
_OTHER_RESULT = "it would change what the run learns, and moediff does not support it. Remove it"
_OWN_OPTIMIZER = "it brings an optimizer of its own, whose state moediff cannot save. Remove it"


def _other_than(*accepted: Any) -> Callable[[Any], bool]:
    return lambda value: value not in accepted


def _always(_: Any) -> bool:
    return True


# Whether a value is refused, and why. Other values of these keys are DeepSpeed's defaults, or are passed on.
REFUSED: dict[str, tuple[Callable[[Any], bool], str]] = {
    "optimizer": (bool, "the YAML's optimizer section sets the optimizer. Remove it"),
    "scheduler": (bool, "optimizer.schedule in the YAML sets the schedule. Remove it"),
    "fp16": (_always, "fp16 weights are not supported. Remove it, and set train.precision=fp16"),
    **_all("amp torch_autocast", (_always, "train.precision in the YAML sets autocast. Remove it")),
    "bfloat16": (bool, "that is an old spelling. Rename it to bf16"),
    "bf16.enabled": (lambda value: not isinstance(value, bool), "it should be true or false, without quotes"),
    **_all("bf16.bf16_master_weights_and_grads bf16.bf16_optimizer_states", (bool, _NEEDS_FP32)),
    "data_types.buffer_dtype": (_other_than("fp32"), "router thresholds need fp32. Remove it"),
    "data_types.param_dtype": (_other_than("fp32"), "bf16.enabled sets the weights' type. Remove it"),
    "data_types.grad_accum_dtype": (bool, "it selects an optimizer that cannot be checkpointed. Remove it"),
    "gradient_allreduce_op": (_other_than("mean"), "the result would depend on the ranks. Remove it"),
    "expert_parallel": (_always, "parallel.expert_parallel in the YAML splits the experts. Remove it"),
    "sequence_parallel_size": (_other_than(1), "parallel.sequence_parallel in the YAML sets it. Remove it"),
    "data_parallel_size": (bool, "the launcher sets the number of ranks. Remove it"),
    "tensor_parallel": (bool, _UNTESTED),
    **_all(
        """data_efficiency curriculum_learning progressive_layer_drop elasticity eigenvalue quantize_training
        compression_training sparse_attention weight_quantization quantization low_precision hifloat8""",
        (bool, _OTHER_RESULT),
    ),
    **_all("zero_allow_untested_optimizer zero_force_ds_cpu_optimizer", (lambda _: False, "")),
    **_in_zero(
        {
            "compute_grad_norm": (not_, "clipping and skipping need the norm. Remove it"),
            **_all("reduce_scatter contiguous_gradients", (not_, _NEEDED_BY_EXPERTS)),
            "zero_hpz_partition_size": (_other_than(0, 1), _UNTESTED),
            "mics_shard_size": (_other_than(-1), _UNTESTED),
            **_all("zero_quantized_gradients zero_quantized_weights zeropp_loco_param", (bool, _UNTESTED)),
            **_all("zenflow reflow", (_always, _OWN_OPTIMIZER)),
            "offload_optimizer.super_offload": (bool, _OWN_OPTIMIZER),
            "offload_optimizer.ratio": (_other_than(1), "partial offload is not supported"),
            **_all("offload_optimizer.device offload_param.device", (lambda to: to == "nvme", _NO_NVME)),
        }
    ),
}

KNOWN = {*PASSED_ON, *FROM_YAML, *SET_ASIDE, *REFUSED}


def entry_for(key: str) -> str | None:
    """The longest known key that is `key`, or a section that holds it."""
    parts = key.split(".")
    sections = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
    return next((section for section in sections if section in KNOWN), None)
