"""The plan's times and its recommendation, for every recipe, and what a starting run takes from them."""

import json
import re
from unittest.mock import patch

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from moediff.cli.main import main
from moediff.convert.published_networks import PUBLISHED
from moediff.distributed.cards import CARDS
from moediff.engine.job import job_of
from moediff.engine.monitor.setup_report import state_bytes
from moediff.engine.plan import plan_run
from moediff.recipes.denoise.recipe import DenoisingRecipe
from moediff.tools.bench.meters import saved_bytes
from moediff.tools.plan import advice
from moediff.tools.plan.estimate import checkpoint_bytes
from moediff.tools.plan.from_config import read_config, workload_from_config
from moediff.tools.plan.options import option_for
from moediff.tools.plan.report import plan_report
from moediff.tools.plan.timing import Hardware
from tests.support.lcm import lcm_recipe
from tests.support.lora import lora_recipe, save_dit
from tests.support.pixel import TINY_PIXEL
from tests.support.ranks import ROOT, run_on_ranks
from tests.support.runs import ADAM, make_trainer, plan_for, save_now, tiny_config
from tests.support.text import TINY_PIXART

# The others start from a run that a demo trains first.
BUNDLED = [
    file.stem
    for file in sorted(ROOT.glob("configs/*.yaml"))
    if not re.search("(path|init_from): runs/", file.read_text())
]
ONE_OF_EACH_RECIPE = {"promoe_xl", "edm_cifar10", "pixart_lcm", "pixart_lora", "loradapter_sd15_hed"}


def cluster_of(card="h100", nodes=1, gpus=8, **more):
    return Hardware(nodes, gpus, card, CARDS[card], **more)


def planned(name, *overrides, on=None):
    config = read_config(name, overrides)
    return option_for(workload_from_config(config), config, on or cluster_of())


@pytest.mark.parametrize(
    "name",
    [name if name in ONE_OF_EACH_RECIPE else pytest.param(name, marks=pytest.mark.slow) for name in BUNDLED],
)
def test_the_recommendation_fits_trains_and_is_as_fast_as_it_says(name, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    hardware = cluster_of("h100" if name == "nucleus_finetune" else "a100-40")
    *_, heading, overrides = plan_report(name, [], hardware)

    option, own = planned(name, *overrides.split(), on=hardware), planned(name, on=hardware)
    assert option.fits
    assert f"about {1000 * option.time.step:,.0f} ms a step" in heading
    assert option.time.step <= own.time.step or not own.fits
    config = option.setup.config
    assert (
        plan_run(config, workload_from_config(config).network.moe, hardware.ranks).layout
        == option.setup.layout
    )


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("stable-diffusion-v1-5/stable-diffusion-v1-5", 859_520_964),
        ("stabilityai/stable-diffusion-xl-base-1.0", 2_567_463_684),
        ("PixArt-alpha/PixArt-XL-2-1024-MS", 611_349_152),
    ],
)
def test_the_built_in_bases_have_their_published_sizes(name, parameters):
    assert sum(each.numel() for each in PUBLISHED[name].build().parameters()) == parameters


def test_arithmetic_is_the_flops_at_half_the_cards_peak():
    flops = 256 * 3 * 2 * 118.6e9  # DiT's paper gives 118.6 G multiply-adds for DiT-XL/2.
    for card, peak in ("h100", 989e12), ("a100-80", 312e12):
        seconds = planned("dit_xl", on=cluster_of(card)).time.arithmetic
        assert seconds == pytest.approx(flops / 8 / (peak / 2), rel=0.01)


def test_zero_3_sends_the_weights_and_their_gradients_and_the_weights_again_unless_it_keeps_them():
    once = 2 * 675_129_632 * 7 / 8
    assert planned("dit_xl", "parallel.keep_gathered=true").sent.zero == pytest.approx(2 * once, rel=1e-3)
    assert planned("dit_xl", "parallel.keep_gathered=false").sent.zero == pytest.approx(3 * once, rel=1e-3)


def test_each_of_the_three_times_can_bound_a_step():
    assert planned("promoe_xl").time.bound_by == "host"
    assert planned("promoe_xl", on=cluster_of(nodes=2, network_gbits=25)).time.bound_by == "traffic"
    assert planned("promoe_xl", "train.precision=fp32").time.bound_by == "arithmetic"


def test_hours_and_disk_follow_from_the_length_of_the_run():
    def lines(*overrides, name="dit_xl", samples=None):
        return "\n".join(plan_report(name, overrides, cluster_of(), samples))

    text = lines("train.steps=360000", "checkpoint.keep=2", "checkpoint.keep_every=100000")
    *_, step, hours, _ = re.search(r"\| The config.*", text)[0].split("|")
    assert float(hours) == pytest.approx(float(step) / 10, abs=0.1)
    assert "Disk: 10.06 GiB for a checkpoint, and 60.33 GiB for 6 at once" in text  # 16 bytes a weight.
    assert "give --samples" in lines(name="pixart_alpha")
    assert "Hours are for 3,900 steps." in lines(name="pixart_alpha", samples=256 * 390)


