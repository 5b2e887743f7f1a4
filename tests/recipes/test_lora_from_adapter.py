"""`init_from` an adapter that peft, diffusers or moediff wrote: step 0 computes what the adapter does."""

import json
import shutil
from unittest.mock import patch

import diffusers
import peft
import pytest
import torch
from diffusers.utils import convert_state_dict_to_diffusers
from safetensors.torch import load_file, save_file

import moediff
from moediff.cli.main import main
from moediff.errors import UserError
from moediff.inference.loading import open_model
from moediff.recipes.registry import load_recipe_config
from moediff.tools.plan.from_config import workload_from_config
from tests.support.adapters import (
    assert_adapted,
    assert_same,
    bare_config,
    bare_recipe,
    export,
    output,
    save_lora_run,
)
from tests.support.hub import publish, serving
from tests.support.lora import save_dit
from tests.support.plain import filled
from tests.support.ranks import start_training
from tests.support.runs import assert_same_run
from tests.support.text import save_captioned_folder, save_tiny_pixart, save_tiny_sd, save_tiny_sdxl

MIXED = {"rank_pattern": {"to_v": 2, "conv1": 6}, "alpha_pattern": {"attn2.to_q": 1, "conv1": 9}}
Q = "lora_unet_mid_block_attentions_0_transformer_blocks_0_attn1_to_q"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("adapters")
    save_captioned_folder(home / "images", 4)
    save_tiny_sd(home / "sd")
    save_tiny_pixart(home / "pixart", num_layers=1)
    return home


def lora_config(**options):
    torch.manual_seed(1)
    usual = {"r": 4, "lora_alpha": 6, "target_modules": ["to_q", "to_v", "to_out.0", "conv1"]}
    return peft.LoraConfig(**usual | options, init_lora_weights=False)


def save_with_peft(home, folder, base="sd", **options):
    """The adapted model's output."""
    model = peft.get_peft_model(moediff.load_model(home / base), lora_config(**options))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "magnitude" in name:
                weight.mul_(1 + torch.rand_like(weight) / 5)
    model.save_pretrained(folder)
    return output(model)


def first_model(recipe):
    return filled(recipe.build_model(), recipe.initial_weights())


def started(home, adapter, *overrides, base="sd"):
    return bare_recipe(home, f"init_from={adapter}", f"base.path={home / base}", *overrides)


def assert_starts_as(recipe, wanted):
    assert_adapted(output(first_model(recipe)), wanted, output(recipe.base.load()))


def kohya_layer(name, rank, alpha, inputs, outputs, kernel=()):
    return {
        f"{name}.lora_down.weight": torch.randn(rank, inputs, *kernel).half() / 3,
        f"{name}.lora_up.weight": torch.randn(outputs, rank, *[1] * len(kernel)).half() / 3,
        f"{name}.alpha": torch.tensor(alpha).half(),
    }


def diffusers_output(base, source, **options):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(base)
    pipeline.load_lora_weights(source, **options)
    return output(pipeline.unet.float())


@pytest.mark.parametrize("options", [{}, MIXED, MIXED | {"use_rslora": True}, MIXED | {"use_dora": True}])
def test_pefts_folder(home, tmp_path, options):
    wanted = save_with_peft(home, tmp_path, **options)
    recipe = started(home, tmp_path)
    assert_starts_as(recipe, wanted)
    assert set(recipe.config.lora.targets) == {"to_q", "to_v", "to_out.0", "conv1"}
    if not options:
        assert (recipe.config.lora.rank, recipe.config.lora.alpha) == (4, 6)
        assert_starts_as(started(home, tmp_path / "adapter_model.safetensors"), wanted)
        assert_same(output(moediff.load_model(tmp_path, base=home / "sd")), wanted)


def test_given_keys_change_the_adapters_form_and_not_its_output(home, tmp_path):
    wanted = save_with_peft(home, tmp_path, "pixart")
    keys = "lora.rank=7", "lora.alpha=2", "lora.rslora=true", "lora.dora=true", "lora.targets=null"
    recipe = started(home, tmp_path, *keys, base="pixart")
    assert (recipe.config.lora.rank, recipe.config.lora.alpha, recipe.config.lora.targets) == (7, 2, None)
    assert_starts_as(recipe, wanted)
    a = first_model(recipe).transformer_blocks[0].attn1.to_q.lora_A.default.weight
    assert a.any(dim=1).all()  # A rank with zeros in both factors would never learn.


