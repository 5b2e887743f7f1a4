import json
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from moediff import build_model
from moediff.cli.main import main
from moediff.config.loading import load_config
from moediff.distributed.cards import CARDS
from moediff.engine.monitor.setup_report import state_bytes
from moediff.engine.plan import plan_run
from moediff.engine.zero.deepspeed_file import read_deepspeed_file
from moediff.errors import UserError
from moediff.families.dit.activations import Activations
from moediff.models.dit import meta_model
from moediff.moe.counting import active_parameters
from moediff.recipes.denoise.presets import PretrainConfig
from moediff.recipes.denoise.recipe import DenoisingRecipe
from moediff.tools.bench.meters import PeakMemory, saved_bytes
from moediff.tools.plan import report
from moediff.tools.plan.advice import workload_of
from moediff.tools.plan.estimate import Setup, estimate
from moediff.tools.plan.timing import Hardware
from moediff.tools.plan.traffic import traffic
from tests.support.ranks import ROOT, run_on_ranks
from tests.support.runs import make_trainer, tiny_config

RANKS = 4
MODEL = [
    "model.hidden_size=48",
    "model.depth=2",
    "model.num_classes=10",
    "optimizer.name=adamw",
    "optimizer.lr=1e-4",
]
LAYOUTS = {
    "zero0-ep4": ("expert_choice", 0, 4),
    "zero1-ep2": ("expert_choice", 1, 2, "train.precision=bf16", "train.activation_checkpointing=true"),
    "zero2": ("dense", 2, 1, "optimizer.name=sgd", "optimizer.momentum=0.9"),
    "zero2-ep4": ("diffmoe", 2, 4),
    "zero1-muon": ("promoe_ec", 1, 2, "optimizer.name=muon"),
    "zero3": ("promoe_ec", 3, 1, "train.precision=bf16"),
    "zero3-ep4": ("expert_choice", 3, 4, "train.micro_batch_size=2"),
    "zero3-bf16-weights": ("token_choice", 3, 4, "parallel.deepspeed_config={}", "train.precision=bf16"),
    "zero3-offload": ("promoe_tc", 3, 2, "parallel.deepspeed_config=zero3_offload"),
    "sequence": ("dense", 3, 1, "parallel.sequence_parallel=2", "model.num_heads=4", "ema.enabled=false"),
}


def measure(config, cluster):
    trainer, exchange, sent = (
        make_trainer(DenoisingRecipe.from_config(config), cluster),
        dist.all_to_all_single,
        [],
    )

    def counting(
        output, input, output_split_sizes=None, input_split_sizes=None, *, group=dist.group.WORLD, **keywords
    ):
        kept = input_split_sizes[group.rank()] if input_split_sizes else len(input) // group.size()
        if input.is_floating_point() and len(input):
            sent.append((len(input) - kept) * input[0].nbytes)
        return exchange(output, input, output_split_sizes, input_split_sizes, group=group, **keywords)

    with patch.object(dist, "all_to_all_single", counting):
        trainer.step(trainer.batches())
    workload, setup = (
        workload_of(trainer.job),
        Setup(config, trainer.layout, read_deepspeed_file(config)),
    )
    planned = estimate(workload, setup)
    return {
        "state": (planned.state + planned.offloaded, max(cluster.gather(state_bytes(trainer)))),
        "all_to_all": (traffic(workload, setup).all_to_all, sum(cluster.gather(sum(sent))) / RANKS),
    }


def measure_all(cluster, folder):
    results = {}
    for name, (family, stage, size, *overrides) in LAYOUTS.items():
        overrides = [override.format(folder / "bf16.json") for override in overrides]
        layout = [f"parallel.zero_stage={stage}", f"parallel.expert_parallel={size}"]
        results[name] = measure(tiny_config("unused", family, *MODEL, *layout, *overrides), cluster)
    if cluster.is_main:
        (folder / "results.json").write_text(json.dumps(results))


