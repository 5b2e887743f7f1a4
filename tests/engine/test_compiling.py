"""`train.compile` on two real ranks at ZeRO-3."""

import json
from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters

from moediff.cli.main import main
from tests.support.modern import MODERN_KEYS
from tests.support.ranks import run_on_ranks
from tests.support.runs import tiny_trainer

pytestmark = pytest.mark.thorough

# Family → the compiler's backend, and settings. None stands for the one that the tests are run with.
COMPILED = {
    # One token a sample, so that a weight kept for backward would outweigh all activations.
    "promoe_tc": (None, "parallel.expert_parallel=2", "model.patch_size=8", "model.hidden_size=256"),
    # Its routing group spans both ranks, and its capacity falls for two steps.
    "diffmoe": ("aot_eager", "train.activation_checkpointing=true"),
    "expert_choice": ("aot_eager", *MODERN_KEYS, "tread={first_block: 1, last_block: 1}"),
}


def train_five_steps(trainer):
    batches, saved, graphs = trainer.batches(), {}, []

    def record(tensor):
        if not isinstance(tensor, torch.nn.Parameter):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    norms, before = [], counters["stats"]["unique_graphs"]
    for _ in range(5):
        saved.clear()
        with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            norms.append(trainer.step(batches).grad_norm.item())
        graphs.append(counters["stats"]["unique_graphs"] - before)
    return {"norms": norms, "graphs": graphs, "saved": sum(storage.nbytes() for storage in saved.values())}


def train_all(chosen, cluster, folder):
    results = {}
    for family, (own, *overrides) in COMPILED.items():
        backend = own or chosen
        overrides += ["model.depth=2", "optimizer.lr=1e-3"]
        with torch.compiler.set_stance(force_backend=None if backend == "inductor" else backend):
            results[family] = [
                train_five_steps(tiny_trainer(cluster, family, *overrides, f"train.compile={switch}"))
                for switch in ("false", "true")
            ]
    (folder / f"{cluster.rank}.json").write_text(json.dumps(results))


# The first chooses what to save for backward as Inductor does, and spares its minute of compiling C++.
@pytest.fixture(
    scope="module", params=["aot_eager_decomp_partition", pytest.param("inductor", marks=pytest.mark.slow)]
)
def results(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiling")
    run_on_ranks(partial(train_all, request.param), 2, folder, timeout=600)
    return json.loads((folder / "0.json").read_text())


@pytest.mark.parametrize("family", COMPILED)
def test_compiled_training_follows_eager_training(results, family):
    eager, compiled = results[family]
    assert compiled["norms"] == pytest.approx(eager["norms"], rel=1e-4)
    assert eager["graphs"][-1] == 0 < compiled["graphs"][2] == compiled["graphs"][-1]


def test_compilation_waits_for_the_capacity_schedule_to_end(results):
    assert results["diffmoe"][1]["graphs"][:2] == [0, 0]


def test_compiled_blocks_keep_no_gathered_weights_for_backward(results):
    eager, compiled = results["promoe_tc"]
    modulation_weight = 4 * 6 * 256**2
    assert compiled["saved"] < eager["saved"] + modulation_weight / 10


def test_without_a_compiler_it_is_refused(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert main(["train", "--config", "digits", "train.compile=true"]) == 2
    assert "train.compile needs a compiler" in capsys.readouterr().err