def test_the_defaults_of_lcm_lora_yield_to_the_adapter(home, tmp_path):
    wanted = save_with_peft(home, tmp_path, "pixart")
    for keys in [], ["lora.alpha=6"]:
        recipe = started(home, tmp_path, "recipe=lcm_lora", *keys, base="pixart")
        assert (recipe.config.lora.rank, recipe.config.lora.init) == (4, "kaiming")
        assert_starts_as(recipe, wanted)


@pytest.mark.parametrize(
    "style",
    [
        "metadata",
        "bare",
        *(pytest.param(each, marks=pytest.mark.thorough) for each in ("old names", "pickle", "model")),
    ],
)
def test_diffusers_file(home, tmp_path, style):
    unet, config = moediff.load_model(home / "sd"), lora_config(**MIXED)
    unet.add_adapter(config)
    if style == "model":
        unet.save_lora_adapter(tmp_path)
        return assert_starts_as(started(home, tmp_path), output(unet))
    state = peft.get_peft_model_state_dict(unet)
    diffusers.StableDiffusionPipeline.save_lora_weights(
        tmp_path,
        convert_state_dict_to_diffusers(state) if style == "old names" else state,
        unet_lora_adapter_metadata=config.to_dict() if style == "metadata" else None,
        safe_serialization=style != "pickle",
    )
    return assert_starts_as(started(home, tmp_path), diffusers_output(home / "sd", tmp_path))


def test_kohyas_file_in_fp16_with_ranks_and_alphas_by_layer_and_a_text_encoder(home, tmp_path):
    torch.manual_seed(0)
    layers = {"mid_block.attentions.0.transformer_blocks.0.attn1.to_q": (4, 1.0, 16, 16)}
    layers["up_blocks.1.resnets.1.conv2"] = 2, 3.0, 8, 8, (3, 3)
    state, tensors = (model := moediff.load_model(home / "sd")).state_dict(), {}
    for name, shape in layers.items():
        layer = kohya_layer(f"lora_unet_{name.replace('.', '_')}", *shape)
        down, up, alpha = (each.float() for each in layer.values())
        weight = state[f"{name}.weight"]
        weight += (up.flatten(1) @ down.flatten(1)).view_as(weight) * alpha / len(down)
        tensors |= layer
    tensors |= kohya_layer("lora_te_text_model_encoder_layers_0_mlp_fc1", 2, 1.0, 16, 16)
    save_file(tensors, tmp_path / "style.safetensors")
    with patch("moediff.convert.lora.reading.logger") as logger:
        assert_starts_as(started(home, tmp_path / "style.safetensors"), output(model))
    (warning,) = logger.warning.call_args_list
    assert "these 3 tensors are left out" in warning.args[0] % warning.args[1:]


def test_kohyas_file_with_ldm_names(home, tmp_path):
    base = save_tiny_sdxl(home / "sdxl")
    layers = {
        "input_blocks_3_1_transformer_blocks_0_attn2_to_k": (32, 16),
        "input_blocks_2_0_op": (8, 8, (3, 3)),
        "middle_block_2_in_layers_2": (16, 16, (3, 3)),
        "output_blocks_1_2_conv": (16, 16, (3, 3)),
        "output_blocks_3_0_skip_connection": (16, 8, (1, 1)),
    }
    tensors = {}
    for name, shape in layers.items():
        tensors |= kohya_layer(f"lora_unet_{name}", 2, 1.0, *shape)
    save_file(tensors, tmp_path / "style.safetensors")
    assert_starts_as(started(home, tmp_path, base="sdxl"), diffusers_output(base, tmp_path))


def test_lycoris_dora_along_the_outputs(home, tmp_path):
    wanted = save_with_peft(home, tmp_path / "peft", use_dora=True)
    ends = {"lora_A.weight": "lora_down.weight", "lora_B.weight": "lora_up.weight"}
    tensors = {}
    for key, values in load_file(tmp_path / "peft/adapter_model.safetensors").items():
        layer, _, end = key.removeprefix("base_model.model.").partition(".lora_")
        name = f"lora_unet_{layer.replace('.', '_')}"
        shaped = values.view(-1, 1) if end == "magnitude_vector" else values
        tensors |= {
            f"{name}.{ends.get(f'lora_{end}', 'dora_scale')}": shaped,
            f"{name}.alpha": torch.tensor(6),
        }
    save_file(tensors, tmp_path / "dora.safetensors")
    assert_starts_as(started(home, tmp_path / "dora.safetensors"), wanted)


