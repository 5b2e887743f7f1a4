import pytest
import torch

from moediff import build_model
from moediff.moe.context import RoutingContext
from tests.support.kernels import backend, needs_megablocks

pytestmark = pytest.mark.thorough

CASES = [
    ("fused_cpu", None),
    ("fused_cpu", "promoe_tc"),
    ("fused_cpu", "expert_choice"),
    ("grouped_mm", "diffmoe"),
    ("grouped_mm", "promoe_ec"),
    ("triton", "token_choice"),
    pytest.param("megablocks", "token_choice", marks=needs_megablocks),
]


@pytest.mark.parametrize(("kernel", "router"), CASES)
def test_a_whole_block_is_one_graph_with_the_eager_gradients(kernel, router):
    torch.manual_seed(0)
    torch.compiler.reset()
    backend(kernel)
    moe = router and {"router": router, "num_experts": 4, "shared_expert": True}
    block = build_model("dit_s", depth=2, hidden_size=12, num_heads=2, moe=moe, kernel=kernel).blocks[1]
    for weight in block.parameters():
        weight.detach().normal_(0, 0.2)
    inputs = torch.randn(2, 8, 12, requires_grad=True), torch.randn(2, 12, requires_grad=True)

    def gradients(module):
        output = module(*inputs, torch.tensor([False, True]), RoutingContext(group_size=2))
        loss = output.tokens.square().mean() + sum(output.losses.values())
        return torch.autograd.grad(loss, [*inputs, *block.parameters()])

    # `fullgraph` raises at the first graph break.
    torch.testing.assert_close(
        gradients(torch.compile(block, fullgraph=True, backend="aot_eager")), gradients(block)
    )
