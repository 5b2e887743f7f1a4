"""Exported adapters in diffusers' loaders, and under the names that ComfyUI looks for."""

import diffusers
import pytest
import torch
from diffusers.loaders import PeftAdapterMixin
from peft import PeftModel
from safetensors.torch import load_file

import moediff
from moediff.cli.main import main
from moediff.convert.lora.names import kohya_names
from moediff.families.registry import built_in_network
from tests.support.adapters import assert_adapted, export, output, save_lora_run
from tests.support.lora import save_dit
from tests.support.text import save_captioned_folder, save_tiny_pixart, save_tiny_sd, save_tiny_sdxl

BASES = {"sd": save_tiny_sd, "sdxl": save_tiny_sdxl, "pixart": save_tiny_pixart}
KINDS = {
    "plain": [],
    "rslora": ["lora.rslora=true"],
    "dora": ["lora.dora=true"],
    "lcm": ["recipe=lcm_lora", "lora.targets=[to_q,conv1]"],
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("formats")
    save_captioned_folder(home / "images", 4)
    for name, save in BASES.items():
        save(home / name)
    return home


@pytest.mark.parametrize(
    ("base", "kind"),
    [
        ("sd", "rslora"),
        ("sdxl", "plain"),
        *(pytest.param("sd", kind, marks=pytest.mark.thorough) for kind in ("dora", "lcm")),
    ],
)
def test_the_pipelines_loader_gives_the_trained_model(home, tmp_path, base, kind):
    """By default every linear layer and every convolution is adapted."""
    run = save_lora_run(home, tmp_path / "run", home / base, *KINDS[kind])
    pipeline = diffusers.DiffusionPipeline.from_pretrained(home / base)
    wanted, before = output(moediff.load_model(run)), output(pipeline.unet)
    adapter = export(run, tmp_path / "peft", "--format", "peft")
    sources = [adapter, load_file(adapter / "pytorch_lora_weights.safetensors")]
    if kind != "dora":
        sources.append(export(run, tmp_path / "kohya", "--format", "kohya"))
    for source in sources:
        pipeline.load_lora_weights(source, local_files_only=True)
        assert_adapted(output(pipeline.unet), wanted, before)
        pipeline.unload_lora_weights()
    assert_adapted(output(PeftModel.from_pretrained(pipeline.unet, adapter)), wanted, before)


@pytest.mark.parametrize("kind", ["dora", pytest.param("rslora", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("family", ["pixart", "dit"])
def test_a_models_own_loader_gives_the_trained_model(home, tmp_path, family, kind):
    base = home / "pixart" if family == "pixart" else save_dit(tmp_path / "dit", "dense")
    run = save_lora_run(home, tmp_path / "run", base, *KINDS[kind], text=family == "pixart")
    with_loader = type("WithLoader", (type(moediff.load_model(base)), PeftAdapterMixin), {})
    model = with_loader.from_pretrained(base, subfolder="transformer")
    before, adapter = output(model), export(run, tmp_path / "peft", "--format", "peft")
    model.load_lora_adapter(adapter, weight_name="pytorch_lora_weights.safetensors")
    assert_adapted(output(model), output(moediff.load_model(run)), before)


def test_comfyuis_rule_gives_the_merged_weights_of_a_pixart(home, tmp_path):
    """It looks for `transformer.<layer>`, and adds up × down × alpha / rank to the layer's weight."""
    run = save_lora_run(home, tmp_path / "run", home / "pixart", "lora.rslora=true")
    tensors = load_file(export(run, tmp_path / "kohya", "--format", "kohya") / "kohya_lora.safetensors")
    state = moediff.load_model(home / "pixart").state_dict()
    for name, weight in state.items():
        if f"{(key := 'transformer.' + name.removesuffix('.weight'))}.alpha" in tensors:
            up, down = (tensors.pop(f"{key}.lora_{part}.weight").flatten(1) for part in ("up", "down"))
            weight += (up @ down).view_as(weight) * tensors.pop(f"{key}.alpha") / len(down)
    assert not tensors
    torch.testing.assert_close(state, moediff.load_model(run).state_dict())


def test_the_published_unets_have_kohyas_names():
    """The names are those of kohya's trainer and of ComfyUI's `unet_to_diffusers`."""
    sdxl = {
        "addition_embed_type": "text_time",
        "layers_per_block": 2,
        "block_out_channels": [320, 640, 1280],
        "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
    }
    names = {
        "down_blocks.1.attentions.0.transformer_blocks.1.attn1.to_q": (
            "input_blocks_4_1_transformer_blocks_1_attn1_to_q"
        ),
        "down_blocks.2.resnets.1.time_emb_proj": "input_blocks_8_0_emb_layers_1",
        "down_blocks.1.downsamplers.0.conv": "input_blocks_6_0_op",
        "mid_block.attentions.0.proj_in": "middle_block_1_proj_in",
        "mid_block.resnets.1.conv2": "middle_block_2_out_layers_3",
        "up_blocks.1.upsamplers.0.conv": "output_blocks_5_2_conv",
        "up_blocks.2.resnets.2.conv_shortcut": "output_blocks_8_0_skip_connection",
    }
    found = kohya_names(built_in_network("UNet2DConditionModel", sdxl), names)
    assert found == {layer: f"lora_unet_{name}" for layer, name in names.items()}
    first = built_in_network("UNet2DConditionModel", sdxl | {"addition_embed_type": None})
    assert kohya_names(first, ["mid_block.attentions.0.proj_in", "time_embedding.cond_proj"]) == {
        "mid_block.attentions.0.proj_in": "lora_unet_mid_block_attentions_0_proj_in"
    }


def test_what_kohyas_format_cannot_hold_is_refused(home, tmp_path, capsys):
    dit = save_dit(tmp_path / "dit", "dense")
    runs = {
        "is a DoRA, which": save_lora_run(home, tmp_path / "dora", home / "pixart", "lora.dora=true"),
        "has no name for patch_embedding of the DiT": save_lora_run(home, tmp_path / "run", dit, text=False),
        "is no LoRA run": dit,
    }
    for reason, run in runs.items():
        assert main(["export", str(run), "--out", str(tmp_path / "out"), "--format", "kohya"]) == 2
        assert reason in " ".join(capsys.readouterr().err.split())
        assert not (tmp_path / "out").exists()
