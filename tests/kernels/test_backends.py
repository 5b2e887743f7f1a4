"""The fused backends against the reference loop in float64."""

import pytest
import torch
import torch.nn.functional as F

from moediff.kernels.plan import Choice
from moediff.kernels.trial import awkward_experts
from moediff.kernels.weights import MlpShape, Weights
from moediff.moe.experts import Experts, FeedForward
from tests.support.kernels import MLPS, TOLERANCES, assert_near, backend, fused_names, guarded, random_weights

EXPERTS, TOKENS = 5, 37

CHOICES = awkward_experts(TOKENS, EXPERTS) | {"no tokens": torch.zeros(0, 1, dtype=torch.long)}

fused = pytest.mark.parametrize("name", fused_names())
with_stream_kernels = pytest.mark.parametrize("name", ["fused_cpu", "triton"])
dtypes = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
activations = pytest.mark.parametrize("mlp", MLPS)
pytestmark = pytest.mark.usefixtures("seeded_with_nan_in_fresh_memory")


def output_and_gradients(compute, name, dtype, x, *parameters):
    x = guarded(x.to(dtype)).requires_grad_()
    parameters = [None if tensor is None else guarded(tensor).requires_grad_() for tensor in parameters]
    y = compute(backend(name), x, *parameters)
    assert y.dtype == dtype
    dy = torch.linspace(-1, 1, y.numel()).view(y.shape).to(y.dtype)
    return [
        y,
        *torch.autograd.grad(y, [x, *(tensor for tensor in parameters if tensor is not None)], guarded(dy)),
    ]


def assert_matches_reference(compute, name, dtype, *inputs):
    wanted = output_and_gradients(compute, "reference", torch.float64, *inputs)
    for got, want in zip(output_and_gradients(compute, name, dtype, *inputs), wanted, strict=True):
        assert_near(got, want, dtype)


def plan_for(backend, expert, gate, max_rows):
    return backend.plan(Choice(expert, gate, EXPERTS, max_rows))


def through_experts(expert, sparse=False):
    def compute(backend, x, gate, *weights):
        plan = plan_for(backend, expert, gate, expert.numel())
        return backend.experts(x, plan, Weights(*weights), 0.5 * x if sparse else None, sparse)

    return compute


def expert_inputs(expert, size, width, mlp):
    weights = random_weights(size, width, mlp, [EXPERTS])
    return torch.randn(len(expert), size), torch.randn(expert.shape), *weights


@fused
@activations
@pytest.mark.parametrize("choice", CHOICES)
def test_experts(name, mlp, choice):
    inputs = expert_inputs(CHOICES[choice], 13, 35, mlp)
    assert_matches_reference(through_experts(CHOICES[choice]), name, torch.float32, *inputs)


@fused
@dtypes
@activations
def test_experts_onto_a_base_computed_again_in_backward(name, dtype, mlp):
    expert = CHOICES["taken by some, none or all"]
    assert_matches_reference(
        through_experts(expert, sparse=True), name, dtype, *expert_inputs(expert, 16, 24, mlp)
    )


@pytest.mark.parametrize(
    "name", ["fused_cpu", "grouped_mm", pytest.param("triton", marks=pytest.mark.thorough)]
)
@dtypes
@activations
def test_experts_that_span_several_ragged_tiles_each_way(name, dtype, mlp):
    """One expert fills its row tiles exactly, and one has a single row in its last."""
    expert = torch.tensor([0] * 128 + [2] * 129 + [3] * 7)[torch.randperm(264)][:, None]
    x, gate, up, up_bias, down, down_bias = expert_inputs(expert, 136, 131, mlp)
    assert_matches_reference(
        through_experts(expert), name, dtype, x / 2, gate, up / 2, up_bias, down, down_bias
    )


