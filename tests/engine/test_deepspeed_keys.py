"""Every key of a DeepSpeed file trains as one process does, is set aside with a note, or is refused."""

import json
import math
import re
from unittest.mock import patch

import pytest

from moediff.config.section import flatten
from moediff.engine.zero import deepspeed_keys as keys
from moediff.engine.zero.deepspeed_file import read_deepspeed_file
from moediff.errors import UserError
from tests.support.plain import assert_same_updates, train_plainly
from tests.support.ranks import run_on_ranks
from tests.support.runs import RandomWeightsRecipe, finish, run_recipe, tiny_config

OFFLOAD = {"device": "cpu", "pin_memory": False}
LOGGING = {
    **dict.fromkeys(["wall_clock_breakdown", "memory_breakdown", "dump_state"], True),
    "steps_per_print": 1,
    "log_level": "warning",
    "timers": {"throughput": {"enabled": True}},
    "comms_logger": {"enabled": True},
    "csv_monitor": {"enabled": True, "output_path": "FOLDER"},
    "tensorboard": {"enabled": True, "output_path": "FOLDER"},
    "communication_data_type": "fp32",
    "bf16": {"enabled": False},
}
SMALL_BUCKETS = {
    **dict.fromkeys(["overlap_comm", "use_multi_rank_bucket_allreduce", "allgather_partitions"], False),
    **dict.fromkeys(["contiguous_gradients", "reduce_scatter"], True),
    "reduce_bucket_size": 500,
    "allgather_bucket_size": 500,
}
SMALL_GATHERS = {
    "sub_group_size": 1000,
    "memory_efficient_linear": True,
    "stage3_prefetch_bucket_size": 0,
    "stage3_max_live_parameters": 0,
    "stage3_max_reuse_distance": 0,
    "stage3_param_persistence_threshold": 100,
    "stage3_model_persistence_threshold": 300,
}
LARGE_GATHERS = {key: 10**7 for key, value in SMALL_GATHERS.items() if value is not True}
FILES = {
    "logging-0": (0, {}, LOGGING),
    "logging-3": (3, {}, LOGGING),
    "buckets-1": (1, SMALL_BUCKETS, {}),
    "buckets-2": (2, SMALL_BUCKETS, LOGGING),
    "offload-2": (2, {"offload_optimizer": OFFLOAD, "overlap_comm": True}, {}),
    "small-3": (3, SMALL_BUCKETS | SMALL_GATHERS, {}),
    "large-3": (3, LARGE_GATHERS, {}),
    "offload-3": (3, {"offload_optimizer": OFFLOAD, "offload_param": OFFLOAD} | SMALL_GATHERS, {}),
    "old-offload-2": (2, {"cpu_offload": True}, {}),
    "set-aside-2": (2, {"round_robin_gradients": True}, {"prescale_gradients": True}),
}


def content(name):
    stage, zero, others = FILES[name]
    return others | {"zero_optimization": {"stage": stage, **zero}}


def recipe_for(run, *overrides):
    batch = "train.routing_group_size=4", "train.micro_batch_size=4", "optimizer.max_grad_norm=1"
    return RandomWeightsRecipe.from_config(tiny_config(run, "promoe_tc", "model.depth=2", *batch, *overrides))


def train_all(cluster, folder):
    for name, (stage, *_) in FILES.items():
        file = folder / f"{name}-{cluster.rank}.json"
        file.write_text(json.dumps(content(name)).replace("FOLDER", str(folder)))
        for size in 1, 2:
            layout = f"parallel.zero_stage={stage}", f"parallel.expert_parallel={size}"
            recipe = recipe_for(folder / f"{name}-ep{size}", *layout, f"parallel.deepspeed_config={file}")
            run_recipe(recipe, cluster)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    run_on_ranks(train_all, 2, folder, timeout=240)
    return folder, train_plainly(recipe_for("unused"), group=4)


@pytest.mark.thorough
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("name", FILES)
def test_two_ranks_match_one_process(trained, name, size):
    folder, baseline = trained
    assert_same_updates(folder / f"{name}-ep{size}", baseline)


def test_those_files_have_every_key_that_is_passed_on():
    assert {keys.entry_for(key) for name in FILES for key in flatten(content(name))} >= keys.PASSED_ON


def test_every_key_of_deepspeeds_schema_is_sorted():
    from deepspeed.runtime import config, precision_config
    from deepspeed.runtime.zero import config as zero
    from deepspeed.runtime.zero import offload_config as offload

    sections = {
        "zero_optimization": zero.DeepSpeedZeroConfig,
        "zero_optimization.offload_param": offload.DeepSpeedZeroOffloadParamConfig,
        "zero_optimization.offload_optimizer": offload.DeepSpeedZeroOffloadOptimizerConfig,
        "bf16": precision_config.DeepSpeedBF16Config,
    }
    found = {
        f"{prefix}.{field.alias or name}"
        for prefix, schema in sections.items()
        for name, field in schema.model_fields.items()
        if name not in keys.OLD_OFFLOAD_KEYS
    }

    class Watched(dict):
        def get(self, key, default=None):
            found.add(key)
            return super().get(key, default)

        def __contains__(self, key):
            found.add(key)
            return super().__contains__(key)

    config.DeepSpeedConfig(Watched(train_batch_size=1))
    assert "prescale_gradients" in found
    assert {key for key in found - {*sections, "data_types"} if keys.entry_for(key) is None} == set()


