"""RMSNorm, QK-norm and RoPE on every backend that has its own, against the formulas in float64."""

import pytest
import torch
import torch.nn.functional as F

from moediff.kernels import self_check
from moediff.kernels.backend import Backend
from tests.support.kernels import CPU, assert_near, backend, guarded

pytestmark = pytest.mark.usefixtures("seeded_with_nan_in_fresh_memory")

backends = pytest.mark.parametrize("name", ["reference", "fused_cpu", "triton"])
precisions = pytest.mark.parametrize(
    ("dtype", "stored"),
    [
        (torch.float32, torch.float32),
        (torch.bfloat16, torch.float32),
        (torch.float16, torch.float16),
        (torch.bfloat16, torch.bfloat16),
    ],
    ids=str,
)


def leaf(*shape, dtype=torch.float32, scale=1.0):
    return guarded((scale * torch.randn(shape)).to(dtype)).requires_grad_()


def rms_norm(x, gain):
    x = x.double()
    return gain.double() * x / ((x * x).sum(-1, keepdim=True) / len(gain) + 1e-6).sqrt()


def rope(x, phases):
    """Each pair of features is a complex number, which turns when multiplied by exp(i·phase)."""
    pairs = torch.complex(x[..., 0::2].double(), x[..., 1::2].double())
    return torch.view_as_real(pairs * torch.exp(1j * phases[:, :, None].double())).flatten(-2)


def angles_of(phases):
    return guarded(torch.stack([phases.cos(), phases.sin()], dim=-1))


def assert_same_outputs_and_gradients(got, want, inputs, dtype):
    dy = [guarded(torch.randn(output.shape).to(dtype)) for output in got]
    gradients = torch.autograd.grad(got, inputs, dy)
    wanted = torch.autograd.grad(want, inputs, [each.double() for each in dy])
    assert {output.dtype for output in got} == {dtype}
    for ours, exact in zip([*got, *gradients], [*want, *wanted], strict=True):
        assert_near(ours, exact, dtype)


@backends
@precisions
@pytest.mark.parametrize(
    ("shape", "size"), [((3, 19, 13), 1.0), ((2, 1, 264), 1e-3)], ids=["ragged", "near epsilon"]
)
def test_modulated_rms_norm(name, dtype, stored, shape, size):
    samples, _, width = shape
    stream = guarded(size * (1 + torch.randn(shape))).requires_grad_()
    shift, scale, gain = leaf(samples, width), leaf(samples, width), leaf(width, dtype=stored)
    want = rms_norm(stream, gain) * (1 + scale[:, None]) + shift[:, None]

    got = backend(name).modulate(stream, shift, scale, dtype, gain)

    assert_same_outputs_and_gradients([got], [want], [stream, shift, scale, gain], dtype)


@backends
@precisions
@pytest.mark.parametrize(
    ("heads", "width", "size", "has_gains", "angle_samples"),
    [
        (3, 72, 1.0, True, 1),
        (1, 6, 1e-3, True, 2),
        (5, 20, 1.0, False, 2),
        (2, 7, 1.0, True, 0),
        (2, 4, 1.0, False, 0),
    ],
    ids=["both", "both near epsilon", "rope", "qk-norm", "neither"],
)
def test_qk_norm_and_rope(name, dtype, stored, heads, width, size, has_gains, angle_samples):
    qkv = leaf(2, 11, 3, heads, width, dtype=dtype, scale=size)
    gains = [leaf(width, dtype=stored), leaf(width, dtype=stored)] if has_gains else []
    phases = 5 * torch.randn(angle_samples, 11, width // 2)
    want = [qkv[:, :, part].double() for part in range(3)]
    if has_gains:
        want[:2] = map(rms_norm, want, gains)
    if angle_samples:
        want[:2] = [rope(part, phases) for part in want[:2]]

    got = backend(name).rotate(qkv, *(gains or [None, None]), angles_of(phases) if angle_samples else None)

    assert_same_outputs_and_gradients(got, [part.transpose(1, 2) for part in want], [qkv, *gains], dtype)


def attention(backend, stream, terms, gain, projection, query_gain, key_gain, angles):
    qkv = backend.modulate(stream, *terms.unbind(), stream.dtype, gain) @ projection
    parts = backend.rotate(qkv.unflatten(2, (3, 3, 4)), query_gain, key_gain, angles)
    return F.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2)


def attention_inputs():
    parameters = [leaf(12), leaf(12, 36, scale=0.3), leaf(4), leaf(4)]
    return [leaf(2, 5, 12), leaf(2, 2, 12), *parameters, angles_of(torch.randn(1, 5, 2))]


@pytest.mark.parametrize("name", ["fused_cpu", "triton"])
@pytest.mark.parametrize("is_frozen", [False, True], ids=["trained", "frozen"])
def test_gains_are_read_again_in_backward(name, is_frozen):
    """ZeRO-3 frees a parameter after forward, and gathers it into new memory for backward."""
    inputs = attention_inputs()
    gains = [inputs[index].requires_grad_(not is_frozen) for index in (2, 4, 5)]
    trained = [tensor for tensor in inputs if tensor.requires_grad]
    wanted = torch.autograd.grad(attention(backend("reference"), *inputs).square().sum(), trained)

    loss = attention(backend(name), *inputs).square().sum()
    for gain in gains:
        freed, gain.data = gain.data, gain.data.clone()
        freed.fill_(torch.nan)

    for got, want in zip(torch.autograd.grad(loss, trained), wanted, strict=True):
        assert_near(got, want, torch.float32)


@pytest.mark.parametrize("has_gains", [False, True])
def test_the_compiler_traces_one_graph_with_the_same_results(has_gains):
    inputs, fused = attention_inputs(), backend("fused_cpu")
    if not has_gains:
        inputs[4:6] = None, None
    trained = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    compiled = torch.compile(attention, backend="aot_eager", fullgraph=True)

    outputs = [compute(fused, *inputs) for compute in (compiled, attention)]

    torch.testing.assert_close(*([y, *torch.autograd.grad(y.square().sum(), trained)] for y in outputs))


class IgnoresTheGain(Backend):
    name = "ignores the gain"

    def modulate(self, stream, shift, scale, dtype, gain=None):
        return super().modulate(
            stream, shift, scale, dtype, None if gain is None else gain - gain.detach() + 1
        )


class SwapsTheGains(Backend):
    name = "swaps the gains"

    def rotate(self, qkv, query_gain, key_gain, angles):
        return super().rotate(qkv, key_gain, query_gain, angles)


class TurnsOnlyAfterANorm(Backend):
    name = "turns only after a norm"

    def rotate(self, qkv, query_gain, key_gain, angles):
        return super().rotate(qkv, query_gain, key_gain, None if query_gain is None else angles)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_self_check_finds_faults_in_these_operations(dtype):
    cases = self_check.awkward_cases([self_check.Size(2, 9, 16, 24, 4)])
    (trial,) = (trial for title, trial in self_check.trials(cases, CPU, dtype) if self_check.MODERN in title)

    assert [trial.fault(backend(name), repeats=1) for name in ("grouped_mm", "fused_cpu")] == [None, None]
    assert "is off by" in trial.fault(IgnoresTheGain())
    assert "rotation" in trial.fault(SwapsTheGains())
    assert "rotation 1" in trial.fault(TurnsOnlyAfterANorm())
