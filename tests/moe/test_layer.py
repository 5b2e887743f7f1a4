import pytest
import torch
import torch.nn.functional as F

from moediff import build_model
from moediff.kernels.plan import make_plan
from moediff.moe.context import RoutingContext
from moediff.tools.bench.meters import host_reads, saved_bytes
from tests.support.kernels import CPU

ROUTERS = ["token_choice", "expert_choice", "diffmoe", "promoe_tc", "promoe_ec"]
SAMPLES, LENGTH, SIZE, EXPERTS = 4, 16, 16, 4
NO_NULL = torch.zeros(SAMPLES, dtype=torch.bool)


def make_layer(router, kernel="auto", **moe):
    torch.manual_seed(0)
    moe = {"router": router, "num_experts": EXPERTS, **moe}
    model = build_model("dit_s", hidden_size=SIZE, num_heads=2, depth=2, moe=moe, kernel=kernel)
    return model.blocks[1].mlp, torch.randn(SAMPLES, LENGTH, SIZE)


def loads(layer, tokens, **context):
    return make_plan(layer.router(tokens, ~NO_NULL, RoutingContext(**context)).choice).offsets.diff().tolist()


@pytest.mark.parametrize("kernel", ["fused_cpu", "grouped_mm"])
def test_promoe_layer_saves_at_most_45_mib(kernel):
    layer = build_model("promoe_s", depth=2, kernel=kernel).blocks[1].mlp
    tokens, is_null = torch.randn(16, 256, 384, requires_grad=True), torch.arange(16) < 2
    # The input and two pre-activations alone are 30 MiB.
    assert 30 * 2**20 <= saved_bytes(lambda: layer(tokens, is_null, RoutingContext()), layer) <= 45 * 2**20


def test_promoe_s_at_depth_4_saves_at_most_365_mib():
    model = build_model("promoe_s", depth=4)
    inputs = torch.randn(16, 4, 32, 32), torch.rand(16), torch.tensor([1000, 1000, *range(14)])
    # Each block keeps 14 tensors of 6 MiB.
    assert 336 * 2**20 <= saved_bytes(lambda: model(*inputs), model) <= 365 * 2**20


@pytest.mark.parametrize("router", ROUTERS)
def test_forward_changes_no_state(router):
    layer, tokens = make_layer(router)
    before = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    random_state = torch.get_rng_state()

    layer(tokens, NO_NULL, RoutingContext())

    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("router", ROUTERS)
def test_training_pass_of_the_gpu_backend_reads_no_values(router):
    """Meta tensors have shapes only, so any read by the host would raise."""
    layer, tokens = make_layer(router, "grouped_mm")
    layer.to("meta", torch.bfloat16)
    tokens = tokens.to("meta").requires_grad_()
    routing = layer.router.route(tokens, ~NO_NULL.to("meta"), RoutingContext(group_size=2))
    output = layer.experts(tokens.flatten(0, 1).bfloat16(), routing.choice)
    (output.sum() + sum(routing.losses.values())).backward()
    assert tokens.grad.shape == tokens.shape


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize(
    ("kernel", "has_reads"), [("triton", False), ("grouped_mm", False), ("reference", True)]
)
def test_host_reads_of_a_whole_layer_on_one_rank(router, kernel, has_reads):
    layer, tokens = make_layer(router, kernel)

    def run():
        output = layer(tokens.requires_grad_(), torch.arange(SAMPLES) == 1, RoutingContext(group_size=2))
        (output.tokens.sum() + sum(output.losses.values())).backward()

    assert (host_reads(run, CPU) > 0) == has_reads


@pytest.mark.parametrize(("router", "moe"), [("promoe_tc", {"balance_weight": 1}), ("promoe_ec", {})])
def test_all_null_batch_gives_zero_losses_and_a_gradient_for_every_weight(router, moe):
    layer, tokens = make_layer(router, **moe)
    output = layer(tokens, ~NO_NULL, RoutingContext())
    (output.tokens.square().sum() + sum(output.losses.values())).backward()

    assert {loss.item() for loss in output.losses.values()} == {0}
    for name, weight in layer.named_parameters():
        assert weight.grad.isfinite().all()
        assert weight.grad.any() == name.startswith(("unconditional", "shared")), name


@pytest.mark.parametrize("router", ["expert_choice", "diffmoe"])
@pytest.mark.parametrize(("step", "capacity"), [(0, 4), (10, 4), (15, 2.5), (20, 1), (99, 1), (None, 1)])
def test_capacity_schedule(router, step, capacity):
    layer, tokens = make_layer(router, capacity_schedule={"start_step": 10, "end_step": 20})
    even_share = SAMPLES * LENGTH // EXPERTS
    assert loads(layer, tokens, step=step) == [even_share * capacity] * EXPERTS
    assert loads(layer.eval(), tokens, step=step) == [even_share] * EXPERTS


@pytest.mark.parametrize(
    ("router", "load"), [("expert_choice", SAMPLES), ("diffmoe", 1), ("promoe_ec", SAMPLES)]
)
def test_capacity_never_rounds_down_to_nothing(router, load):
    assert loads(*make_layer(router, experts_per_token=0.01)) == [load] * EXPERTS


def test_diffmoe_thresholds_start_at_their_first_measurement_and_then_set_the_eval_load():
    layer, tokens = make_layer("diffmoe")
    router = layer.router
    demand = router.predictor(tokens).sigmoid().flatten(0, 1).sort(0, descending=True).values.detach()

    router.observe(layer(tokens, NO_NULL, RoutingContext()).statistic)
    torch.testing.assert_close(router.threshold, demand[15])
    router.observe(torch.ones(EXPERTS))
    torch.testing.assert_close(router.threshold, 0.95 * demand[15] + 0.05)

    router.threshold.copy_(torch.stack([demand[0, 0], demand[3, 1], demand[40, 2], demand[-1, 3] / 2]))
    assert loads(layer.eval(), tokens) == [0, 3, 40, 64]


def test_sigmoid_scores_and_balance_per_sample():
    options = {"score": "sigmoid", "experts_per_token": 2, "balance_weight": 0.3, "balance_per_sample": True}
    layer, tokens = make_layer("promoe_tc", **options)
    routed = torch.tensor([True, False, True, True])

    routing = layer.router(tokens, routed, RoutingContext())

    scores = F.cosine_similarity(tokens[routed][:, :, None], layer.router.weight, dim=-1).sigmoid()
    gates, picks = scores.topk(2)
    torch.testing.assert_close(routing.choice.gate.view(SAMPLES, LENGTH, 2)[routed], gates)
    balances = [
        sample.softmax(-1).mean(0) @ (EXPERTS * chosen.flatten().bincount(minlength=EXPERTS) / chosen.numel())
        for sample, chosen in zip(scores, picks, strict=True)
    ]
    torch.testing.assert_close(routing.losses["load_balance"], 0.3 * sum(balances) / 3)


def test_contrast_on_best_tokens_ignores_second_picks():
    def contrast(**moe):
        layer, tokens = make_layer("promoe_tc", **moe)
        return layer(tokens, NO_NULL, RoutingContext()).losses["contrastive"]

    assert (
        contrast(experts_per_token=2, contrastive_tokens="best")
        == contrast()
        != contrast(experts_per_token=2)
    )