def read(tmp_path, text, *overrides):
    (path := tmp_path / "deepspeed.json").write_text(text if isinstance(text, str) else json.dumps(text))
    return read_deepspeed_file(
        tiny_config("unused", "dense", f"parallel.deepspeed_config={path}", *overrides)
    )


@pytest.mark.parametrize("key", sorted(keys.SET_ASIDE))
def test_a_key_that_is_set_aside_is_named_and_never_reaches_deepspeed(tmp_path, key):
    written = {"enabled": True} if key in keys.SWITCHED_SECTIONS else True
    for part in reversed(key.split(".")):
        written = {part: written}
    file = read(tmp_path, written)
    assert file.settings == {}
    assert f"sets {key.removeprefix('zero_optimization.')}, which is not used" in file.notes[0]


def test_hjson_and_deepspeeds_other_spellings_give_the_clean_files_settings(tmp_path):
    typed = """// For two nodes.
    {
      zero_optimization: {
        "stage": 3,  # The weights too.
        max_live_parameters: 1e9
        /* As before version 0.4: */ "cpu_offload": true,
      },
      "amp": {"enabled": "auto", "opt_level": "auto"}, "fp16": {"enabled": false, "loss_scale": 0},
    }"""
    file = read(tmp_path, typed)
    zero = {"stage": 3, "stage3_max_live_parameters": 10**9, "offload_optimizer": {"device": "cpu"}}
    assert (file.settings, file.notes) == ({"zero_optimization": zero}, [])
    assert read(tmp_path, '{"zero_optimization": true}', "parallel.zero_stage=1").settings == {
        "zero_optimization": {"stage": 1}
    }
    assert read(tmp_path, '{"steps_per_print": Infinity, "bf16": {}}').settings == {
        "steps_per_print": math.inf
    }
    assert "_comment, which is not used" in read(tmp_path, {"_comment": "ours"}).notes[0]


def test_sections_that_are_left_to_the_caller_come_from_the_yaml(tmp_path):
    template = {
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": [0.9, 0.999], "torch_adam": True}},
        "scheduler": {
            "type": "WarmupDecayLR",
            "params": {"warmup_max_lr": "auto", "total_num_steps": 3, "last_batch_iteration": -1},
        },
    }
    file = read(tmp_path, template, "optimizer.name=adamw")
    assert file.settings == {}
    assert "(AdamW) to the YAML, where optimizer.name is adamw" in file.notes[0]
    assert "(WarmupDecayLR) to the YAML, where optimizer.schedule is constant" in file.notes[1]
    with pytest.raises(UserError, match=re.escape("optimizer.params.betas to [0.9, 0.999]")):
        read(tmp_path, template, "optimizer.name=adamw", "optimizer.betas=[0.9,0.95]")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ({"gradient_allreduce_op": "sum"}, "would depend on the ranks"),
        ({"amp": {"enabled": True}}, "sets amp.enabled"),
        ({"data_efficiency": {"enabled": True}}, "would change what the run learns"),
        ({"zero_optimization": {"zenflow": {}}}, "an optimizer of its own"),
        ({"zero_optimization": {"overlap_com": True}}, "Did you mean zero_optimization.overlap_comm?"),
        ({"zero_optimization": {"stage": {"a": 1}}}, "should be 0, 1, 2 or 3"),
        ('{"a":' * 40 + "1" + "}" * 40, "32 levels deep"),
        ("[" * 100_000, "is not valid JSON"),
        ('{"a": 1 /* never closed', "is not valid JSON"),
        ("", "one JSON object"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_refusals(tmp_path, text, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read(tmp_path, text)


def pass_on_round_robin():
    patch.object(keys, "PASSED_ON", {*keys.PASSED_ON, "zero_optimization.round_robin_gradients"}).start()


def test_the_check_at_the_start_catches_shards_that_deepspeed_has_reordered(tmp_path):
    (file := tmp_path / "zero2.json").write_text(json.dumps(content("set-aside-2")))
    layout = "parallel.zero_stage=2", "parallel.expert_parallel=1", f"parallel.deepspeed_config={file}"
    assert "would not compute with the" in finish(
        tmp_path / "run", *layout, prepare=pass_on_round_robin, exits=2
    )
    assert not (tmp_path / "run/checkpoints").exists()
