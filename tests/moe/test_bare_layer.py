"""`moediff.MoELayer` inside a user's own model, in one process."""

import re

import pytest
import torch
from diffusers.models.attention import BasicTransformerBlock
from torch import nn
from torch.utils.checkpoint import checkpoint

import moediff
from moediff.errors import UserError
from moediff.moe.config import ROUTERS
from moediff.moe.context import RoutingContext
from moediff.moe.scope import RoutingScope
from tests.support.own_layers import EXAMPLE_ROUTER

CONTEXT = RoutingContext(group_size=2, step=0)


class TwoLayers(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        schedule = {"start_step": 0, "end_step": 1}
        self.first = moediff.MoELayer(8, 12, router="diffmoe", num_experts=4, capacity_schedule=schedule)
        self.second = moediff.MoELayer(8, 12, router="diffmoe", num_experts=4)
        self.reentrant = reentrant

    def forward(self, x):
        if self.reentrant is None:
            return self._compute(x)
        return checkpoint(self._compute, x, use_reentrant=self.reentrant)

    def _compute(self, x):
        return self.second(x + self.first(x)).square().mean()


def tokens():
    return torch.randn(4, 6, 8, generator=torch.Generator().manual_seed(0)).requires_grad_()


@pytest.mark.parametrize("router", [*ROUTERS, EXAMPLE_ROUTER])
def test_it_replaces_the_feed_forward_of_a_diffusers_block(router):
    block = BasicTransformerBlock(8, 2, 4)
    block.ff = moediff.MoELayer(8, router=router, num_experts=2, shared_expert=True)
    output = block(tokens())
    output.square().sum().backward()
    assert output.shape == (4, 6, 8)
    assert all(weight.grad.any() for weight in (block.ff.router.weight, *block.ff.experts.parameters()))


@pytest.mark.parametrize("router", ["promoe_tc", EXAMPLE_ROUTER])
def test_initial_weights_follow_torchs_seed(router):
    def state(seed):
        torch.manual_seed(seed)
        return moediff.MoELayer(64, 96, router=router, expert_width=96).state_dict()

    torch.testing.assert_close(state(0), state(0), rtol=0, atol=0)
    assert not torch.equal(state(0)["router.weight"], state(1)["router.weight"])
    assert state(0)["experts.up_weight"].std().item() == pytest.approx((2 / (64 + 96)) ** 0.5, rel=0.05)


@pytest.mark.parametrize("shape", [(24, 8), (4, 2, 3, 8)])
def test_tokens_may_have_any_number_of_axes(shape):
    layer = moediff.MoELayer(8, router="token_choice")
    torch.testing.assert_close(layer(tokens().view(shape)), layer(tokens()).view(shape))


def test_the_scope_gives_the_context_and_collects_each_layers_report():
    model, x, is_null = TwoLayers(), tokens(), torch.zeros(4, dtype=torch.bool)
    first = model.first(x, is_null, CONTEXT)
    second = model.second(x + first.tokens, is_null, CONTEXT)
    alone, scope = model(x), RoutingScope(model)

    with scope(CONTEXT) as report:
        loss = model(x)
        with torch.no_grad():
            model(2 * x)

    assert loss == second.tokens.square().mean() != alone == model(x)
    assert report.losses == {"capacity": first.losses["capacity"] + second.losses["capacity"]}
    statistics = {"first.router": first.statistic, "second.router": second.statistic}
    torch.testing.assert_close(report.statistics, statistics)
    assert [report.metrics[f"expert_load/{number}"].tolist() for number in (0, 1)] == [[24] * 4, [6] * 4]


def test_recomputation_has_the_same_context_and_reports_nothing():
    def step(model):
        with RoutingScope(model)(CONTEXT) as report:
            loss = model(tokens())
        (loss + report.losses["capacity"]).backward()
        return [weight.grad for weight in model.parameters()], vars(report)

    torch.testing.assert_close(step(TwoLayers(reentrant=False)), step(TwoLayers()), rtol=0, atol=0)


def test_reentrant_checkpointing_is_refused():
    model = TwoLayers(reentrant=True)
    with RoutingScope(model)(CONTEXT):
        loss = model(tokens())
    with pytest.raises(UserError, match="use_reentrant=False"):
        loss.backward()


def test_a_layer_that_is_called_twice_sums_its_losses_and_averages_the_rest():
    layer, inputs = moediff.MoELayer(8, router="diffmoe"), [tokens(), 2 * tokens()]
    one, two = (layer(x, None, CONTEXT) for x in inputs)
    with RoutingScope(layer)(CONTEXT) as report:
        list(map(layer, inputs))
    torch.testing.assert_close(report.losses["capacity"], one.losses["capacity"] + two.losses["capacity"])
    torch.testing.assert_close(report.statistics, {"router": (one.statistic + two.statistic) / 2})


def test_frozen_layers_and_a_dits_layers_are_not_collected_as_bare_ones():
    dit = moediff.build_model("diffmoe_b_e8", input_size=4, hidden_size=8, num_heads=2, depth=2)
    model = nn.ModuleDict({"dit": dit, "own": TwoLayers()})
    model["own"].first.requires_grad_(False)
    with RoutingScope(model)(CONTEXT) as report:
        dit(torch.randn(2, 4, 4, 4), torch.rand(2), torch.arange(2))
        model["own"](tokens())
    assert list(report.statistics) == ["dit.blocks.1.mlp.router", "own.second.router"]
    assert [name for name in report.metrics if "load" in name] == ["expert_load/1", "expert_load/3"]


@pytest.mark.parametrize(
    ("keys", "shape", "message"),
    [
        ({}, None, "router is required"),
        ({"router": "diffmoe", "num_expert": 3}, None, "Did you mean moe.num_experts?"),
        ({"router": "diffmoe", "width": 0}, None, "width should be greater than 0"),
        ({"router": "diffmoe", "interleave": False}, None, "means nothing for one MoELayer"),
        ({"router": "promoe_tc", "swiglu": True}, None, "has only GELU experts"),
        ({"router": "diffmoe"}, (2, 8, 3), "takes tokens [samples, ..., 8], not [2, 8, 3]"),
        ({"router": "diffmoe"}, (3, 5, 8), "not whole routing groups of 2"),
    ],
)
def test_mistakes_are_named(keys, shape, message):
    def call():
        layer = moediff.MoELayer(8, **keys)
        with RoutingScope(layer)(CONTEXT):
            layer(torch.randn(shape))

    with pytest.raises(UserError, match=re.escape(message)):
        call()
