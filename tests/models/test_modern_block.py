"""RMSNorm, RoPE, QK-norm, SwiGLU and TREAD's route, against the formulas written out in NumPy."""

import math

import numpy as np
import pytest
import torch

import moediff
from moediff import build_model
from moediff.errors import UserError
from moediff.kernels.weights import MlpShape
from moediff.models.dit import DiT
from moediff.models.embeddings import stretched_positions
from moediff.models.token_route import TokenRoute
from moediff.moe.experts import Experts, FeedForward
from moediff.moe.shapes import shape_of_kind
from tests.support.modern import MODERN

SMALL = {"input_size": 6, "in_channels": 2, "hidden_size": 24, "num_heads": 3, "depth": 4, "num_classes": 5}
ROUTERS = ["token_choice", "expert_choice", "diffmoe", "promoe_tc", "promoe_ec"]


def random_model(**keys):
    torch.manual_seed(0)
    model = build_model("dit_s", **SMALL | keys)
    for weight in model.parameters():
        weight.data.normal_(std=0.3)
    return model


def inputs(height=6, width=6, samples=2):
    return torch.randn(samples, 2, height, width), 1000 * torch.rand(samples), torch.arange(samples) % 5


class ByHand:
    """One sample through a dense model, in float64."""

    def __init__(self, model):
        self.keys = model.settings
        self.state = {name: values.double().numpy() for name, values in model.state_dict().items()}

    def linear(self, name, x):
        return x @ self.state[f"{name}.weight"].T + self.state[f"{name}.bias"]

    def rms(self, name, x):
        return self.state[f"{name}.weight"] * x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)

    def norm(self, name, x):
        if self.keys.norm == "rms_norm":
            return self.rms(name, x)
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)

    def head_norm(self, name, x):
        if self.keys.qk_norm is True:
            x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
            return self.state[f"{name}.weight"] * x + self.state[f"{name}.bias"]
        return self.rms(name, x) if self.keys.qk_norm else x

    def turned(self, x, places):
        x, d = x.copy(), x.shape[-1]
        for token, place in enumerate(places if self.keys.rope else []):
            for half, coordinate in enumerate(place):
                for i in range(d // 4):
                    angle, first = coordinate * 10000 ** (-i / (d / 4)), half * d // 2 + 2 * i
                    pair = (x[token, first] + 1j * x[token, first + 1]) * np.exp(1j * angle)
                    x[token, first], x[token, first + 1] = pair.real, pair.imag
        return x

    def attention(self, name, x, places):
        qkv, heads = self.linear(f"{name}.qkv", x).reshape(len(x), 3, self.keys.num_heads, -1), []
        for query, key, value in qkv.transpose(2, 1, 0, 3):
            query = self.turned(self.head_norm(f"{name}.q_norm", query), places)
            key = self.turned(self.head_norm(f"{name}.k_norm", key), places)
            weights = np.exp(query @ key.T / math.sqrt(query.shape[1]))
            heads.append(weights / weights.sum(1, keepdims=True) @ value)
        return self.linear(f"{name}.proj", np.concatenate(heads, axis=1))

    def mlp(self, name, x):
        h = self.linear(f"{name}.up", x)
        if self.keys.mlp == "swiglu":
            gate, up = np.split(h, 2, axis=1)
            return self.linear(f"{name}.down", silu(gate) * up)
        return self.linear(f"{name}.down", h / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h**3))))

    def block(self, name, h, condition, places):
        b1, s1, g1, b2, s2, g2 = np.split(self.linear(f"{name}.modulation", silu(condition)), 6)
        x = self.norm(f"{name}.attention_norm", h) * (1 + s1) + b1
        h = h + g1 * self.attention(f"{name}.attention", x, places)
        return h + g2 * self.mlp(f"{name}.mlp", self.norm(f"{name}.mlp_norm", h) * (1 + s2) + b2)

    def __call__(self, h, condition, grid, kept=None, route=()):
        scale = math.sqrt(9 / math.prod(grid))
        places = np.array([(scale * row, scale * column) for row, column in np.ndindex(*grid)])
        for index in range(self.keys.depth):
            rows = kept if index in route else slice(None)
            h[rows] = self.block(f"blocks.{index}", h[rows], condition, places[rows])
        shift, scale = np.split(self.linear("head.modulation", silu(condition)), 2)
        patches = self.linear("head.linear", self.norm("head.norm", h) * (1 + scale) + shift)
        return patches.reshape(*grid, 2, 2, -1).transpose(4, 0, 2, 1, 3).reshape(-1, 2 * grid[0], 2 * grid[1])


def silu(x):
    return x / (1 + np.exp(-x))


