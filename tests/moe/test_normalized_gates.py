import pytest
import torch

from moediff import MoELayer
from moediff.errors import UserError
from moediff.moe.config import ROUTERS, read_moe_section
from moediff.moe.context import RoutingContext

NEW_KEYS = {"normalize_gates", "exact_upcycling"}


@pytest.mark.parametrize(
    "keys",
    [
        {"router": "token_choice", "experts_per_token": 2},
        {"router": "expert_choice"},
        {"router": "diffmoe"},
        {"router": "promoe_tc", "experts_per_token": 3, "score": "sigmoid"},
        {"router": "promoe_ec", "score": "softmax"},
    ],
    ids=lambda keys: keys["router"],
)
def test_gates_keep_their_ratios_and_sum_to_one_over_the_experts_that_took_the_token(keys):
    def route(normalize):
        torch.manual_seed(0)
        layer = MoELayer(8, num_experts=4, normalize_gates=normalize, **keys)
        return layer, layer.router(torch.randn(2, 16, 8), torch.ones(2, dtype=torch.bool), RoutingContext())

    (_, plain), (layer, normalized) = route(False), route(True)
    assert torch.equal(plain.expert, normalized.expert)
    gates = plain.gate * (plain.expert < 4)
    assert (gates.sum(-1) == 0).any() == layer.router.experts_choose
    torch.testing.assert_close(normalized.gate, (gates / gates.sum(-1, keepdim=True)).nan_to_num())
    layer(torch.randn(2, 16, 8)).square().sum().backward()
    assert layer.router.weight.grad.isfinite().all()
    assert layer.router.weight.grad.any()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"router": "token_choice"}, "makes every gate 1"),
        ({"router": "promoe_tc", "experts_per_token": 2}, "Set score to sigmoid or softmax"),
    ],
)
def test_gates_that_cannot_be_normalised_are_refused(keys, message):
    with pytest.raises(UserError, match=message):
        MoELayer(8, normalize_gates=True, **keys)


@pytest.mark.parametrize("router", ROUTERS)
def test_sections_are_stored_as_earlier_releases_did_and_read_back_unchanged(router):
    assert not NEW_KEYS & read_moe_section({"router": router}).model_dump().keys()
    for keys in ({"exact_upcycling": False}, {"exact_upcycling": True, "normalize_gates": False}):
        section = read_moe_section({"router": router, **keys})
        assert section.model_dump().items() >= keys.items()
        assert read_moe_section(section.model_dump()).model_dump() == section.model_dump()