@pytest.mark.parametrize("targets", ["null", "[experts.down_weight]"])
def test_our_runs_and_exports_with_experts(home, tmp_path, targets):
    base = save_dit(tmp_path / "base", "promoe_tc")
    run = save_lora_run(
        home, tmp_path / "run", base, "lora.rslora=true", f"lora.targets={targets}", text=False
    )
    first, adapter = moediff.load_model(run), export(run, tmp_path / "peft", "--format", "peft")
    for keys in [f"init_from={adapter}"], [f"init_from={run}", f"base.path={base}"]:
        recipe = bare_recipe(home, *keys, text=False)
        lora = recipe.config.lora
        assert (lora.rank, lora.alpha, lora.rslora, recipe.config.base.path) == (3, 5, True, str(base))
        assert_same(output(first_model(recipe)), output(first))
    assert open_model(adapter).checksum == open_model(run).checksum != open_model(base).checksum
    # Alone, a run still stands for its merged model.
    alone = bare_recipe(home, f"init_from={run}", text=False).config
    assert (alone.init_from, alone.base.checksum) == (None, open_model(run).checksum)


def test_our_other_files_name_their_base_and_another_one_gets_a_warning(home, tmp_path):
    run = save_lora_run(home, tmp_path / "run", home / "pixart")
    files = [
        export(run, tmp_path / "kohya", "--format", "kohya") / "kohya_lora.safetensors",
        export(run, tmp_path / "peft", "--format", "peft") / "pytorch_lora_weights.safetensors",
    ]
    with patch("moediff.inference.stored_adapter.logger") as logger:
        for file in files:
            assert_starts_as(bare_recipe(home, f"init_from={file}"), output(moediff.load_model(run)))
        logger.warning.assert_not_called()
        started(home, files[0], base=save_tiny_pixart(tmp_path / "other", seed=1, num_layers=1))
    assert "other weights" in logger.warning.call_args.args[0]


def test_a_hub_name_whose_card_names_the_base(home, tmp_path, monkeypatch):
    """The Hub is a local server."""
    (upload := tmp_path / "upload").mkdir()
    save_file(kohya_layer(Q, 2, 8.0, 16, 16), upload / "style.safetensors")
    (upload / "README.md").write_text("---\nbase_model: lab/base\n---\n")
    (upload / "preview.png").write_bytes(b"unneeded")
    style, base = (
        publish(upload, tmp_path / "hub", "lab/style"),
        publish(home / "sd", tmp_path / "hub", "lab/base"),
    )
    with serving(tmp_path / "hub", tmp_path / "cache", monkeypatch) as server:
        recipe = bare_recipe(home, "init_from=lab/style")
        assert (recipe.config.init_from, recipe.config.base.path) == (style, base)
        assert_starts_as(recipe, wanted := diffusers_output(home / "sd", upload))
        assert_same(output(moediff.load_model("lab/style")), wanted)
    assert "preview.png" not in server.downloads


def test_a_plan_counts_the_adapters_parameters(home, tmp_path):
    save_with_peft(home, tmp_path, "pixart")
    config = load_recipe_config(
        *bare_config(home, f"init_from={tmp_path}", f"base.path={home / 'pixart'}"), print
    )
    trained = (each for each in workload_from_config(config).model.parameters() if each.requires_grad)
    stored = load_file(tmp_path / "adapter_model.safetensors").values()
    assert sum(each.numel() for each in trained) == sum(each.numel() for each in stored)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{Q}.hada_w1_a": torch.ones(2, 2)}, "is a LoHa adapter"),
        ({f"{Q}.lokr_w1": torch.ones(2, 2)}, "is a LoKr adapter"),
        ({f"{Q}.lora_mid.weight": torch.ones(2, 2)}, "Tucker"),
        ({f"{Q}.dora_scale": torch.ones(1, 16)}, "one for each of its 16 outputs"),
        ({f"{Q}.lora_up.bias": torch.ones(16)}, "lora_up.bias, which is no factor"),
        ({f"{Q}.lora_up.weight": None}, "lacks one of the two factors"),
        ({f"{Q}.lora_up.weight": torch.ones(32, 2)}, r"shapes \[2, 16\] and \[32, 2\]"),
        ({f"{Q}.lora_up.weight": torch.full((16, 2), torch.inf)}, "not finite"),
        ({f"{Q}.alpha": torch.ones(2)}, "Cannot read the alpha"),
        (kohya_layer("lora_unet_double_blocks_0", 2, 1.0, 4, 4), "such as lora_unet_double_blocks_0"),
        (kohya_layer("lora_unet_middle_block_1_transformer_blocks_0_attn1_to_q", 2, 1.0, 16, 16), "twice"),
    ],
)
def test_a_file_that_cannot_be_trained_is_refused(home, tmp_path, changes, message):
    tensors = kohya_layer(Q, 2, 1.0, 16, 16) | changes
    save_file(
        {key: each for key, each in tensors.items() if each is not None}, tmp_path / "style.safetensors"
    )
    with pytest.raises(UserError, match=message):
        started(home, tmp_path)


