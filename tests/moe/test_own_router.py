"""A router from outside the package, in one process."""

import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import moediff
from moediff.config.section import validate
from moediff.errors import UserError
from moediff.models.dit import DiT, meta_model
from moediff.models.dit_config import DiTConfig
from moediff.models.dit_weights import InitialWeights
from moediff.moe.context import RoutingContext
from tests.support.own_layers import EXAMPLE_ROUTER, MlpRouter, ThresholdRouter
from tests.support.ranks import ROOT

SMALL = {"input_size": 8, "hidden_size": 16, "num_heads": 2, "depth": 2}
MLP_ROUTER, THRESHOLD_ROUTER = (f"{each.__module__}.{each.__name__}" for each in (MlpRouter, ThresholdRouter))
INPUTS = torch.randn(4, 4, 8, 8), torch.rand(4) * 1000, torch.tensor([0, 1, 1000, 3])


def build(router, **moe):
    torch.manual_seed(0)
    model = moediff.build_model("dit_s", **SMALL, moe={"router": router, "num_experts": 4, **moe})
    for name, weight in model.named_parameters():
        if "modulation" in name or name.startswith("head"):  # They start at zero, and would hide the layer.
            nn.init.normal_(weight, std=0.1)
    return model


@pytest.mark.parametrize("picks", [1, 3])
def test_the_example_follows_dsmoes_formulas(picks):
    settings = {"scale": 2.5, "bias_rate": 0.01}
    layer = build(EXAMPLE_ROUTER, experts_per_token=picks, settings=settings).blocks[1].mlp
    bias, tokens = np.array([0.3, 0, -0.3, 0.1]), torch.randn(2, 10, 16)
    layer.router.bias.copy_(torch.from_numpy(bias))

    output = layer(tokens, None, RoutingContext())

    counts, weights = np.zeros(4), layer.experts.weights.by_expert()
    for token, found in zip(tokens.flatten(0, 1), output.tokens.flatten(0, 1), strict=True):
        scores = 1 / (1 + np.exp(-(layer.router.weight @ token).detach().numpy()))
        chosen = np.argsort(-(scores + bias))[:picks]
        counts[chosen] += 1
        wanted = 0
        for expert in chosen:
            up, up_bias, down, down_bias = weights[expert]
            gate = 2.5 * scores[expert] / (scores[chosen].sum() if picks > 1 else 1)
            wanted += float(gate) * (
                down @ nn.functional.gelu(up @ token + up_bias, approximate="tanh") + down_bias
            )
        torch.testing.assert_close(found, wanted)
    assert output.losses == {}
    layer.router.observe(output.statistic)
    assert layer.router.bias.tolist() == pytest.approx(bias + 0.01 * np.sign(counts.mean() - counts))


def test_the_example_is_short_and_leaves_an_even_expert_alone():
    assert len((ROOT / "examples/own_router/router.py").read_text().splitlines()) <= 60
    router = build(EXAMPLE_ROUTER).blocks[1].mlp.router
    router.observe(torch.tensor([10.0, 11, 11, 12]) * 0.1 / 3)
    assert router.bias.sign().tolist() == [1, 0, 0, -1]


def test_losses_metrics_and_statistics_reach_the_output_in_training_only():
    model = build(MLP_ROUTER, settings={"width": 5})
    output = model(*INPUTS)
    assert model.blocks[1].mlp.router.projection.shape == (5, 4)
    assert (list(output.losses), list(output.statistics)) == (["z"], ["blocks.1.mlp.router"])
    assert list(output.metrics) == ["expert_load/1", "top_gate/1"]
    output = model.eval()(*INPUTS)
    assert output.losses == output.metrics == output.statistics == {}


@pytest.mark.parametrize("router", [MLP_ROUTER, THRESHOLD_ROUTER])
def test_null_samples_go_to_the_unconditional_expert_alone(router):
    model = build(router, unconditional_expert=True)
    assert model(*INPUTS).metrics["expert_load/1"].any()
    output = model(*INPUTS[:2], torch.full([4], 1000))
    output.sample.sum().backward()
    assert not output.metrics["expert_load/1"].any()
    assert model.blocks[1].mlp.unconditional.up_weight.grad.any()


def test_a_router_with_16_bit_weights_computes_in_fp32():
    router, tokens = build(MLP_ROUTER).blocks[1].mlp.router, torch.randn(2, 8, 16)
    routed = torch.ones(2, dtype=torch.bool)
    found = router.bfloat16()(tokens, routed, RoutingContext())
    found.losses["z"].backward()
    assert {(weight.dtype, weight.grad.dtype) for weight in router.parameters()} == {(torch.bfloat16,) * 2}
    assert torch.equal(found.gate, router.float()(tokens, routed, RoutingContext()).gate)