@pytest.fixture(scope="module")
def four_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plan")
    (folder / "bf16.json").write_text(json.dumps({"bf16": {"enabled": True}}))
    run_on_ranks(measure_all, RANKS, folder, timeout=240)
    return json.loads((folder / "results.json").read_text())


@pytest.mark.thorough
@pytest.mark.parametrize("name", LAYOUTS)
def test_state_is_within_5_percent_of_the_fullest_real_rank(four_ranks, name):
    planned, real = four_ranks[name]["state"]
    assert planned == pytest.approx(real, rel=0.05)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["zero3", "zero0-ep4", "zero1-ep2", "zero2-ep4", "zero3-ep4"])
def test_all_to_all_bytes_are_exact_where_experts_are_evenly_loaded(four_ranks, name):
    planned, real = four_ranks[name]["all_to_all"]
    assert planned == real


@pytest.mark.thorough
def test_all_to_all_bytes_of_a_sequence_group_leave_out_only_the_output(four_ranks):
    planned, real = four_ranks["sequence"]["all_to_all"]
    gradient_of_output = 8 * 16 * 8 // 2 * 4  # Samples, tokens, values a token, of which half leave; fp32.
    assert planned == real - gradient_of_output


MODELS = {
    "dense": {"qk_norm": True},
    "token_choice": {"use_swiglu": True, "moe": {"router": "token_choice", "experts_per_token": 2}},
    "expert_choice": {"moe": {"router": "expert_choice", "shared_expert": True}},
    "diffmoe": {"moe": {"router": "diffmoe"}},
    "promoe_tc": {"moe": {"router": "promoe_tc"}},
    "promoe_ec": {"moe": {"router": "promoe_ec"}},
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("kernel", "is_16_bit"),
    [
        ("fused_cpu", False),
        ("fused_cpu", True),
        ("grouped_mm", False),
        ("grouped_mm", True),
        ("reference", False),
    ],
)
def test_activations_are_within_5_percent_of_what_autograd_saves(name, kernel, is_16_bit):
    small = {"hidden_size": 64, "num_heads": 2, "depth": 2, "class_dropout_prob": 0.25}
    torch.manual_seed(0)
    model = build_model("dit_s", **small, **MODELS[name], kernel=kernel)
    inputs = torch.randn(4, 4, 32, 32), torch.rand(4), torch.tensor([0, 1, 2, 1000])
    with torch.autocast("cpu", enabled=is_16_bit):
        real = saved_bytes(lambda: model(*inputs), model)
    planned = Activations(model.settings, 4, 2 if is_16_bit else 4, casts_weights=is_16_bit, on_gpu=False)
    assert planned.saved_bytes() == pytest.approx(real, rel=0.05)


@pytest.mark.parametrize(
    ("preset", "total", "active"),
    [
        ("dit_b", 130_512_416, 130_512_416),
        ("tcdit_l_e8", 1_163_274_272, 458_201_120),
        ("diffmoe_b_e8", 332_471_888, 134_129_744),
        ("promoe_ec_l", 1_062_684_704, 458_262_560),
    ],
)
def test_parameter_counts_are_those_of_upstreams_models(preset, total, active):
    model = meta_model(load_config(PretrainConfig, preset).model)
    assert (model.num_parameters(), active_parameters(model)) == (total, active)


def plan_report(name, overrides, nodes, gpus, gib):
    return report.plan_report(name, overrides, Hardware(nodes, gpus, "h100", CARDS["h100"]._replace(gib=gib)))


def table(lines):
    """The verdict for each ZeRO stage and EP size."""
    rows = [line.lstrip("* ").split(maxsplit=8) for line in lines if line.startswith(("*  ", "    "))]
    return {(int(row[0]), int(row[1])): row[-1] for row in rows}