@fused
@dtypes
@activations
def test_dense_mlp(name, dtype, mlp):
    def compute(backend, x, *weights):
        return backend.mlp(x, Weights(*weights))

    assert_matches_reference(compute, name, dtype, torch.randn(TOKENS, 13), *random_weights(13, 35, mlp))


@fused
@activations
@pytest.mark.parametrize("rows", [0, 5])
def test_a_stack_of_one_as_an_mlp(name, mlp, rows):
    def compute(backend, x, *weights):
        return backend.mlp(x, Weights(*weights))

    weights = random_weights(13, 35, mlp, [1])
    assert_matches_reference(compute, name, torch.float32, torch.randn(rows, 13), *weights)


@fused
@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("size", [13, 32])
def test_permute_and_combine(name, choice, size):
    expert = CHOICES[choice]
    gate = torch.randn(expert.shape)

    def compute(backend, x):
        plan = plan_for(backend, expert, gate, None)
        return backend.combine(backend.permute(x, plan) * plan.gate[:, None].to(x.dtype), plan, 0.5 * x)

    assert_matches_reference(compute, name, torch.float32, torch.randn(len(expert), size))


@with_stream_kernels
@dtypes
@pytest.mark.parametrize("shape", [(3, 19, 13), (2, 1, 264)], ids=str)
def test_modulate_and_gated_residual(name, dtype, shape):
    def compute(backend, branch, stream, shift, scale, gate):
        exact = torch.promote_types(branch.dtype, torch.float32)
        stream, shift, scale, gate = (tensor.to(exact) for tensor in (stream, shift, scale, gate))
        return backend.modulate(backend.add_gated(stream, gate, branch), shift, scale, branch.dtype)

    terms = torch.randn(3, shape[0], shape[2])
    assert_matches_reference(compute, name, dtype, torch.randn(shape), 3 + torch.randn(shape), *terms)


@with_stream_kernels
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's NumPy warns about infinite tails.
def test_gelu_over_the_whole_range(name):
    h = torch.cat([torch.linspace(-30, 30, 6001), torch.tensor([-1e6, 1e6, torch.nan])])[None]
    exact = h.double().requires_grad_()
    value = F.gelu(exact, approximate="tanh")
    (slope,) = torch.autograd.grad(value.sum(), exact)

    dh, hidden = backend(name).activate_backward(h, torch.ones_like(h))

    for got, want in [
        (backend(name).activate(h, torch.zeros_like(h[0]), False), value),
        (hidden, value),
        (dh, slope),
    ]:
        torch.testing.assert_close(got.double(), want, rtol=2e-6, atol=2e-7, equal_nan=True)


@pytest.mark.parametrize("name", ["reference", "fused_cpu", "grouped_mm", "triton"])
@pytest.mark.parametrize(("swiglu", "bias"), [(True, True), (False, False)])
def test_modules_have_the_biases_that_their_shape_asks_for(name, swiglu, bias):
    shape, x = MlpShape(13, 35, swiglu, bias), torch.randn(TOKENS, 13)
    dense, stack = FeedForward(shape), Experts(1, shape)
    dense.kernel = stack.kernel = name
    stack.load_state_dict({key.replace(".", "_"): value[None] for key, value in dense.state_dict().items()})
    h = dense.up(x)
    want = dense.down(F.silu(h[:, :35]) * h[:, 35:] if swiglu else F.gelu(h, approximate="tanh"))
    wanted = torch.autograd.grad(want.square().sum(), list(dense.parameters()))
    everyone = Choice(torch.zeros(TOKENS, 1, dtype=torch.long), torch.ones(TOKENS, 1), 1, TOKENS)

    assert len(wanted) == 2 + 2 * bias
    for module, y in (dense, dense(x)), (stack, stack(x, everyone)):
        gradients = torch.autograd.grad(y.square().sum(), list(module.parameters()))
        torch.testing.assert_close([y, *(each.squeeze(0) for each in gradients)], [want, *wanted])


