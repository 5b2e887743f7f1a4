import re

import pytest

from moediff.engine.plan import plan_run
from moediff.engine.zero.deepspeed_config import complete_settings
from moediff.errors import UserError
from moediff.files import bundled_folder
from tests.support.runs import tiny_config


def settings_from(tmp_path, text, *overrides):
    path = tmp_path / "deepspeed.json"
    path.write_text(text, encoding="utf-8-sig")
    config = tiny_config("unused", "promoe_tc", f"parallel.deepspeed_config={path}", *overrides)
    plan = plan_run(config, config.model.moe, ranks=2)
    return complete_settings(plan.deepspeed_file, config, plan.layout, plan.precision, block_parameters=100)


@pytest.mark.parametrize(
    "path", sorted(bundled_folder("ds_configs").glob("*.json")), ids=lambda path: path.stem
)
def test_bundled_files_are_for_the_stage_in_their_name(tmp_path, path):
    stage = int(path.stem[4])
    assert (
        settings_from(tmp_path, path.read_text(), f"parallel.zero_stage={stage}")["zero_optimization"][
            "stage"
        ]
        == stage
    )


def test_batch_and_clipping_come_from_the_yaml_alone(tmp_path, caplog):
    text = """{"gradient_clipping": 1.0, "train_batch_size": "auto", "fp16": {"enabled": "auto"},
               "zero_optimization": {"reduce_bucket_size": 7, "stage3_prefetch_bucket_size": "auto"}}"""
    settings = settings_from(tmp_path, text)

    assert (settings["gradient_clipping"], settings["train_batch_size"]) == (0, 16)
    assert settings["zero_optimization"]["reduce_bucket_size"] == 7
    assert settings["zero_optimization"]["stage3_prefetch_bucket_size"] == 100
    assert len(caplog.messages) == 1
    assert "sets gradient_clipping" in caplog.text


def test_a_key_that_would_spoil_the_gathers_is_set_aside_with_a_warning(tmp_path, caplog):
    settings = settings_from(tmp_path, '{"zero_optimization": {"stage3_module_granularity_threshold": 9}}')
    assert "stage3_module_granularity_threshold" not in settings["zero_optimization"]
    assert "sets stage3_module_granularity_threshold, which is not used" in caplog.text


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ('{"zero_optimization": {"stage": 2}}', [], "Set parallel.zero_stage=2"),
        ('{"zero_optimization": {"zero_hpz_partition_size": 2}}', [], "zero_hpz_partition_size"),
        ('{"zero_optimization": {"zero_quantized_gradients": true}}', [], "zero_quantized_gradients"),
        ('{"zero_optimization": {"offload_param": {"device": "nvme"}}}', [], "Use cpu"),
        ('{"zero_optimization": {"stage": "3"}}', [], "should be 0, 1, 2 or 3, but is '3'"),
        ('{"zero_optimisation": {}}', [], "Did you mean zero_optimization?"),
        ('{"bf16": {"enabled": "false"}}', [], "without quotes"),
        ('{"zero_optimization": {"reduce_scatter": false}}', [], "needs it to be true"),
        (
            '{"zero_optimization": {"offload_param": {"device": "cpu"}}}',
            ["parallel.zero_stage=2"],
            "below ZeRO stage 3",
        ),
        ('{"optimizer": {"type": "Adam"}}', [], "the YAML's optimizer section"),
        ('{"fp16": {"enabled": true}}', [], "train.precision=fp16"),
        ('{"bf16": {"enabled": true}}', ["parallel.zero_stage=0"], "Use stage 1, 2 or 3"),
        ('{"bfloat16": {"enabled": true}}', [], "Rename it to bf16"),
        ('{"bf16": {"enabled": true}}', [], "must be bf16 or auto"),
        ('{"bf16": true}', [], "bf16 should be a JSON object"),
        ('{"bf16": {}, "bf16": {}}', [], "sets bf16 twice"),
        ('{\n"bf16": {\n}', [], "is not valid JSON"),
        ("[]", [], "one JSON object"),
    ],
)
def test_refusals(tmp_path, text, overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        settings_from(tmp_path, text, *overrides)
