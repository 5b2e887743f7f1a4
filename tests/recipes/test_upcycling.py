import logging
from itertools import pairwise

import pytest
import torch

from demos.upcycle_digits import held_out_loss, loss_at_start
from moediff.checkpoint.writer import Piece
from moediff.data.stream import ExampleStream
from moediff.engine.job import job_of
from moediff.engine.models import Models
from moediff.errors import UserError
from moediff.families.dit import warm_start
from moediff.inference.exporting import export
from moediff.inference.loading import OpenOptions, load_model
from moediff.moe.context import RoutingContext
from moediff.recipes.denoise.recipe import DenoisingRecipe
from moediff.tools.importing.run_folder import write_run
from tests.support.own_layers import EXAMPLE_ROUTER
from tests.support.plain import filled
from tests.support.ranks import start_training
from tests.support.runs import TINY, RandomWeightsRecipe, tiny_config

SWIGLU = "model.use_swiglu=true"
X = torch.randn(4, 1, 8, 8, generator=torch.Generator().manual_seed(0))
T, Y = torch.tensor([30.0, 300, 600, 950]), torch.tensor([0, 3, 10, 7])  # 10 is the null label.


def save(recipe, state, run):
    pieces = [Piece(f"weights/{name}", tensor.shape, 0, tensor.flatten()) for name, tensor in state.items()]
    write_run(run, recipe.config, recipe.network, 0, pieces)
    return run


@pytest.fixture(scope="module")
def parents(tmp_path_factory):
    """With random weights and biases, by whether they use SwiGLU. Their MLPs have 30 units."""
    runs = {}
    for swiglu in (False, True):
        recipe = RandomWeightsRecipe.from_config(tiny_config("unused", "dense", *[SWIGLU] * swiglu))
        runs[swiglu] = save(recipe, recipe.initial_state(), tmp_path_factory.mktemp("parent"))
    return runs