def test_cpp_kernels_give_the_same_bits_on_any_number_of_threads():
    expert, cpu = torch.rand(4000, EXPERTS).topk(3).indices, backend("fused_cpu")
    gate, rows, stream = torch.randn(expert.shape), torch.randn(12000, 64), torch.randn(9, 300, 64)
    qkv = torch.randn(9, 300, 3, 1, 64)
    before, results = torch.get_num_threads(), []
    for threads in (1, 3, before):
        torch.set_num_threads(threads)
        plan = plan_for(cpu, expert, gate, None)
        total = cpu.routing.sum_slots(rows, plan.slots, plan.gate, None)
        norm = cpu.modulate_backward(stream.flip(0), stream, stream[:, 0].contiguous(), rows[0])
        rotation = cpu.rotate_backward([stream.view(9, 300, 1, 64)] * 3, qkv, rows[0], rows[1], None)
        results.append([total, *norm, *rotation])
    torch.testing.assert_close(results[0], results[1], rtol=0, atol=0)


def test_cpp_kernels_never_read_a_row_that_does_not_exist():
    routing, rows = backend("fused_cpu").routing, guarded(torch.ones(2, 4))
    index = torch.tensor([2, -1, 1], dtype=torch.int32)
    for moved in routing.gather_rows(rows, index), routing.sum_slots(rows, index[:, None], None, None):
        assert moved.sum(1).tolist() == [0, 0, 4]
    cpu, weights = backend("fused_cpu"), random_weights(4, 4, "gelu", [EXPERTS])
    plan = plan_for(cpu, torch.zeros(3, 1, dtype=torch.long), torch.ones(3, 1), 3)
    with pytest.raises(RuntimeError, match="reads a token that does not exist"):
        cpu.experts(rows, plan, weights)


def test_triton_reaches_past_two_to_the_31_values():
    """Only the last rows of the 4 GiB are touched, so they take no memory."""
    from moediff.kernels.triton import products, sums

    torch.use_deterministic_algorithms(False)
    x, triton = torch.empty(2**27 + 3, 16, dtype=torch.float16), backend("triton")
    x[-3:] = torch.randn(3, 16)
    weights = random_weights(16, 16, "gelu", [EXPERTS]).to(x.dtype)
    near = plan_for(triton, torch.tensor([[0], [4], [0]]), torch.randn(3, 1), 3)
    far = near._replace(token=near.token + 2**27)

    def results(x, plan):
        h, hidden = products.project_up(x, plan, weights)
        return [
            hidden,
            products.hidden_backward(x, h, plan, weights),
            products.weight_gradient(x, plan.token, x, plan.token, plan.offsets, weights.up),
            sums.down_bias_backward(x, plan, weights.down_bias, torch.zeros(3)),
            sums.sum_slots(x, plan.token[:, None], None, None),
        ]

    torch.testing.assert_close(results(x, far), results(x[-3:].clone(), near), rtol=0, atol=0)


@pytest.mark.parametrize("choice", CHOICES)
def test_grouped_mm_never_sees_an_empty_group_or_unaligned_memory(choice, monkeypatch):
    grouped_mm, group_sizes = F.grouped_mm, []

    def recording(left, right, offs):
        assert left.data_ptr() % 16 == right.data_ptr() % 16 == 0
        group_sizes.extend(offs.diff(prepend=offs.new_zeros(1)).tolist())
        return grouped_mm(left, right, offs=offs)

    monkeypatch.setattr(F, "grouped_mm", recording)
    expert = CHOICES[choice]
    inputs = expert_inputs(expert, 16, 24, "gelu")
    x, gate, *weights = (
        torch.cat([torch.ones(1), t.flatten()]).requires_grad_()[1:].view(t.shape) for t in inputs
    )
    through_experts(expert)(backend("grouped_mm"), x, gate, *weights).sum().backward()

    assert min(group_sizes) > 0
    assert {size % 8 for size in group_sizes} == {0}
