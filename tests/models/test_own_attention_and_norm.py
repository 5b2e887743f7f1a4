"""`model.attention` and `model.norm` from outside the package."""

import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from moediff import build_model
from moediff.errors import UserError
from moediff.models.dit import DiT
from tests.support.own_layers import RopeAttention

SMALL = {"input_size": 6, "hidden_size": 16, "num_heads": 2, "depth": 2}
PARTS = "tests.support.own_layers"
OWN = {"attention": f"{PARTS}.RopeAttention", "attention_settings": {"base": 9}, "norm": f"{PARTS}.RmsNorm"}
INPUTS = torch.randn(2, 4, 6, 6), torch.rand(2) * 1000, torch.tensor([0, 1000])


def random_model(std=0.3, **overrides):
    torch.manual_seed(0)
    model = build_model("dit_s", **SMALL, **overrides)
    for weight in model.parameters():
        nn.init.normal_(weight, std=std)
    return model


def test_a_block_with_rope_and_rmsnorm_follows_their_formulas():
    model, seen = random_model(**OWN), []
    block = model.blocks[0]
    block.register_forward_hook(lambda _, inputs, output: seen.extend([*inputs[:2], output.tokens]))
    model(*INPUTS)
    stream, condition, found = seen

    def modulated(x, gain, shift, scale):
        return gain * x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * (1 + scale) + shift

    def turned(x):
        """Pairs of features as complex numbers: two turn with the row, and two with the column."""
        angles = torch.tensor([[row, row / 3, column, column / 3] for row in range(3) for column in range(3)])
        pairs = torch.view_as_complex(x.reshape(2, 2, 9, 4, 2).contiguous())
        return torch.view_as_real(pairs * torch.exp(1j * angles)).flatten(3)

    terms = block.modulation(F.silu(condition))[:, None].chunk(6, dim=2)
    qkv = block.attention.qkv(modulated(stream, block.attention_norm.weight, *terms[:2]))
    query, key, value = qkv.view(2, 9, 3, 2, 8).permute(2, 0, 3, 1, 4)
    mixed = (turned(query) @ turned(key).mT / 8**0.5).softmax(-1) @ value
    stream = stream + terms[2] * block.attention.proj(mixed.transpose(1, 2).flatten(2))
    wanted = stream + terms[5] * block.mlp(modulated(stream, block.mlp_norm.weight, *terms[3:5]))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


def test_the_parts_keep_their_own_initial_values_and_are_saved(tmp_path):
    model = build_model("dit_s", **SMALL, **OWN)
    assert all(
        model.get_parameter(f"{name}.weight").eq(1).all() for name in ("head.norm", "blocks.1.mlp_norm")
    )
    assert model.blocks[0].attention.qkv.bias.any()  # The standard attention starts with zeros.
    assert model.config["norm_settings"] == {"eps": 1e-6}

    model = random_model(**OWN)
    model.save_pretrained(tmp_path)
    with pytest.raises(UserError, match=f"{PARTS}.RopeAttention, {PARTS}.RmsNorm"):
        DiT.from_pretrained(tmp_path)
    assert torch.equal(DiT.from_pretrained(tmp_path, trust_code=True)(*INPUTS).sample, model(*INPUTS).sample)


def test_a_model_without_them_stores_none_of_their_keys():
    assert not [key for key in build_model("dit_s", **SMALL).config if key.startswith(("attention", "norm"))]


@pytest.mark.parametrize("norm", ["torch.nn.LayerNorm", "torch.nn.Identity", OWN["norm"]])
def test_weights_may_be_bfloat16(norm):
    model = random_model(std=0.1, **OWN | {"norm": norm}).bfloat16()
    found, wanted = model(*INPUTS).sample, model.float()(*INPUTS).sample
    assert (found - wanted).norm() < 0.03 * wanted.norm()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"attention": "rope"}, "it should be standard or a path"),
        ({"attention": "torch.nn.SiLU"}, "must take the arguments (self, hidden_size, num_heads, head_dim)"),
        ({"norm": "pathlib.Path"}, "not a subclass of torch's Module"),
        ({"norm_settings": {"eps": 1}}, "norm_settings is for a class of your own"),
        (OWN | {"norm_settings": {"esp": 1}}, "Did you mean model.norm_settings.eps?"),
        (OWN | {"qk_norm": True}, "qk_norm would have no effect"),
    ],
)
def test_mistakes_are_named(overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        build_model("dit_s", **SMALL, **overrides)


def test_a_wrong_output_is_refused(monkeypatch):
    monkeypatch.setattr(RopeAttention, "forward", lambda self, tokens, grid: (tokens, None))
    with pytest.raises(UserError, match=r"RopeAttention must return one tensor .* but returned tuple"):
        random_model(**OWN)(*INPUTS)


def test_sequence_parallelism_is_refused_for_an_attention_that_does_not_support_it():
    model = build_model("dit_s", **SMALL | {"input_size": 8}, attention=f"{PARTS}.LocalRopeAttention")
    with pytest.raises(UserError, match="LocalRopeAttention would see only some tokens"):
        model.configure_sequence_parallel(SimpleNamespace(size=2))
