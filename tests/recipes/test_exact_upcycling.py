"""`model.moe.exact_upcycling`, for the DiT and for PixArt."""

import pytest
import torch

from moediff.errors import UserError
from moediff.inference.loading import load_model
from moediff.moe.config import ROUTERS
from moediff.moe.counting import active_parameters
from moediff.recipes.denoise.recipe import DenoisingRecipe
from tests.support.lora import save_dit
from tests.support.modern import MODERN_KEYS
from tests.support.own_layers import EXAMPLE_ROUTER
from tests.support.pixart_moe import denoise, logged, save_home, started, upcycling
from tests.support.runs import tiny_config

# Without the switch, none of these is exact.
CASES = [
    *(f"router: {router}" for router in ROUTERS),
    "router: token_choice, experts_per_token: 1, interleave: false",
    "router: token_choice, experts_per_token: 3, shared_expert: true",
    "router: expert_choice, shared_expert: true, normalize_gates: true",
    "router: diffmoe, capacity_schedule: {start_step: 0, end_step: 9}",
    f"router: {EXAMPLE_ROUTER}, unconditional_expert: true",
    "router: tests.support.own_layers.ThresholdRouter",
]
WIDE = "model.depth=2", "model.mlp_ratio=4"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = save_home(tmp_path_factory.mktemp("exact"))
    save_dit(home / "dit", "dense", *WIDE)
    save_dit(home / "swiglu", "dense", *WIDE, "model.use_swiglu=true")
    save_dit(home / "modern", "dense", *WIDE, *MODERN_KEYS)
    return home


class DiT:
    """The switch is off by default."""

    on, off, parent, overrides = ", exact_upcycling: true", "", "dit", WIDE

    def child(self, home, moe):
        settings = f"init_from={home / self.parent}", f"model.moe={{{moe}}}", *self.overrides
        return DenoisingRecipe.from_config(tiny_config("unused", "dense", *settings))

    def output(self, recipe, model):
        x = torch.randn(3, 1, 8, 8, generator=torch.Generator().manual_seed(0))
        return model(x, torch.tensor([30.0, 300, 950]), torch.tensor([0, 10, 7])).sample


class SwigluDiT(DiT):
    parent, overrides = "swiglu", (*WIDE, "model.use_swiglu=true")


class ModernDiT(DiT):
    parent, overrides = "modern", (*WIDE, *MODERN_KEYS)


class PixArt:
    """The switch is on by default."""

    on, off, parent = "", ", exact_upcycling: false", "base"
    child = staticmethod(upcycling)

    def output(self, recipe, model):
        conditioning = recipe.data.conditioning
        condition = conditioning.encode(["snow", "", "two owls"], (4, 8, 8), torch.device("cpu"))
        if not hasattr(model.config, "moe"):
            conditioning = recipe.start.stored.network.conditioning()
        return denoise(conditioning, model, condition)


def errors(family, home, moe):
    """In train and in eval mode, relative to the parent's output."""
    recipe = family.child(home, moe)
    model, expected = started(recipe), family.output(recipe, load_model(home / family.parent))
    outputs = (family.output(recipe, model.train(training)) for training in (True, False))
    return [((output - expected).norm() / expected.norm()).item() for output in outputs]


@pytest.mark.parametrize("moe", CASES)
@pytest.mark.parametrize("family", [DiT(), PixArt()], ids=["dit", "pixart"])
def test_every_router_starts_exactly_in_train_and_eval_mode(home, family, moe):
    with logged() as messages:
        assert max(errors(family, home, moe + family.on)) < 1e-6
    assert "compute exactly what the MLPs did." in "".join(messages)
    assert max(errors(family, home, moe + family.off)) > 5e-6


@pytest.mark.parametrize("router", ["token_choice", "expert_choice", "diffmoe", EXAMPLE_ROUTER])
def test_a_swiglu_parent_too(home, router):
    assert max(errors(SwigluDiT(), home, f"router: {router}, exact_upcycling: true")) < 1e-6


@pytest.mark.parametrize("router", ROUTERS)
def test_a_parent_with_the_modern_block_too(home, router):
    assert max(errors(ModernDiT(), home, f"router: {router}, exact_upcycling: true")) < 1e-6


def test_one_kind_of_swiglu_does_not_become_the_other(home):
    child = ModernDiT()
    child.overrides += ("model.mlp=standard", "model.use_swiglu=true")
    with pytest.raises(UserError, match="use SwiGLU with biases, and this model's use SwiGLU"):
        errors(child, home, "router: token_choice")


def test_normalised_gates_spare_promoe_the_wider_shared_expert(home):
    moe = "router: promoe_tc, score: sigmoid, experts_per_token: 2, normalize_gates: true"
    assert max(errors(PixArt(), home, moe)) < 1e-6
    assert started(upcycling(home, moe)).transformer_blocks[1].ff.shared.shape.width == 48


@pytest.mark.parametrize(
    ("family", "moe", "added"),
    [
        # A second MLP of 96 units on tokens of 24, and the router.
        (PixArt(), "router: token_choice", (2 * 24 * 96 + 96 + 24) + 8 * 24),
        (PixArt(), "router: promoe_tc", (2 * 24 * 48 + 48 + 24) + 12 * 24),
        (DiT(), "router: expert_choice, exact_upcycling: true", (2 * 20 * 80 + 80 + 20) + 8 * 20),
    ],
)
def test_the_log_gives_the_cost_in_active_parameters(home, family, moe, added):
    with logged() as messages:
        model = started(family.child(home, moe))
    before = load_model(home / family.parent).num_parameters()
    assert active_parameters(model) == before + added
    cost = f"{before + added:,} active parameters, against the parent's {before:,} (+{added / before:.0%})"
    assert cost in "".join(messages)


@pytest.mark.parametrize("router", ROUTERS)
def test_the_experts_and_the_router_learn_from_an_exact_start(home, router):
    recipe = upcycling(home, f"router: {router}")
    model = started(recipe).train()
    layer, optimizer = model.transformer_blocks[1].ff, torch.optim.SGD(model.parameters(), 1)
    for _ in range(2):
        optimizer.zero_grad()
        PixArt().output(recipe, model).square().mean().backward()
        optimizer.step()
    assert len(layer.experts.down_weight.unique(dim=0)) > 2
    assert layer.experts.up_weight.grad.any()
    assert layer.router.weight.grad.abs().max() > 1e-7


def test_a_shared_expert_that_is_too_narrow_is_refused(home):
    with pytest.raises(UserError, match=r"must hold the MLP's 96 units, but model\.moe\.shared_width is 50"):
        started(upcycling(home, "router: promoe_tc, shared_width: 50"))