@pytest.fixture
def log(caplog, monkeypatch):
    """Directly, since a command that another test ran keeps the package's records from the root logger."""
    monkeypatch.setattr(warm_start.logger, "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, warm_start.logger.name)
    return caplog


def child(parent, moe, *overrides):
    settings = [f"init_from={parent}", f"model.moe={{{moe}}}", *overrides]
    return DenoisingRecipe.from_config(tiny_config("unused", "dense", *settings))


def started(recipe):
    return filled(recipe.build_model(), recipe.initial_weights())


def error(model, parent):
    expected = load_model(parent)(X, T, Y).sample
    output = model(X, T, Y, routing=RoutingContext(step=0)).sample
    return ((output - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(
    ("moe", "swiglu"),
    [
        ("router: promoe_tc", False),  # Here the shared expert, of 2D, has room for all.
        ("router: promoe_ec, shared_width: 30, unconditional_expert: false", False),
        ("router: promoe_tc, score: softmax, experts_per_token: 12, shared_width: 11", False),
        ("router: diffmoe, shared_expert: true", False),
        ("router: diffmoe, experts_per_token: 8, expert_width: 37", True),
        ("router: expert_choice, experts_per_token: 8, shared_expert: true", False),
        ("router: expert_choice, shared_expert: true, shared_width: 33", True),
        ("router: token_choice, experts_per_token: 8, shared_expert: true, interleave: false", True),
    ],
)
def test_exact_starts(parents, log, moe, swiglu):
    model = started(child(parents[swiglu], moe, *[SWIGLU] * swiglu))
    assert "compute exactly what the MLPs did." in log.text
    assert error(model.train(), parents[swiglu]) < 1e-6
    assert error(model.eval(), parents[swiglu]) < 1e-6


@pytest.mark.parametrize("router", ["expert_choice", "diffmoe"])
def test_a_capacity_schedule_starts_exactly_in_training_only(parents, log, router):
    model = started(
        child(parents[False], f"router: {router}, capacity_schedule: {{start_step: 0, end_step: 9}}")
    )
    assert "but not in eval mode" in log.text
    assert error(model.train(), parents[False]) < 1e-6 < 1e-3 < error(model.eval(), parents[False])


@pytest.mark.parametrize(("picks", "swiglu"), [(1, False), (3, True)])
def test_token_choice_starts_nearly_exactly_and_uses_its_experts(parents, picks, swiglu):
    moe = f"router: token_choice, experts_per_token: {picks}"
    model = started(child(parents[swiglu], moe, *[SWIGLU] * swiglu))
    tokens = torch.randn(8, 16, 20, generator=torch.Generator().manual_seed(0))
    expected = load_model(parents[swiglu]).blocks[1].mlp(tokens)
    for training in (False, True):
        output = model.train(training).blocks[1].mlp(tokens, torch.zeros(8).bool(), RoutingContext())
        assert (output.tokens - expected).norm() < 1.5e-3 * expected.norm()
        assert error(model, parents[swiglu]) < 1e-3
    assert output.metrics["expert_load"].min() > 0


@pytest.mark.parametrize("swiglu", [False, True])
def test_a_users_router_with_normalised_gates_starts_from_the_parents_output(parents, log, swiglu):
    moe = f"router: {EXAMPLE_ROUTER}, experts_per_token: 2, settings: {{scale: 3}}"
    assert error(started(child(parents[swiglu], moe, *[SWIGLU] * swiglu)), parents[swiglu]) < 1e-5
    assert "scaled by 0.333. Every token's gates have the same sum" in log.text


def test_promoe_with_split_units_is_exact_for_the_null_label_only(parents, log):
    model = started(child(parents[False], "router: promoe_tc, shared_width: 15, expert_width: 15"))
    assert "15 in the shared expert, and 15 in each routed expert" in log.text
    assert "not exact" in log.text
    errors = (model(X, T, Y).sample - load_model(parents[False])(X, T, Y).sample).flatten(1).norm(dim=1)
    assert (errors < 1e-5).tolist() == (Y == 10).tolist()


@pytest.mark.parametrize(("router", "swiglu"), [("promoe_tc", False), ("expert_choice", True)])
def test_the_gates_get_the_weakest_units_of_each_layer(tmp_path, router, swiglu):
    recipe = RandomWeightsRecipe.from_config(tiny_config("unused", "dense", *[SWIGLU] * swiglu))
    state = recipe.initial_state()
    state["blocks.1.mlp.down.weight"][:, :15] = 0
    state["blocks.3.mlp.up.weight"][-30::2] = 0  # For SwiGLU, of the second factor alone.
    if not swiglu:
        state["blocks.3.mlp.up.bias"][::2] = 0
    parent = save(recipe, state, tmp_path)
    moe = f"router: {router}, shared_expert: true, shared_width: 15"
    assert error(started(child(parent, moe, *[SWIGLU] * swiglu)), parent) < 1e-6


@pytest.mark.parametrize("moe", ["router: token_choice", "router: promoe_tc"])
def test_copied_and_silent_experts_diverge(parents, moe):
    model = started(child(parents[False], moe)).train()
    layer, optimizer = model.blocks[1].mlp, torch.optim.SGD(model.parameters(), 0.1)
    assert torch.equal(*layer.experts.down_weight[:2])
    for _ in range(2):
        optimizer.zero_grad()
        model(X, T, Y).sample.square().mean().backward()
        optimizer.step()
    assert len(layer.experts.down_weight.unique(dim=0)) > 2
    assert layer.experts.up_weight.grad.any()
    assert layer.router.weight.grad.any()


@pytest.mark.parametrize(
    ("moe", "swiglu"),
    [
        ("router: promoe_tc, shared_width: 11", False),
        ("router: diffmoe, expert_width: 33, shared_expert: true", True),
    ],
)
def test_any_range_can_be_made_alone(parents, moe, swiglu):
    recipe = child(parents[swiglu], moe, *[SWIGLU] * swiglu)
    read = recipe.initial_weights()
    for name, tensor in started(recipe).blocks[1].mlp.state_dict(prefix="blocks.1.mlp.").items():
        cuts = [0, 1, tensor.numel() // 3, tensor.numel() // 2, tensor.numel()]
        pieces = [read(name, start, stop) for start, stop in pairwise(cuts)]
        assert torch.equal(torch.cat(pieces), tensor.flatten()), name


def test_spare_units_depend_on_the_seed_and_the_expert(parents):
    def spare(*overrides, experts=4):
        moe = f"router: token_choice, expert_width: 33, num_experts: {experts}"
        return started(child(parents[False], moe, *overrides)).blocks[1].mlp.experts.up_weight[:, 30:]

    first = spare()
    assert len(first.unique(dim=0)) == 4
    assert torch.equal(spare(experts=2), first[:2])
    assert not torch.equal(spare("seed=1"), first)


@pytest.mark.parametrize(
    ("moe", "swiglu", "overrides", "message"),
    [
        ("router: promoe_tc", True, [SWIGLU], "promoe_tc has only GELU"),
        ("router: token_choice", False, [SWIGLU], "Set model.use_swiglu=false"),
        ("router: diffmoe", True, [], "Set model.use_swiglu=true"),
        ("router: promoe_ec, shared_width: 10, expert_width: 19", False, [], "expert_width to 20 or more"),
        ("router: token_choice", False, ["model.hidden_size=16"], "hidden_size was 20 and is now 16"),
        ("router: token_choice", False, ["model.depth=2"], "depth was 4 and is now 2"),
        ("router: token_choice", False, ["model.mlp_ratio=2"], "mlp_ratio was 1.5 and is now 2"),
    ],
)
def test_what_cannot_fit_is_refused(parents, moe, swiglu, overrides, message):
    with pytest.raises(UserError, match=message):
        child(parents[swiglu], moe, *overrides).initial_weights()


def test_an_export_upcycles_like_its_run(parents, tmp_path):
    export(parents[False], tmp_path / "export", None, "pipeline", OpenOptions())
    states = [
        started(child(path, "router: diffmoe")).state_dict() for path in (parents[False], tmp_path / "export")
    ]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_another_objective_is_pointed_out(parents, log):
    child(parents[False], "router: token_choice", "objective.kind=ddpm").initial_weights()
    assert "trained with objective.kind=flow" in log.text


def test_default_families_start_within_a_tenth_of_a_trained_parents_loss(tmp_path):
    shape = "model={hidden_size: 32, num_heads: 2, head_dim: null, mlp_ratio: 4, depth: 2}"
    settings = [shape, "validation.samples=64"]
    recipe = DenoisingRecipe.from_config(tiny_config("unused", "dense", *settings))
    model, stream = started(recipe).train(), ExampleStream(recipe.examples, 0)
    model.blocks[0].requires_grad_(False)  # It stays the identity, and leaves all work to the upcycled block.
    optimizer = torch.optim.Adam(model.parameters(), 6e-3, fused=True)
    for step in range(250):
        batch = stream.batch(range(16 * step, 16 * step + 16))
        optimizer.zero_grad()
        job_of(recipe).losses(Models(model, model), batch, RoutingContext()).losses["mse"].backward()
        optimizer.step()
    parent, limit = save(recipe, model.state_dict(), tmp_path), 1.1 * held_out_loss(recipe, model)

    for router in ("token_choice", "promoe_tc"):
        assert loss_at_start(child(parent, f"router: {router}", *settings)) < limit
    # The parent needs this MLP, or the limit would hold whatever the experts were.
    for weight in model.blocks[1].mlp.parameters():
        weight.detach().zero_()
    assert held_out_loss(recipe, model) > limit


@pytest.mark.thorough
def test_sharded_ranks_start_from_the_same_weights(parents, tmp_path):
    moe, run = "router: promoe_tc, shared_width: 11", tmp_path / "run"
    settings = [f"output_dir={run}", f"init_from={parents[False]}", f"model.moe={{{moe}}}"]
    settings += ["parallel.expert_parallel=2", "optimizer.lr=0", "train.steps=1"]
    with start_training(2, tmp_path, ["--config", str(TINY), *settings]) as ranks:
        ranks.expect(0, 0)
    expected = started(child(parents[False], moe)).state_dict()
    torch.testing.assert_close(load_model(run, "live").state_dict(), expected, rtol=0, atol=0)
    assert (run / "train.log").read_text().count("Upcycled 2 MLP(s)") == 1