@torch.no_grad()
def assert_as_by_hand(model, x, t, y, route=None):
    grid = x.shape[2] // 2, x.shape[3] // 2
    tokens = model.patch_embedding(x).flatten(2).mT + stretched_positions(model.position_table, *grid)
    conditions = (model.timestep_embedding(t) + model.label_embedding(y)).double().numpy()
    found = model(x, t, y, route=route).sample
    for index, own in enumerate(tokens.double().numpy()):
        skipping = (route.kept[index].numpy(), range(route[1], route[2] + 1)) if route else ()
        expected = ByHand(model)(own, conditions[index], grid, *skipping)
        np.testing.assert_allclose(found[index], expected, rtol=0, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("kernel", ["reference", "fused_cpu"])
@pytest.mark.parametrize(
    "keys",
    [*({key: value} for key, value in MODERN.items()), MODERN, {"rope": True, "qk_norm": True}],
    ids=str,
)
def test_the_output_follows_the_formulas(keys, kernel):
    assert_as_by_hand(random_model(**keys, kernel=kernel), *inputs())


def test_rope_is_scaled_to_the_area_that_the_model_was_trained_on():
    assert_as_by_hand(random_model(**MODERN), *inputs(4, 10))
    assert_as_by_hand(random_model(**MODERN, input_size=12, rope_input_size=6), *inputs(12, 12))


@pytest.mark.parametrize("blocks", [(1, 2), (0, 3), (2, 2)])
def test_dropped_tokens_skip_the_route_and_kept_ones_keep_their_positions(blocks):
    kept = torch.tensor([[0, 3, 4, 7, 8], [1, 2, 3, 5, 6]])
    assert_as_by_hand(random_model(**MODERN), *inputs(), TokenRoute(kept, *blocks))


def test_dropped_tokens_pass_their_gradient_around_the_route():
    model, (x, t, y) = random_model(**MODERN), inputs(samples=1)
    output = model(x.requires_grad_(), t, y, route=TokenRoute(torch.tensor([[1, 2, 3]]), 0, 3)).sample
    output[..., :2, :2].square().sum().backward()  # The first patch, which no block has seen.
    assert x.grad[..., :2, :2].all()
    assert x.grad.count_nonzero() == x.grad[..., :2, :2].numel()


@pytest.mark.parametrize("router", ROUTERS)
def test_routers_in_the_route_see_only_the_kept_tokens(router):
    model = random_model(**MODERN, input_size=8, moe={"router": router, "num_experts": 4})
    layer, calls = model.blocks[1].mlp, []
    layer.register_forward_hook(lambda _layer, arguments, output: calls.append((arguments, output)))
    kept = torch.stack([torch.randperm(16)[:8].sort().values for _ in range(4)])
    output = model(*inputs(8, 8, samples=4), route=TokenRoute(kept, 1, 2))

    (tokens, _, _), result = calls[0]
    assert tokens.shape == (4, 8, 24)
    # A token has one expert on average, inside the route and after it.
    assert [output.metrics[f"expert_load/{block}"].sum() for block in (1, 3)] == [4 * 8, 4 * 16]
    assert all(loss.isfinite() for loss in output.losses.values())
    if router == "diffmoe":  # Its threshold is the same quantile of a smaller pool.
        demand = layer.router.predictor(tokens).sigmoid().flatten(0, 1)
        torch.testing.assert_close(result.statistic, demand.sort(0, descending=True).values[32 // 4 - 1])
    if router == "promoe_tc":
        assert result.loss_terms["sums"][..., -1].sum() == 4 * 8


@pytest.mark.parametrize("router", ROUTERS)
def test_every_mlp_and_expert_becomes_a_swiglu_with_biases_at_the_same_cost(router):
    keys = {"depth": 2, "moe": {"router": router, "shared_expert": True}}
    with torch.device("meta"):
        old, new = build_model("dit_l", **keys), build_model("dit_l", **keys, mlp="swiglu")
    for name, module in new.named_modules():
        if isinstance(module, FeedForward | Experts):
            before = old.get_submodule(name).shape
            widths = {1024: 1024, 2048: 1408, 4096: 2752, 8192: 5504}  # The first was a SwiGLU already.
            assert module.shape[1:] == (widths[before.width], True, True)
            assert len(list(module.parameters())) == 4
    assert new.num_parameters() == pytest.approx(old.num_parameters(), rel=0.025)


def test_two_halves_of_an_mlp_are_never_narrower_than_the_whole():
    """ProMoE's shared and routed expert must hold a dense MLP between them when it is upcycled."""
    for size in range(4, 2049, 4):
        half, whole = (shape_of_kind(MlpShape(size, ratio * size, False), "swiglu") for ratio in (2, 4))
        assert 2 * half.width >= whole.width


def test_a_bare_layer_takes_the_same_kind_and_keeps_a_given_width():
    layer = moediff.MoELayer(48, router="promoe_tc", mlp="swiglu", shared_width=50)
    assert (layer.experts.shape, layer.shared.shape) == ((48, 64, True, True), (48, 50, True, True))


def test_gains_start_at_one_and_the_output_at_zero():
    model = build_model("promoe_s", **SMALL, **MODERN)
    gains = [weight for name, weight in model.named_parameters() if name.endswith("norm.weight")]
    assert len(gains) == 4 * 4 + 1
    assert all((gain == 1).all() for gain in gains)
    assert not model(*inputs()).sample.any()


def test_a_saved_model_keeps_its_keys_and_one_without_them_stores_none(tmp_path):
    model, batch = random_model(**MODERN).eval(), inputs()
    model.save_pretrained(tmp_path)
    loaded = DiT.from_pretrained(tmp_path)
    assert loaded.settings.rope_input_size == 6
    assert torch.equal(loaded(*batch).sample, model(*batch).sample)
    assert not {"rope", "rope_input_size", "mlp", "norm"} & random_model().settings.architecture().keys()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rope": True, "head_dim": 6}, "multiple of 4, not 6"),
        ({"rope_input_size": 8}, "needs rope: true"),
        ({"rope": True, "attention": "mine.Attention"}, "rope would have no effect on mine.Attention"),
        ({"mlp": "swiglu", "use_swiglu": True}, "Leave out use_swiglu"),
        ({"norm": "rms_norm", "diffusers": {}}, "Leave out use_swiglu, mlp and norm"),
        ({"qk_norm": "layer"}, "qk_norm should be"),
    ],
)
def test_keys_that_cannot_work_are_refused(keys, message):
    with pytest.raises(UserError, match=message):
        build_model("dit_s", **SMALL | keys)
