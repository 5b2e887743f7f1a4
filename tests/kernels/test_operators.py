"""Inductor trusts an operator's description of its outputs, so that must be exact."""

import pytest
import torch

from moediff.kernels.plan import Choice
from moediff.kernels.trial import awkward_experts
from moediff.kernels.weights import Weights
from tests.support.kernels import backend, fused_names


def modern_calls(stream, terms, has_gains):
    qkv, gain, angles = torch.randn(2, 3, 3, 5, 4).half(), terms[0].half(), torch.randn(1, 3, 2, 2)
    others = [*(torch.randn(2, 4).half() if has_gains else [None, None]), angles]
    return [
        ("modulate_backward", (stream.half(), stream, terms, gain)),
        ("rotate_forward", (qkv, *others)),
        ("rotate_backward", (*torch.randn(3, 2, 5, 3, 4).half(), qkv if has_gains else None, *others)),
    ]


@pytest.mark.filterwarnings("ignore:overflow")  # The interpreter's NumPy overflows in a sigmoid's tail.
@pytest.mark.parametrize("name", fused_names())
@pytest.mark.parametrize("swiglu", [False, True], ids=["gelu", "swiglu"])
def test_operators_give_the_shapes_strides_and_dtypes_that_they_promise(name, swiglu):
    expert, width = awkward_experts(6, 4)["taken by some, none or all"], 5 * (1 + swiglu)
    plan = backend(name).plan(Choice(expert, torch.randn(expert.shape), 4, None))
    biases = [None, None] if swiglu else [torch.randn(4, width), torch.randn(4, 7)]
    stack = Weights(torch.randn(4, width, 7), biases[0], torch.randn(4, 7, 5), biases[1])
    x, single = torch.randn(6, 7).half(), list(stack.by_expert()[0])
    stream, terms = torch.randn(2, 3, 7), torch.randn(2, 7)
    lora = [torch.randn(4, 2, 7), torch.randn(4, width, 2), None]
    dora = [torch.randn(4, 2, 5), torch.randn(4, 7, 2), torch.randn(4, 7)]
    adapted = list(plan), [*stack, *lora, *([None] * 3 if swiglu else dora)], [0.5, 2.0]
    calls = {
        "sort_slots": (expert, 4),
        "permute": (x, plan.token, plan.slots),
        "combine": (x[plan.token], plan.slots, x),
        "mlp_forward": (x, single),
        "mlp_backward": (x, x, torch.randn(6, width).half(), single, False),
        "experts_forward": (x, list(plan), list(stack), x),
        "experts_backward": (x, x, None, list(plan), list(stack), False),
        "adapted_forward": (x, *adapted, x),
        "adapted_backward": (x, x, None, None, *adapted),
    }
    frozen = {operator: (*calls[operator][:-1], True) for operator in ("mlp_backward", "experts_backward")}
    modern = []
    if name in ("fused_cpu", "triton"):
        calls |= {
            "modulate_forward": (stream, terms, terms, None, x.dtype),
            "modulate_backward": (stream.half(), stream, terms, None),
            "add_gated_forward": (stream, terms, stream.half()),
            "add_gated_backward": (stream, terms, stream.half()),
        }
        modern = modern_calls(stream, terms, has_gains=swiglu)
    for operator, arguments in [*calls.items(), *frozen.items(), *modern]:
        checks = torch.library.opcheck(
            getattr(torch.ops.moediff, operator),
            (name, *arguments),
            test_utils=["test_schema", "test_faketensor"],
        )
        assert set(checks.values()) == {"SUCCESS"}, operator
