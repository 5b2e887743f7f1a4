"""16-bit training on two ranks with split experts."""

import json
from collections import defaultdict
from functools import partial

import pytest
import torch

from moediff.engine.zero.loss_scale import LossScale
from moediff.moe.routers.base import Router
from tests.support.modern import MODERN_KEYS, TREAD, UnitGainsRecipe, save_teacher
from tests.support.ranks import run_on_ranks
from tests.support.runs import make_trainer, tiny_config
from tests.support.watching import Operations

EXPERT_WIDTH = 56  # No other tensor has this size, so it gives the experts' products away.
BASE = ["parallel.expert_parallel=2", f"model.moe.expert_width={EXPERT_WIDTH}", "optimizer.max_grad_norm=0.5"]
BF16_WEIGHTS = ["train.precision=auto", "parallel.deepspeed_config={folder}/bf16.json"]

DTYPE_CASES = {
    "diffmoe": ("diffmoe", "train.precision=bf16"),
    "promoe_tc-grouped_mm": ("promoe_tc", "train.precision=bf16", "model.kernel=grouped_mm"),
    "diffmoe-bf16-weights": ("diffmoe", *BF16_WEIGHTS),
}
# Every expert takes every token, so that rounding cannot change the routing.
EVERY_EXPERT = ["model.moe.experts_per_token=4", "train.micro_batch_size=4", "train.routing_group_size=4"]
UPDATE_CASES = {
    f"{name}-zero{stage}": [f"parallel.zero_stage={stage}", *overrides]
    for name, overrides, stages in [
        ("bf16", ["train.precision=bf16"], (0, 1, 2, 3)),
        ("fp16", ["train.precision=fp16"], (0, 1, 2, 3)),
        ("bf16-weights", BF16_WEIGHTS, (1, 2, 3)),
    ]
    for stage in stages
}
METHODS = [*MODERN_KEYS, TREAD, "repa.teacher={folder}/teacher", "repa.block=1", "repa.projector_width=9"]
METHODS += ["objective.kind=flow", "objective.direction_loss=1", "objective.direction_over=sample"]
METHOD_CASES = {f"{name}-methods": UPDATE_CASES[name] for name in UPDATE_CASES if name.endswith("zero3")}


def trainer_for(cluster, folder, family, *overrides):
    overrides = [override.replace("{folder}", str(folder)) for override in (*BASE, *overrides)]
    return make_trainer(UnitGainsRecipe.from_config(tiny_config("unused", family, *overrides)), cluster)


def observed_dtypes(trainer):
    dtypes, model = defaultdict(set), trainer.model.module
    model.register_forward_pre_hook(lambda _, inputs: dtypes["timesteps"].add(inputs[1].dtype))
    for block in model.blocks:
        block.register_forward_hook(
            lambda _, inputs, output: dtypes["stream"].update([inputs[0].dtype, output.tokens.dtype])
        )
    for router in (module for module in model.modules() if isinstance(module, Router)):
        router.register_forward_hook(lambda _, __, routing: dtypes["scores"].add(routing.choice.gate.dtype))
    with Operations() as operations:
        trainer.step(trainer.batches())

    for name, arguments in operations.seen:
        if (
            name in ("mm", "addmm", "_grouped_mm")
            and any(EXPERT_WIDTH in shape[-2:] and shape[0] != EXPERT_WIDTH for _, shape in arguments)
        ) or name == "experts_forward":
            dtypes["expert matmuls"].update(dtype for dtype, _ in arguments if dtype.is_floating_point)
        elif name == "alltoall_base_" and arguments[0][0].is_floating_point:
            dtypes["exchanged tokens" if len(arguments[0][1]) == 2 else "scores"].add(arguments[0][0])
        elif name in ("topk", "_softmax"):
            dtypes["scores"].add(arguments[0][0])
        elif name in ("sin", "cos"):
            dtypes["timesteps"].add(arguments[0][0])
        elif name == "_allgather_base_":
            dtypes["gathered weights"].add(arguments[0][0])
    dtypes["thresholds"] = {buffer.dtype for buffer in model.buffers()}
    dtypes["ema"] = {values.dtype for values in trainer.ema.values}
    dtypes["masters"] = {shard.master.dtype for shard in trainer.model.stage.held}
    return {name: sorted(map(str, seen)) for name, seen in dtypes.items()}


def first_update(trainer):
    """One step's change to each tensor, put together over the ranks, and the gradient norm."""
    if trainer.loss_scale:
        trainer.loss_scale = LossScale(1024)
    initial = trainer.job.recipe.initial_state()
    result = trainer.step(trainer.batches())
    updates = {name: torch.zeros(tensor.numel()) for name, tensor in initial.items()}
    for shard in trainer.model.stage.owned:
        updates[shard.name][shard.start : shard.stop] = (
            shard.weights - initial[shard.name].flatten()[shard.start : shard.stop]
        )
    for update in updates.values():
        torch.distributed.all_reduce(update)
    return updates, result.grad_norm.item()


def observe_all(cluster, folder):
    results = {}
    for name, arguments in DTYPE_CASES.items():
        results[name] = observed_dtypes(trainer_for(cluster, folder, *arguments))
    for common, cases in ([], UPDATE_CASES), (METHODS, METHOD_CASES):
        make = partial(trainer_for, cluster, folder, "token_choice", *EVERY_EXPERT, *common)
        exact, exact_norm = first_update(make())
        for name, overrides in cases.items():
            updates, norm = first_update(make(*overrides))
            error = max(
                ((updates[key] - want).norm() / want.norm()).item()
                for key, want in exact.items()
                if want.any()
            )
            results[name] = {"update": error, "norm": abs(norm / exact_norm - 1), "exact norm": exact_norm}
    if cluster.is_main:
        (folder / "results.json").write_text(json.dumps(results))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("precision")
    (folder / "bf16.json").write_text('{"bf16": {"enabled": true}}')
    save_teacher(folder / "teacher")
    run_on_ranks(observe_all, 2, folder, timeout=300)
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("name", DTYPE_CASES)
def test_what_is_bf16_and_what_stays_fp32(results, name):
    bf16, fp32 = ["torch.bfloat16"], ["torch.float32"]
    assert results[name] == {
        **dict.fromkeys(["expert matmuls", "exchanged tokens"], bf16),
        **dict.fromkeys(["stream", "timesteps", "scores", "thresholds", "ema", "masters"], fp32),
        "gathered weights": bf16 if name.endswith("weights") else bf16 + fp32,
    }


@pytest.mark.parametrize("name", UPDATE_CASES | METHOD_CASES)
def test_a_clipped_update_equals_fp32s_up_to_rounding(results, name):
    epsilon = torch.finfo(torch.float16 if name.startswith("fp16") else torch.bfloat16).eps
    assert results[name]["exact norm"] > 0.5
    assert 0 < results[name]["update"] < 8 * epsilon
    assert results[name]["norm"] < 2 * epsilon
