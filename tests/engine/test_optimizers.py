import json
import logging
import re
from pathlib import Path

import pytest
import torch
from diffusers.models.normalization import AdaLayerNormZero, RMSNorm
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

from moediff.config.optimizer import OptimizerConfig
from moediff.engine.optim.optimizer import build_optimizer, group_settings
from moediff.engine.optim.optimizer_trial import check_optimizer
from moediff.errors import UserError
from tests.support.runs import tiny_config

CAME = Path(__file__).parents[1] / "parity/came/came.safetensors"
WHOLE, VOUCHED = "parallel.zero_stage=0", "optimizer.elementwise=true"


@pytest.mark.parametrize("kind", ["vector", "matrix", "conv"])
def test_came_takes_its_authors_steps(kind):
    with safe_open(CAME, "pt") as file:
        vectors, settings = load_file(CAME), json.loads(file.metadata()["optimizer"])
    config = OptimizerConfig(name="came", lr=settings["lr"], weight_decay=settings["weight_decay"])
    assert (list(config.betas), list(config.eps)) == (settings["betas"], settings["eps"])
    start = vectors[f"{kind}.init"]
    weight = nn.Parameter(start.clone())
    optimizer = build_optimizer(config, [{"params": [weight]}])
    for weight.grad, after in zip(vectors[f"{kind}.grads"], vectors[f"{kind}.after"], strict=True):
        optimizer.step()
        last_bit = torch.finfo(torch.float32).eps * after.abs()  # A vector's steps are only 1e-4.
        assert ((weight - after).abs() <= last_bit + 1e-5 * (after - start).abs().max()).all()
        weight.data.copy_(after)  # Roundings would add up.


def check(*overrides):
    check_optimizer(tiny_config("unused", "promoe_tc", *overrides))


@pytest.mark.parametrize(
    "overrides",
    [
        ["optimizer.name=torch.optim.NAdam", "optimizer.arguments={betas: [0.8, 0.9]}"],
        ["optimizer.name=torch.optim.Adafactor", WHOLE],
        ["optimizer.name=pytorch_optimizer.AdaBelief", VOUCHED],
    ],
)
def test_real_optimizers_pass_their_trial(overrides):
    check(*overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["optimizer.name=came"], "ZeRO stages 1 to 3 would give it flat shards"),
        (["optimizer.name=came", WHOLE, "parallel.expert_parallel=2"], "parallel.expert_parallel=1"),
        (["optimizer.name=came", VOUCHED], "elementwise would have no effect"),
        (["optimizer.name=came", "optimizer.betas=[0.9, 0.9]"], "came takes 3 betas"),
        (["optimizer.name=torch.optim.Adafactor"], "or set optimizer.elementwise=true"),
        (["optimizer.name=torch.optim.Adafactor", VOUCHED], "takes other steps there"),
        (["optimizer.name=torch.optim.LBFGS", WHOLE], "cannot take a plain step()"),
        (["optimizer.name=pytorch_optimizer.Prodigy", WHOLE], "could not be resumed"),
        (["optimizer.name=tests.support.own.Forgetful", WHOLE], "it took other steps afterwards"),
        (["optimizer.name=torch.optim.Adam", "optimizer.arguments={beta: 1}"], "do not suit Adam"),
        (["optimizer.name=torch.optim.Adam", "optimizer.arguments={betas: 0.9}"], "arguments. TypeError"),
        (["optimizer.name=adamw", "optimizer.no_muon=['*']"], "no_muon would have no effect"),
        (["optimizer.name=adamw", "optimizer.momentum=0.9"], "momentum would have no effect"),
        (["optimizer.name=torch.optim.Adam", "optimizer.eps=1e-3"], "under optimizer.arguments"),
        (["optimizer.name=torch.nn.Linear", WHOLE], "not a subclass of torch's Optimizer"),
        (["optimizer.name=adam"], "it should be adamw, sgd, muon, lion, came or a path"),
    ],
)
def test_optimizers_that_would_go_wrong_are_refused(overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        check(*overrides)


def test_an_argument_that_only_kwargs_take_gets_a_warning(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("moediff"), "propagate", True)  # The command line turns it off.
    check("optimizer.name=pytorch_optimizer.AdaBelief", VOUCHED, "optimizer.arguments={beta: 1, eps: 0.1}")
    (warning,) = set(caplog.messages)  # pytest also listens to a logger that did not propagate.
    assert "optimizer.arguments.beta only through **kwargs" in warning


def test_only_the_norms_own_parameters_escape_decay():
    norms = [nn.LayerNorm(2), nn.GroupNorm(1, 2), nn.BatchNorm2d(2), nn.SyncBatchNorm(2), nn.RMSNorm(2)]
    others = nn.ModuleList([nn.Linear(2, 2), nn.Embedding(2, 2), AdaLayerNormZero(2)])
    model = nn.ModuleDict({"norms": nn.ModuleList([*norms, RMSNorm(2, 1e-6)]), "others": others})
    decays = {
        name: one.decays for name, one in group_settings(model, OptimizerConfig(decay_norms=False)).items()
    }
    assert decays == {name: name.startswith("others") for name, _ in model.named_parameters()}
    assert set(group_settings(model, OptimizerConfig()).values()) == {(1, True, False)}
    with pytest.raises(UserError, match="'bias', which matches no trained parameter"):
        group_settings(model, OptimizerConfig(no_decay=["bias"]))