def test_initial_weights_depend_only_on_the_seed_and_the_name():
    def values(seed=0, block=1, depth=2, start=0):
        config = validate(DiTConfig, SMALL | {"depth": depth, "moe": {"router": MLP_ROUTER}})
        read = InitialWeights(meta_model(config), config, seed)
        return read(f"blocks.{block}.mlp.router.mlp.1.weight", start, 96)

    first, state = values(), torch.manual_seed(5).get_state()
    assert torch.equal(values(depth=4, start=7), first[7:])
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(values(seed=1), first)
    assert not torch.equal(values(depth=4, block=3), first)
    assert 0.2 < first.abs().max() <= 16**-0.5  # nn.Linear's own initialisation.


def test_a_saved_model_loads_only_if_its_code_is_trusted(tmp_path):
    model = build(MLP_ROUTER).eval()
    assert model.config["moe"]["settings"] == {"width": 6, "z_weight": 0.1}
    model.save_pretrained(tmp_path)
    with pytest.raises(UserError, match=rf"(?s){MLP_ROUTER}.*trust_code=True"):
        DiT.from_pretrained(tmp_path)
    assert torch.equal(DiT.from_pretrained(tmp_path, trust_code=True)(*INPUTS).sample, model(*INPUTS).sample)


def test_validating_imports_neither_torch_nor_the_users_classes():
    program = (
        "import sys; from moediff.models.dit_config import DiTConfig\n"
        "config = DiTConfig(attention='a.A', norm='b.B', moe={'router': 'c.C', 'settings': {'x': 1}})\n"
        "hash(config), config.architecture()\n"
        "print(config.own_classes, 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60)
    assert output == "['a.A', 'b.B', 'c.C'] False\n"


@pytest.mark.parametrize(
    ("moe", "message"),
    [
        ({"router": "no_such_module.Router"}, "there is no module no_such_module"),
        ({"router": "torch.nn.Linear"}, "not a subclass of moediff's Router"),
        ({"router": "moediff.Router"}, "must implement route(self, tokens, routed, context)"),
        ({"router": MLP_ROUTER, "settings": {"widht": 3}}, "Did you mean model.moe.settings.width?"),
        (
            {"router": MLP_ROUTER, "settings": {"width": "x"}},
            "model.moe.settings.width should be a valid int",
        ),
        ({"router": MLP_ROUTER, "settings": {"width": -1}}, "MlpRouter cannot be built. RuntimeError"),
        ({"router": THRESHOLD_ROUTER, "settings": {"x": 1}}, "has no nested class Settings"),
        ({"router": MLP_ROUTER, "balance_weight": 1}, "does not apply to a router of your own"),
        ({"router": "token_choice", "settings": {}}, "moe.settings does not apply to token_choice"),
    ],
)
def test_mistakes_in_the_config_are_named(moe, message):
    with pytest.raises(UserError, match=re.escape(message)):
        build(**moe)


@pytest.mark.parametrize(
    ("route", "message"),
    [
        (lambda self, gate, expert: (gate, expert), "returned a tuple. It must return self.token_choice"),
        (lambda self, gate, expert: self.token_choice(expert, gate), "They must be float32 and int64"),
        (lambda self, gate, expert: self.token_choice(gate[..., 0], expert[..., 0]), "shape [4, 16, K]"),
        (lambda self, gate, expert: self.token_choice(gate, expert - 9), "Experts run from 0 to 3"),
        (lambda self, gate, expert: self.token_choice(gate, expert, losses={"z": gate}), "a scalar tensor"),
        (lambda self, gate, expert: self.token_choice(gate, expert, losses=gate.sum()), "must be a dict"),
        (lambda self, gate, expert: self.token_choice(gate, expert, metrics={"loss": 1}), "the name 'loss'"),
        (lambda self, gate, expert: self.token_choice(gate, expert, statistic={}), "must be one tensor"),
        (lambda self, gate, expert: self.expert_choice(gate, expert), "needs a boolean mask"),
        (lambda self, gate, expert: self.expert_choice(gate, gate > 0, max_rows=3), "max_rows=3, but"),
        (lambda self, gate, expert: self.average.add_(1), "changed the buffer average"),
    ],
)
def test_a_router_that_returns_the_wrong_thing_is_refused(monkeypatch, route, message):
    monkeypatch.setattr(MlpRouter, "route", lambda self, tokens, *_: route(self, *tokens.sigmoid().topk(4)))
    with pytest.raises(UserError, match=re.escape(message)):
        build(MLP_ROUTER)(*INPUTS)


@pytest.mark.thorough
@pytest.mark.parametrize("router", [EXAMPLE_ROUTER, MLP_ROUTER])
def test_a_block_compiles_as_one_graph(router):
    block = build(router, experts_per_token=2).blocks[1]
    inputs = torch.randn(2, 16, 16), torch.randn(2, 16), torch.tensor([False, True]), RoutingContext()
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs)[:3], block(*inputs)[:3])
