import math

import pytest
import torch
from diffusers import PixArtTransformer2DModel

from moediff.config.loading import load_config
from moediff.families.pixart.config import CLASS_NAME, PRESETS, PixArtModelConfig
from moediff.families.pixart.initial_weights import PixArtInitialWeights
from moediff.families.registry import built_in_network
from moediff.models.fp32_attention import use_fp32_self_attention
from moediff.recipes.denoise.presets import PixArtConfig
from tests.support.plain import filled

SMALL = PixArtModelConfig(input_size=4, hidden_size=96, depth=1, num_heads=2, caption_channels=16)


def test_the_bundled_sigma_has_the_published_size():
    model = built_in_network(
        CLASS_NAME, load_config(PixArtConfig, "pixart_sigma").model.architecture()
    ).build()
    assert sum(weight.numel() for weight in model.parameters()) == 610_856_096
    assert (model.pos_embed.interpolation_scale, model.use_additional_conditions) == (2, False)


def test_presets_survive_the_way_to_diffusers_and_back():
    for name in PRESETS:
        section = PixArtModelConfig(preset=name)
        assert PixArtModelConfig.keys_of(section.architecture()) == section.model_dump(exclude={"preset"})


def test_initial_weights_follow_the_paper_and_any_range_can_be_made_alone():
    model = built_in_network(CLASS_NAME, SMALL.architecture()).build()
    read = PixArtInitialWeights(model, seed=1)
    state = filled(model, read).state_dict()
    stds = {
        "proj_out.weight": 0,
        "transformer_blocks.0.attn2.to_out.0.weight": 0,
        "transformer_blocks.0.ff.net.2.bias": 0,
        "adaln_single.linear.weight": 0.02,
        "caption_projection.linear_1.weight": 0.02,
        "transformer_blocks.0.scale_shift_table": 96**-0.5,
        "pos_embed.proj.weight": math.sqrt(2 / (16 + 96)),
        "transformer_blocks.0.attn1.to_k.weight": math.sqrt(2 / (4 * 96)),
        "transformer_blocks.0.attn2.to_k.weight": math.sqrt(2 / (3 * 96)),
        "transformer_blocks.0.attn2.to_q.weight": math.sqrt(2 / (2 * 96)),
    }
    assert {name: float(state[name].std()) for name in stds} == pytest.approx(stds, rel=0.08)
    for name, values in state.items():
        assert values.dtype == torch.float32
        assert torch.equal(read(name, 3, 11), values.flatten()[3:11])
    assert not torch.equal(
        read("scale_shift_table", 0, 9), PixArtInitialWeights(model, 2)("scale_shift_table", 0, 9)
    )


def test_fp32_self_attention_is_the_same_function_and_ignores_autocast(monkeypatch):
    model = PixArtTransformer2DModel.from_config(SMALL.architecture())
    inputs = torch.randn(2, 4, 4, 6), torch.randn(2, 3, 16), torch.tensor([1, 500])
    wanted = model(*inputs).sample
    assert use_fp32_self_attention(model)
    torch.testing.assert_close(model(*inputs).sample, wanted)

    attend, types = torch.nn.functional.scaled_dot_product_attention, []

    def watched(*arguments, **options):
        types.append((output := attend(*arguments, **options)).dtype)
        return output

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    with torch.autocast("cpu", torch.bfloat16):
        model(*inputs)
    assert types == [torch.float32, torch.bfloat16]
    assert not use_fp32_self_attention(torch.nn.Linear(1, 1))