def test_promoe_xl_on_64_nodes_names_what_would_work_and_allocates_nothing(capsys):
    with PeakMemory() as memory:
        assert main(["plan", "--config", "promoe_xl", "--nodes", "64", "--gpus", "8"]) == 0
    output = capsys.readouterr().out

    assert memory.peak < 2**20
    assert "1,567,733,792 in all, 675,339,296 active" in output
    assert "not a valid layout" in output
    assert "runs on 1, 2, 4, 8, 16 or 32 such node(s)" in output
    assert "is for train.global_batch_size=512\n" in output
    assert "Estimates" in output
    assert table(output.splitlines()) == {(stage, size): "yes" for stage in range(4) for size in (1, 2, 4)}


@pytest.mark.parametrize(("nodes", "gpus"), [(1, 1), (1, 6), (3, 4), (2, 8), (5, 7)])
def test_the_layouts_shown_are_those_that_training_accepts(nodes, gpus):
    asked = ["parallel.expert_parallel=4", "train.micro_batch_size=16"]
    lines = plan_report("promoe_s", asked, nodes, gpus, 80)
    fixed = [word for line in lines if line.startswith("The rest") for word in line.split() if "=" in word]

    def is_accepted(*overrides):
        config = load_config(PretrainConfig, "promoe_s", [*asked, *overrides])
        try:
            return bool(plan_run(config, config.model.moe, nodes * gpus))
        except UserError:
            return False

    assert is_accepted() == (not fixed)
    assert is_accepted(*fixed)
    sizes = {size for size in range(1, 13) if is_accepted(*fixed, f"parallel.expert_parallel={size}")}
    assert {size for _, size in table(lines)} == sizes


def test_a_sequence_group_shares_activations_and_a_size_that_cannot_work_is_fixed():
    lines = plan_report("dit_s", ["parallel.sequence_parallel=8"], 1, 8, 80)
    assert "The rest of this plan is for parallel.sequence_parallel=4" in lines  # It has 6 heads.
    assert "Batch: 256 = 2 sequence group(s) of 4 ranks × 64 samples × 2 accumulated" in lines
    model = load_config(PretrainConfig, "dit_s").model
    whole, split = (Activations(model, 64, 2, sequence=size).saved_bytes() for size in (1, 4))
    assert whole / 4 < split < whole / 3.5


def test_came_is_planned_with_whole_parameters_only():
    assert table(plan_report("dit_s", ["optimizer.name=came", "parallel.zero_stage=0"], 1, 8, 80)) == {
        (0, 1): "yes"
    }


@pytest.mark.parametrize(
    ("setting", "named"), [("optimizer.name=muon", "muon"), ("tread={}", "tread"), ("seed=1", None)]
)
def test_the_plan_says_what_it_leaves_out(setting, named):
    notes = [line for line in plan_report("dit_s", [setting], 1, 8, 80) if "This plan leaves out" in line]
    assert [named in note for note in notes] == ([True] if named else [])


def test_the_verdicts_follow_the_gpus_memory():
    verdicts = table(plan_report("promoe_xl", [], 2, 2, 24))
    assert (verdicts[0, 1], verdicts[3, 2]) == ("no", "if recomputing")
    assert verdicts[3, 4] == "if recomputing; all-to-all crosses nodes"
    assert any(line.startswith("None fits") for line in plan_report("promoe_xl", [], 1, 1, 8))


def test_upstreams_yaml_can_be_planned():
    lines = plan_report(str(ROOT / "tests/convert/promoe.yaml"), [], 1, 2, 80)
    assert "Batch: 8 = 2 rank(s) × 4 samples × 1 accumulated, in routing groups of 4" in lines


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--nodes", "1000000"], "at most 1,048,576 GPUs"),
        (["model.depth=100000"], "less than or equal to 1000"),
    ],
)
def test_limits(capsys, arguments, message):
    assert main(["plan", "--config", "dit_s", "--gpus", "8", *arguments]) == 2
    assert message in capsys.readouterr().err