@pytest.mark.parametrize(
    ("changes", "override", "message"),
    [
        ({}, "lora.rank=3", r"Set lora\.rank=4 or more"),
        ({}, "lora.targets=[to_q]", r"set lora\.targets=\[to_q,to_v,to_out\.0\]"),
        ({}, "lora.dora=false", "is a DoRA"),
        ({}, "recipe=lcm", "both name the base"),
        ({"init_lora_weights": "pissa"}, "seed=0", "initialised by pissa"),
        ({"peft_type": "ADALORA"}, "seed=0", "is peft's ADALORA"),
        ({"use_qalora": True}, "seed=0", "use_qalora"),
    ],
)
def test_settings_that_would_change_the_adapter_are_refused(home, tmp_path, changes, override, message):
    save_with_peft(home, tmp_path, "pixart", use_dora=True)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(UserError, match=message):
        started(home, tmp_path, override, base="pixart")


def test_missing_and_ambiguous_files_are_refused(home, tmp_path):
    save_with_peft(home, tmp_path, "pixart")
    with pytest.raises(UserError, match="does not name its base"):
        bare_recipe(home, f"init_from={tmp_path}")
    with pytest.raises(UserError, match="typo does not exist"):
        started(home, tmp_path / "typo")
    (tmp_path / "adapter_config.json").unlink()
    with pytest.raises(UserError, match="its alpha is unknown"):
        started(home, tmp_path)
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "one.safetensors")
    (tmp_path / "two.safetensors").write_bytes(b"cut short")
    with pytest.raises(UserError, match=r"one\.safetensors or two\.safetensors"):
        started(home, tmp_path)
    with pytest.raises(UserError, match=r"Cannot read .*two\.safetensors"):
        started(home, tmp_path / "two.safetensors")


def test_a_distilled_adapter_keeps_its_sampler_and_is_not_denoised(home, tmp_path):
    run = save_lora_run(home, tmp_path / "run", home / "pixart", "recipe=lcm_lora")
    adapter = export(run, tmp_path / "peft", "--format", "peft")
    assert open_model(adapter).usage.sample == open_model(run).usage.sample
    with pytest.raises(UserError, match="set recipe=lcm_lora"):
        started(home, adapter, base="pixart")


@pytest.mark.thorough
def test_such_a_run_resumes_without_the_adapter_and_is_sampled_and_exported(home, tmp_path):
    base = save_dit(tmp_path / "base", "promoe_tc")
    adapter = export(
        save_lora_run(home, tmp_path / "first", base, text=False), tmp_path / "in", "--format", "peft"
    )

    def train(name, steps, *more):
        keys = f"init_from={adapter}", f"output_dir={tmp_path / name}", f"train.steps={steps}", "log.every=1"
        layout = "train.global_batch_size=4", "train.routing_group_size=2", "parallel.expert_parallel=2"
        config, overrides = bare_config(home, *keys, *layout, *more, text=False)
        with start_training(2, tmp_path, ["--config", config, *overrides]) as job:
            job.expect(0, 0)
        return tmp_path / name

    assert_same(
        output(moediff.load_model(train("still", 1, "optimizer.lr=0"))), output(moediff.load_model(adapter))
    )
    whole = train("whole", 2)
    train("resumed", 1)
    assert main(["sample", str(adapter), "--out", str(tmp_path / "before"), "--num", "2"]) == 0
    shutil.rmtree(adapter)
    assert_same_run(resumed := train("resumed", 2), whole)
    assert main(["sample", str(resumed), "--out", str(tmp_path / "after"), "--num", "2"]) == 0
    again = export(resumed, tmp_path / "out", "--format", "peft")
    assert open_model(again).checksum == open_model(resumed).checksum
