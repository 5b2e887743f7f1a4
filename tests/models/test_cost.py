import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from moediff import build_model
from moediff.families.dit.cost import training_flops_per_sample
from tests.support.modern import MODERN

SMALL = {"input_size": 16, "hidden_size": 32, "num_heads": 2, "depth": 3, "class_dropout_prob": 0.25}
CASES = {
    "dense": {"head_dim": 24, "learn_sigma": False},
    "token_choice": {
        "use_swiglu": True,
        "moe": {"router": "token_choice", "experts_per_token": 2, "shared_expert": True},
    },
    "expert_choice": {"moe": {"router": "expert_choice", "num_experts": 6, "interleave": False}},
    "diffmoe": {"moe": {"router": "diffmoe", "experts_per_token": 1.5, "shared_expert": True}},
    "promoe_tc": {"moe": {"router": "promoe_tc", "experts_per_token": 2}},
    "modern": {**MODERN, "moe": {"router": "promoe_ec", "contrastive_weight": 0}},
    "promoe_ec": {"moe": {"router": "promoe_ec", "num_experts": 5, "contrastive_weight": 0}},
}


@pytest.mark.parametrize("name", CASES)
def test_flops_equal_torchs_count(name):
    model = build_model("dit_s", **SMALL, **CASES[name], kernel="reference")
    labels = torch.tensor([0, 1, 2, 1000])  # One in four is null, as the dropout rate says.
    # The fused attention of CPUs hides its products from the counter.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        output = model(torch.randn(4, 4, 16, 16), torch.rand(4), labels)
        (output.sample.sum() + sum(output.losses.values())).backward()

    # ProMoE's E×E contrastive logits are left out, since they are counted by group and not by sample.
    tolerance = 1e-3 if name == "promoe_tc" else 0
    counted = counter.get_total_flops()
    assert 4 * training_flops_per_sample(model.settings) == pytest.approx(counted, rel=tolerance, abs=0)
