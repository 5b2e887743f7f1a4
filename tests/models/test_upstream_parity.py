from functools import partial
from itertools import product

import pytest
import torch

from moediff.diffusion.config import FlowConfig
from moediff.diffusion.flow import Flow
from moediff.moe.layer import MoELayer
from tests.support.kernels import backend, needs_megablocks
from tests.support.upstream import MODEL_FILES, assert_matches, load_case, translate, with_prefix

QUICK = ("promoe_tc_top2_softmax", "diffmoe", "tcdit_qknorm_swiglu_shared")
CASES = [
    *product(MODEL_FILES, ["reference", "fused_cpu", "grouped_mm"]),
    # The interpreter is slow. Three files cover both activations and both ways to choose.
    *(pytest.param(name, "triton", marks=[pytest.mark.slow] * (name not in QUICK)) for name in MODEL_FILES),
    # It only moves rows, so one file for each way to choose will do.
    *(
        pytest.param(name, "megablocks", marks=needs_megablocks)
        for name in ("promoe_tc_top2_softmax", "ecdit")
    ),
]

pytestmark = pytest.mark.parametrize(("name", "kernel"), CASES)


@pytest.fixture(autouse=True)
def ready_for_a_cpu(kernel):
    backend(kernel)


def run_recording_layers(model, tensors):
    layers = {}

    def record(index, layer, inputs, output):
        own = layer.finish_losses([output.loss_terms], *inputs[1:]) if output.loss_terms else {}
        layers[index] = output._replace(losses=own | output.losses)

    for index, block in enumerate(model.blocks):
        if isinstance(block.mlp, MoELayer):
            block.mlp.register_forward_hook(partial(record, index))
    return model(tensors["input/x"], tensors["input/t"], tensors["input/y"]), layers


def test_eval_output(name, kernel):
    model, tensors = load_case(name, kernel)
    output, layers = run_recording_layers(model.eval(), tensors)

    for index, layer in layers.items():
        assert_matches(layer.tokens, tensors[f"eval/moe/{index}/output"], f"block {index}")
    assert_matches(output.sample, tensors["eval/output"])
    assert output.losses == {}


def test_training_output_losses_gradients_and_thresholds(name, kernel):
    model, tensors = load_case(name, kernel)
    output, layers = run_recording_layers(model.train(), tensors)
    target = tensors["input/target"]
    mse = Flow(FlowConfig()).errors(output.sample, torch.zeros_like(target), target, None)["mse"].mean()
    total = mse + sum(output.losses.values())
    total.backward()
    for router, statistic in output.statistics.items():
        model.get_submodule(router).observe(statistic)

    assert_matches(output.sample, tensors["train/output"])
    losses = {f"{key}/{index}": loss for index, layer in layers.items() for key, loss in layer.losses.items()}
    for got, want in [
        ({"mse": mse, "total": total, **losses}, with_prefix(tensors, "train/loss/")),
        (
            {key: weight.grad for key, weight in model.named_parameters() if weight.requires_grad},
            translate(with_prefix(tensors, "train/grad/"), model),
        ),
        (dict(model.named_buffers()), translate(with_prefix(tensors, "train/buffer/"), model)),
    ]:
        assert got.keys() == want.keys()
        for key in want:
            assert_matches(got[key], want[key], key)
