"""What each of four ranks really allocates, for a model whose weights dwarf its activations."""

import json
from contextlib import ExitStack
from unittest.mock import patch

import pytest

from moediff.checkpoint.folders import find_checkpoint
from moediff.checkpoint.reader import Checkpoint
from moediff.engine.monitor.setup_report import state_bytes
from moediff.engine.saving.state import restore
from moediff.engine.zero import internals
from moediff.recipes.denoise.recipe import DenoisingRecipe
from moediff.tools.bench.meters import PeakMemory
from tests.support.ranks import run_on_ranks
from tests.support.runs import make_trainer, save_now, tiny_config

pytestmark = pytest.mark.thorough

RANKS, DEPTHS = 4, (8, 16)
MODEL = [
    "model.hidden_size=96",
    "model.head_dim=32",
    "model.patch_size=8",
    "train.global_batch_size=4",
    "optimizer.name=adamw",
    "optimizer.lr=1e-4",
]
CASES = {
    "zero3": [],
    "zero3-ep2-bf16": ["parallel.expert_parallel=2", "train.precision=bf16"],
    "zero0-ep4": ["parallel.expert_parallel=4", "parallel.zero_stage=0"],
    "keep-gathered": ["parallel.deepspeed_config={folder}/keep-gathered.json"],
    "kept-by-setting": ["parallel.keep_gathered=true"],
}


class PeakWithGathered(PeakMemory):
    """Flat weights are gathered into storage that is resized in place, which no operation shows."""

    def __init__(self, flats):
        super().__init__()
        self.flats = flats

    def __torch_dispatch__(self, *arguments, **options):
        self.alive["gathered"] = sum(flat.buffer.untyped_storage().nbytes() for flat in self.flats)
        return super().__torch_dispatch__(*arguments, **options)


def measure(recipe, cluster, run):
    """Sizes in bytes. `whole` is the trained weights in fp32; `building` and `forward` are peaks."""
    sizes = {"whole": 4 * recipe.build_model().num_parameters(only_trainable=True)}
    initialize, losses = internals.initialize, recipe.losses

    with ExitStack() as watching:
        building = watching.enter_context(PeakMemory())

        def stop_watching(*arguments):  # From here on, gradients and optimizer state would count too.
            watching.close()
            return initialize(*arguments)

        with patch.object(internals, "initialize", stop_watching):
            trainer = make_trainer(recipe, cluster)

    model, gathered = trainer.model.module, []
    weights = list(model.parameters())

    def note_gathered(*_):
        gathered.append(4 * sum(weight.numel() for weight in weights))

    def note_in_both_passes(block, inputs, output):
        note_gathered()
        output.tokens.register_hook(note_gathered)

    def watched_losses(*arguments):
        with PeakWithGathered(trainer.model.flats) as forward:
            result = losses(*arguments)
        sizes["forward"] = forward.peak
        return result

    for block in model.blocks:
        block.register_forward_hook(note_in_both_passes, prepend=True)
    batches = trainer.batches()
    trainer.step(batches)  # Prefetching and reuse begin once DeepSpeed has traced a step.
    with patch.object(recipe, "losses", watched_losses):
        trainer.step(batches)

    with PeakMemory() as saving:
        save_now(trainer, run)
    with PeakMemory() as loading:
        restore(trainer, Checkpoint(find_checkpoint(run)))

    stacks = [placed for placed in trainer.model.placements if ".experts." in placed.name]
    return sizes | {
        "building": building.peak,
        "gathered": max(gathered),
        "left gathered": sum(flat.buffer.untyped_storage().nbytes() for flat in trainer.model.flats),
        "saving": saving.peak,
        "loading": loading.peak,
        "state": state_bytes(trainer),
        "ema": sum(values.nbytes for values in trainer.ema.values),
        "experts": sorted({stack.size // stack.whole_shape[1:].numel() for stack in stacks}),
    }


def measure_all(cluster, folder):
    results = {}
    for name, overrides in CASES.items():
        overrides = [*MODEL, *(override.format(folder=folder) for override in overrides)]
        configs = [tiny_config("unused", "promoe_tc", f"model.depth={depth}", *overrides) for depth in DEPTHS]
        results[name] = [
            measure(DenoisingRecipe.from_config(config), cluster, folder / f"{name}-{config.model.depth}")
            for config in configs
        ]
    (folder / f"{cluster.rank}.json").write_text(json.dumps(results))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    deepspeed_defaults = {"stage3_max_live_parameters": 10**9, "stage3_max_reuse_distance": 10**9}
    (folder / "keep-gathered.json").write_text(json.dumps({"zero_optimization": deepspeed_defaults}))
    run_on_ranks(measure_all, RANKS, folder, timeout=300)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]


def share(sizes, key):
    return sizes[-1][key] / sizes[-1]["whole"]


def growth(sizes, key):
    """The fraction of the deeper model's extra weights that shows in `key`."""
    shallow, deep = sizes
    return (deep[key] - shallow[key]) / (deep["whole"] - shallow["whole"])


@pytest.mark.parametrize("name", ["zero3", "zero3-ep2-bf16"])
def test_stage_3_holds_its_quarter_and_a_few_blocks_however_deep_the_model(ranks, name):
    for rank in ranks:
        assert 0.25 <= share(rank[name], "building") < 0.3
        assert 0.25 <= share(rank[name], "state") / 4 < 0.3  # Weights, two moments and the EMA.
        assert 0 < share(rank[name], "gathered") < 0.25
        assert growth(rank[name], "gathered") == 0
        assert growth(rank[name], "forward") < 0.2


def test_saving_and_loading_touch_only_a_ranks_own_part(ranks):
    for rank in ranks:
        sizes = rank["zero3-ep2-bf16"]
        assert 0.24 < share(sizes, "saving") / 4 < 0.3
        assert share(sizes, "loading") / 2 < 0.3  # Adam's two moments are made anew.


@pytest.mark.parametrize("name", ["keep-gathered", "kept-by-setting"])
def test_the_measurement_sees_weights_that_are_kept_until_backward(ranks, name):
    assert share(ranks[0][name], "gathered") > 0.9
    assert growth(ranks[0][name], "forward") > 0.9
    assert ranks[0][name][-1]["left gathered"] == 0


def test_a_rank_holds_only_its_own_experts(ranks):
    for rank in ranks:
        assert [rank[name][-1]["experts"] for name in ("zero3", "zero3-ep2-bf16", "zero0-ep4")] == [
            [4],
            [2],
            [1],
        ]
        assert share(rank["zero0-ep4"], "building") < 0.8  # Routed experts are a third of the model.


@pytest.mark.parametrize("name", ["zero3-ep2-bf16", "zero0-ep4"])
def test_the_ema_is_sharded(ranks, name):
    shares = [share(rank[name], "ema") for rank in ranks]
    assert sum(shares) == pytest.approx(1, abs=0.001)
    assert max(shares) < 0.27