def test_an_unknown_card_and_an_unknown_recipe_are_refused_by_name(capsys):
    with pytest.raises(SystemExit):
        main(["plan", "--config", "dit_s", "--gpu", "h1000"])
    assert "rtx4090" in capsys.readouterr().err
    assert main(["plan", "--config", "dit_s", "recipe=my_module.MyRecipe"]) == 2
    assert "my_module.MyRecipe.\nIf you trust it, add --trust-code" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["pixart", "pixel"])
def test_a_trace_counts_the_bytes_that_a_real_pass_saves_and_its_flops(name):
    overrides = ["model.input_size=32", "data.path=unread"] if name == "pixart" else ["output_dir=unused"]
    network = workload_from_config(
        read_config(str(TINY_PIXART if name == "pixart" else TINY_PIXEL), overrides)
    ).network
    model = network.build().to_empty(device="cpu")
    conditioning, condition = network.conditioning(), {}
    if name == "pixart":
        condition = {"caption": torch.zeros(1, 8, conditioning.width), "mask": torch.ones(1, 8)}
        condition |= conditioning.sizes(torch.ones(1, 2), torch.ones(1, 1), (1, 1))

    def forward():
        conditioning.predict(model, torch.zeros(1, *network.sample_shape), torch.zeros(1), condition)

    trace = network.costs(8, "auto").trace(False)
    assert trace.saved_bytes == pytest.approx(saved_bytes(forward, model), rel=0.05)
    assert trace.recomputing_bytes < trace.saved_bytes
    # torch counts nothing for the CPU's fused attention.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as flops:
        forward()
    assert trace.forward_flops == flops.get_total_flops()


def on_two_ranks(cluster, folder):
    base, results = folder / "base", {}
    for stage in 1, 3:
        layout = f"parallel.zero_stage={stage}", "parallel.expert_parallel=2", *ADAM
        for name, recipe in {
            "pretrain": DenoisingRecipe.from_config(tiny_config("unused", "token_choice", *layout)),
            "lora": lora_recipe("unused", base, *layout),
            "lcm": lcm_recipe("unused", base, *layout),
        }.items():
            trainer, run = make_trainer(recipe, cluster), folder / f"{name}-{stage}"
            trainer.step(trainer.batches())
            run.mkdir(exist_ok=True)
            save_now(trainer, run)
            workload = workload_from_config(recipe.config)
            state = option_for(workload, recipe.config, cluster_of(gpus=2)).memory.state
            results[f"state of {run.name}"] = state, max(cluster.gather(state_bytes(trainer)))
            stored = sum(map(tensor_bytes, run.rglob("*.safetensors")))
            results[f"disk of {run.name}"] = checkpoint_bytes(workload, recipe.config), stored

    def advised(*overrides, free=2**30, card="CPU"):
        recipe = DenoisingRecipe.from_config(
            tiny_config("unused", "token_choice", "parallel.zero_stage=3", *overrides)
        )
        with (
            patch.object(advice, "free_memory", return_value=free if cluster.rank else 2**30),
            patch.object(advice, "hardware_name", return_value=card),
        ):
            return advice.advised(job_of(recipe), plan_for(recipe, cluster), cluster)

    results["kept"] = cluster.gather(
        [
            advised().keeps_gathered,
            advised(free=1000).keeps_gathered,
            advised("parallel.keep_gathered=true", free=1000).keeps_gathered,
            advised("parallel.keep_gathered=false").keeps_gathered,
        ]
    )
    h100 = "NVIDIA H100 80GB HBM3"
    results["notes"] = [
        plan.notes for plan in (advised(card=h100), advised("parallel.zero_stage=1", card=h100), advised())
    ]
    if cluster.is_main:
        (folder / "results.json").write_text(json.dumps(results))


def tensor_bytes(file):
    content = file.read_bytes()
    return len(content) - 8 - int.from_bytes(content[:8], "little")


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("advice")
    save_dit(folder / "base", "token_choice", "objective.kind=ddpm")
    run_on_ranks(on_two_ranks, 2, folder, timeout=240)
    return json.loads((folder / "results.json").read_text())


@pytest.mark.thorough
@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("recipe", ["pretrain", "lora", "lcm"])
@pytest.mark.parametrize("what", ["state", "disk"])
def test_state_and_disk_are_within_5_percent_of_a_real_runs(two_ranks, what, recipe, stage):
    estimated, real = two_ranks[f"{what} of {recipe}-{stage}"]
    assert estimated == pytest.approx(real, rel=0.05)


@pytest.mark.thorough
def test_auto_keeps_gathered_weights_only_where_every_rank_has_room(two_ranks):
    assert two_ranks["kept"] == [[True, False, True, False]] * 2


@pytest.mark.thorough
def test_a_run_on_a_known_card_is_advised_of_a_clearly_faster_layout(two_ranks):
    (slow,), fast, unknown_card = two_ranks["notes"]
    assert re.fullmatch(r"`moediff plan` estimates .* ms with parallel.zero_stage=[012] .*", slow)
    assert fast == unknown_card == []
