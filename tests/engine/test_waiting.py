"""What two ranks with split experts wait for: transfers, and values from the device."""

import json
import traceback
from collections import Counter
from unittest.mock import patch

import pytest
import torch

import moediff
from moediff.distributed import collectives
from moediff.kernels import operators
from moediff.tools.bench.meters import host_reads
from tests.support.ranks import run_on_ranks
from tests.support.runs import FAMILIES, tiny_trainer

pytestmark = pytest.mark.thorough

PACKAGE = f"{moediff.__path__[0]}/"
SPLIT = ["parallel.expert_parallel=2", "model.depth=2"]


def order_of_work(trainer):
    """Transfers of tokens, and the kernels between them, in the MoE layer alone."""
    events = []

    def noting(owner, name, describe):
        original = getattr(owner, name)

        def noted(*arguments):
            events.append(describe(*arguments))
            return original(*arguments)

        return patch.object(owner, name, noted)

    def mlp(*arguments):
        return "shared" if arguments[-1][0].dim() == 2 else "unconditional"

    with (
        noting(collectives._Route, "start", lambda *_: "send"),
        noting(collectives._Route, "finish", lambda _: "wait"),
        noting(operators, "mlp_forward", lambda *a: a[-1][0].shape[-2] == 40 and mlp(*a)),
        noting(operators, "mlp_backward", lambda *a: a[-2][0].shape[-2] == 40 and mlp(*a[:-1])),
        noting(operators, "experts_forward", lambda *_: "routed"),
        noting(operators, "experts_backward", lambda *_: "routed"),
    ):
        trainer.step(trainer.batches())
    return [event for event in events if event]


def reads_by_file(cluster, family, *overrides):
    """Who reads a value in a step: the innermost file of ours that is on the stack."""
    trainer = tiny_trainer(cluster, family, "model.kernel=grouped_mm", *overrides)
    files, stream = Counter(), trainer.batches()
    for _ in range(2):  # ZeRO-3 compares its first traces between ranks.
        trainer.step(stream)
    batches = iter([next(stream)])

    def counting(name):
        original = getattr(torch.Tensor, name)

        def read(tensor, *arguments):
            ours = [
                frame.filename for frame in traceback.extract_stack() if frame.filename.startswith(PACKAGE)
            ]
            files[ours[-1].rpartition("/")[2]] += 1
            return original(tensor, *arguments)

        return patch.object(torch.Tensor, name, read)

    with (
        counting("item"),
        counting("tolist"),
        counting("__float__"),
        counting("__int__"),
        counting("__bool__"),
    ):
        trainer.step(batches)
    return files


def layer_reads(trainer):
    layer, routing = trainer.model.module.blocks[1].mlp, []
    layer.register_forward_pre_hook(lambda _, inputs: routing.append(inputs))
    trainer.step(trainer.batches())
    tokens, is_null, context = routing[0]

    def run():
        output = layer(tokens.detach().requires_grad_(), is_null, context)
        torch.autograd.grad(output.tokens.sum() + sum(output.losses.values()), list(layer.parameters()))

    return host_reads(run, tokens.device)


def observe_all(cluster, folder):
    own_folder = folder / str(cluster.rank)
    own_folder.mkdir()
    results = {
        "order": order_of_work(tiny_trainer(cluster, "promoe_tc", *SPLIT)),
        "step reads": reads_by_file(cluster, "promoe_tc", *SPLIT),
        "layer reads": {
            family: layer_reads(
                tiny_trainer(cluster, family, *SPLIT, "model.kernel=grouped_mm", "parallel.zero_stage=0")
            )
            for family in list(FAMILIES)[1:]
        },
    }
    (own_folder / "results.json").write_text(json.dumps(results))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("waiting")
    run_on_ranks(observe_all, 2, folder, timeout=300)
    return json.loads((folder / "0" / "results.json").read_text())


def test_replicated_experts_work_while_the_tokens_travel_in_both_passes(results):
    forward = ["send", "shared", "wait", "routed", "send", "unconditional", "wait"]
    backward = ["send", "unconditional", "wait", "routed", "send", "shared", "wait"]
    assert results["order"] == forward + backward


def test_a_split_layer_reads_the_device_once_even_in_a_routing_group_that_spans_ranks(results):
    assert results["layer reads"] == dict.fromkeys(list(FAMILIES)[1:], 1)


def test_a_step_reads_nothing_for_the_log(results):
    # The one in stages.py is DeepSpeed's check for overflow.
    assert results["step reads"] == {"dispatch.py": 1, "stepping.py": 1}
