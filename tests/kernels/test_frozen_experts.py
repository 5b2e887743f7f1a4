"""Frozen experts and MLPs, with and without adapters: their gradients, and what they cost."""

from contextlib import contextmanager

import pytest
import torch

from moediff.kernels.plan import Choice
from moediff.kernels.trial import awkward_experts
from moediff.kernels.weights import Adapters, LowRank, Weights
from tests.support.kernels import assert_near, backend, fused_names, random_weights

EXPERTS, RANK, SCALE = 3, 2, 0.7
CHOICES = awkward_experts(19, EXPERTS) | {"no tokens": torch.zeros(0, 1, dtype=torch.long)}
SOME = CHOICES["taken by some, none or all"]

TRITON = pytest.param("triton", marks=pytest.mark.thorough)  # Its interpreter is slow.
backends = pytest.mark.parametrize(
    "name", ["reference", *(TRITON if name == "triton" else name for name in fused_names())]
)
pytestmark = pytest.mark.usefixtures("seeded_with_nan_in_fresh_memory")


def adapters_of(weights, kind):
    """`kind` has a letter for each layer: L for LoRA, D for DoRA, and - for no adapter."""

    def adapter(stack, letter):
        _, rows, columns = stack.shape
        a, b = torch.randn(EXPERTS, RANK, columns) / 3, torch.randn(EXPERTS, rows, RANK) / 3
        gain = (0.5 + torch.rand(EXPERTS, rows)).requires_grad_() if letter == "D" else None
        return None if letter == "-" else LowRank(a.requires_grad_(), b.requires_grad_(), gain, SCALE)

    return None if kind == "--" else Adapters(*map(adapter, (weights.up, weights.down), kind))


def merged(stack, adapter):
    if adapter is None:
        return stack
    whole = stack + adapter.scale * adapter.b.double() @ adapter.a.double()
    return whole if adapter.gain is None else adapter.gain[..., None] * whole


def check_against_merged_weights(name, kind, expert, mlp, dtype=torch.float32, sparse=False):
    weights = random_weights(13, 10, mlp, [EXPERTS])
    adapters = adapters_of(weights, kind)
    x, gate = torch.randn(len(expert), 13, requires_grad=True), torch.randn(expert.shape, requires_grad=True)
    inputs = [x, gate, *(each for each in (adapters or Adapters()).flat()[0] if each is not None)]

    def results(name, x, weights, adapters):
        plan = backend(name).plan(Choice(expert, gate, EXPERTS, expert.numel()))
        y = backend(name).experts(x, plan, weights, 0.5 * x if sparse else None, sparse, adapters)
        return [y, *torch.autograd.grad(y, inputs, torch.linspace(-1, 1, y.numel()).view(y.shape).to(y))]

    up, down = map(merged, (weights.up, weights.down), adapters or Adapters())
    wanted = results("reference", x.double(), weights._replace(up=up, down=down), None)
    for got, want in zip(results(name, x.to(dtype), weights, adapters), wanted, strict=True):
        assert_near(got, want, dtype)


@backends
@pytest.mark.parametrize(
    ("kind", "mlp", "dtype", "sparse"),
    [
        ("--", "gelu", torch.float32, False),
        ("--", "swiglu", torch.float32, True),
        ("LL", "swiglu", torch.bfloat16, False),
        ("DD", "gelu", torch.float32, False),
        ("-D", "swiglu", torch.float32, True),
        ("DL", "swiglu with biases", torch.float32, False),
        ("--", "swiglu with biases", torch.bfloat16, False),
        ("L-", "gelu", torch.float32, True),
    ],
    ids=str,
)
def test_gradients_are_those_of_the_merged_weights(name, kind, mlp, dtype, sparse):
    check_against_merged_weights(name, kind, SOME, mlp, dtype, sparse)


@pytest.mark.parametrize("name", ["fused_cpu", "grouped_mm", TRITON])
@pytest.mark.parametrize("choice", CHOICES)
def test_idle_experts_and_spare_rows_do_no_harm(name, choice):
    check_against_merged_weights(name, "DD", CHOICES[choice], "gelu")


@contextmanager
def counting_flops(name, monkeypatch):
    """A list of the matmuls' FLOPs. Those that the profiler cannot see follow from a kernel's arguments."""
    flops = []

    def count(owner, kernel, multiply_adds):
        def counted(*arguments):
            flops.append(2 * multiply_adds(*arguments))
            return original(*arguments)

        original = getattr(owner, kernel)
        monkeypatch.setattr(owner, kernel, counted)

    def for_each_stack(*tensors):
        """A C++ kernel does one product for each stack of matrices that it reads or fills."""
        rows = next(len(each) for each in tensors if each.dtype == torch.int32)
        return rows * sum(each[0].numel() for each in tensors if each is not None and each.dim() == 3)

    if name == "fused_cpu":
        count(torch.ops.moediff_cpu, "experts_forward", for_each_stack)
        count(torch.ops.moediff_cpu, "experts_backward", for_each_stack)
    if name == "triton":
        from moediff.kernels.triton import products

        count(products, "project", lambda _, plan, matrices, *others: len(plan.token) * matrices[0].numel())
        count(products, "hidden_backward", lambda _, h, plan, weights: len(h) * weights.down[0].numel())
        count(products, "weight_gradient", lambda left, *others: len(left) * others[-1][0].numel())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], with_flops=True) as profile:
        yield flops
    flops += [event.flops for event in profile.events() if event.name in ("aten::mm", "aten::addmm")]


@backends
@pytest.mark.parametrize(("kind", "products"), [("trained", 3), ("--", 2), ("LL", 2), ("DD", 2)])
def test_frozen_experts_cost_two_products_and_trained_ones_three(name, kind, products, monkeypatch):
    """The adapters add 7 products of their rank, which `grouped_mm` pads to 8, as it pads the rows."""
    size, expert = 128, torch.arange(EXPERTS).repeat(63)[:, None]
    weights = random_weights(size, size, "gelu", [EXPERTS])
    adapters = None if kind == "trained" else adapters_of(weights, kind)
    weights = Weights._make(each.requires_grad_(kind == "trained") for each in weights)
    x = torch.randn(len(expert), size, requires_grad=True)
    plan = backend(name).plan(Choice(expert, torch.ones(expert.shape), EXPERTS, None))
    with counting_flops(name, monkeypatch) as flops:
        backend(name).experts(x, plan, weights, adapters=adapters).sum().backward()
    forward = 2 * len(x) * 2 * size * size
    assert products <= sum(flops) / forward < products + (0.6 if adapters else 0.15)


@backends
def test_a_frozen_mlp_costs_two_products_and_gives_its_input_the_same_gradient(name, monkeypatch):
    mlp = backend(name).mlp
    weights, gradients = random_weights(16, 24, "gelu", [EXPERTS]).by_expert()[0], []
    x = torch.randn(9, 16, requires_grad=True)
    for is_trained in (False, True):
        own = Weights._make(each.detach().requires_grad_(is_trained) for each in weights)
        with counting_flops(name, monkeypatch) as flops:
            mlp(x, own).sum().backward()
        assert sum(flops) == (2 + is_trained) * 2 * 9 * 2 * 16 * 24
        gradients.append(x.grad)
        x.grad = None
    assert torch.equal(*gradients)
