"""A PixArt with experts, in one process: its null flag, its tools and its exports."""

import copy
import re
from functools import partial

import numpy as np
import pytest
import torch
from diffusers import PixArtTransformer2DModel
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import moediff
from moediff.cli.main import main
from moediff.data.stream import collate
from moediff.errors import UserError
from moediff.inference.loading import open_model
from moediff.kernels.selection import use_kernel
from moediff.models.pixart import MoEPixArt
from moediff.tools.bench.meters import saved_bytes
from tests.support.lcm import captioned, lcm_recipe
from tests.support.lora import lora_recipe
from tests.support.own_layers import EXAMPLE_ROUTER
from tests.support.pixart_moe import (
    PROMOE,
    denoise,
    logged,
    save_home,
    started,
    upcycling,
    with_distinct_experts,
)
from tests.support.report import report, save_recipe
from tests.support.text import pixart_recipe, save_tiny_pixart

CPU, PROMPTS = torch.device("cpu"), ["snow", "a new prompt"]


def save(recipe, run):
    return save_recipe(run, recipe, with_distinct_experts(recipe.initial_weights()))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return save_home(tmp_path_factory.mktemp("pixart_moe"))


@pytest.fixture(scope="module")
def recipe(home):
    return upcycling(home, PROMOE, "sample.guidance=3", "train.routing_group_size=4")


@pytest.fixture(scope="module")
def run(home, recipe):
    return save(recipe, home / "run")


@pytest.fixture(scope="module")
def exported(home, run):
    assert main(["export", str(run), "--out", str(home / "export")]) == 0
    return home / "export"


def from_scratch(home, moe):
    model = "model={input_size: 32, hidden_size: 64, depth: 2, num_heads: 2, caption_channels: 16}"
    parts = f"text_encoder.path={home}/base", f"vae={{path: {home}/base, subfolder: vae}}"
    return upcycling(home, moe, "init_from=null", model, *parts)


def sampled(source, out, *options):
    prompts = [part for prompt in PROMPTS for part in ("--prompt", prompt)]
    assert main(["sample", str(source), "--out", str(out), "--seed", "3", *prompts, *options]) == 0
    return np.load(out / "samples.npz")["arr_0"]


def drawn(pipeline, **options):
    return np.stack(pipeline(PROMPTS, seed=3, **options).images)


def watch_routed(model):
    """A list that gains, at each call of the model, whether each sample went to the routed experts."""
    seen = []
    router = model.transformer_blocks[1].ff.router
    router.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1].tolist()))
    return seen


def test_a_dense_pixart_is_still_diffusers_own(home):
    dense = pixart_recipe(f"init_from={home}/base", f"data.path={home}/images")
    assert type(dense.build_model()) is PixArtTransformer2DModel
    assert "moe" not in dense.network.architecture


def test_from_scratch_the_router_keeps_its_own_shapes(home):
    layer = started(from_scratch(home, PROMOE)).transformer_blocks[1].ff
    assert layer.shared.shape.width == layer.experts.shape.width == 2 * 64
    assert len(layer.experts.down_weight.unique(dim=0)) == 4


def test_dropped_and_empty_captions_go_to_the_unconditional_expert(recipe, run):
    data, model = recipe.data, moediff.load_model(run)
    assert [data.caption(index) for index in (0, 2, 3)] == ["a red fox", "", "snow"]
    examples = data.read(0, None, 0), data.read(2, None, 0), data.read(3, np.random.default_rng(0), 1)
    condition = data.condition(collate(examples))
    before = denoise(data.conditioning, model, condition, (4, 6, 12))
    for experts, changed in ("unconditional", [False, True, True]), ("experts", [True, False, False]):
        other = copy.deepcopy(model)
        getattr(other.transformer_blocks[1].ff, experts).down_bias.detach().add_(1)
        after = denoise(data.conditioning, other, condition, (4, 6, 12))
        assert (after != before).flatten(1).any(1).tolist() == changed


def test_guidance_sends_only_an_empty_negative_prompt_to_the_unconditional_expert(exported):
    pipeline = moediff.MoEDiffPipeline.from_pretrained(exported)
    seen = watch_routed(pipeline.transformer)
    default, written = drawn(pipeline), drawn(pipeline, negative_prompt=["blurry", ""])
    assert seen == [[True, True, False, False]] * 2 + [[True, True, True, False]] * 2
    assert [np.array_equal(*pair) for pair in zip(default, written, strict=True)] == [False, True]


@pytest.mark.parametrize("mask", ["caption", "empty"])
def test_a_teacher_is_guided_by_its_unconditional_expert(home, run, mask):
    with logged() as messages:
        student = lcm_recipe("unused", run, *captioned(home / "images"), f"lcm.null_mask={mask}")
    assert "unconditional expert" not in "".join(messages)  # The student will never use it.
    condition = student.condition(collate([student.data.read(index, None, 0) for index in (0, 3)]))
    teacher = moediff.load_model(run)
    seen = watch_routed(teacher)
    for each in condition, student.null(condition):
        denoise(student.data.conditioning, teacher, each)
    assert seen == [[True, True], [False, False]]


def test_an_unconditional_expert_that_would_go_untrained_is_pointed_out(home, run):
    def warns(make, *arguments):
        with logged() as messages:
            make(*arguments)
        return "prompt_dropout is 0, so the unconditional expert" in "".join(messages)

    assert warns(upcycling, home, PROMOE, "prompt_dropout=0")
    assert warns(lora_recipe, "unused", run, *captioned(home / "images"), "prompt_dropout=0")
    assert not warns(upcycling, home, PROMOE)
    assert not warns(upcycling, home, "router: diffmoe", "prompt_dropout=0")


def test_recomputation_keeps_the_flags_of_each_of_two_passes(recipe, run):
    def gradients(recomputes):
        model, conditioning = moediff.load_model(run).train(), recipe.data.conditioning
        if recomputes:
            model.enable_gradient_checkpointing()
        seen = watch_routed(model)
        conditions = [
            conditioning.encode(prompts, (4, 8, 8), CPU) for prompts in (["snow", ""], ["", "snow"])
        ]
        sum(denoise(conditioning, model, each).square().mean() for each in conditions).backward()
        assert len(seen) == (4 if recomputes else 2)
        return {name: weight.grad for name, weight in model.named_parameters()}

    torch.testing.assert_close(gradients(True), gradients(False), rtol=0, atol=0)


def test_the_export_draws_what_the_run_draws(run, exported, tmp_path):
    expected = sampled(run, tmp_path / "run")
    pipeline = moediff.MoEDiffPipeline.from_pretrained(exported).to("cpu")
    assert np.array_equal(drawn(pipeline), expected)
    assert np.array_equal(sampled(exported, tmp_path / "export"), expected)
    assert open_model(exported).usage.text_encoder.path == str(exported)

    pipeline.save_pretrained(tmp_path / "again")
    assert np.array_equal(drawn(moediff.MoEDiffPipeline.from_pretrained(tmp_path / "again")), expected)
    halved = moediff.MoEDiffPipeline.from_pretrained(exported, dtype=torch.bfloat16)
    assert halved.transformer.dtype == torch.bfloat16
    assert 0 < np.abs(drawn(halved).astype(int) - expected).mean() < 5


def test_the_model_cards_code_runs(exported, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", (exported / "README.md").read_text(), re.DOTALL)
    monkeypatch.chdir(exported)
    exec(code, found := {})
    assert found["images"][0].size == (16, 16)


def test_the_pipeline_takes_sizes_and_callbacks_and_refuses_mistakes(exported):
    pipeline = moediff.MoEDiffPipeline.from_pretrained(exported)
    assert drawn(pipeline, height=12, width=24).shape == (2, 12, 24, 3)

    def forget(_pipeline, _step, _timestep, tensors):
        return {"prompt_embeds": tensors["prompt_embeds"] * 0}

    changed = drawn(
        pipeline, callback_on_step_end=forget, callback_on_step_end_tensor_inputs=["prompt_embeds"]
    )
    assert not np.array_equal(changed, drawn(pipeline))
    for prompt, options, message in (
        ([3], {}, "prompt should be a text or a list of texts"),
        ("snow", {"height": 10}, "height should be a positive multiple of 4"),
        ("snow", {"negative_prompt": ["a", "b"]}, "one for each of the 1 prompts"),
    ):
        with pytest.raises(UserError, match=message):
            pipeline(prompt, **options)


@pytest.mark.parametrize("router", ["diffmoe", EXAMPLE_ROUTER])
def test_the_network_alone_loads_and_a_users_router_needs_trust(home, tmp_path, router):
    run, out = save(upcycling(home, f"router: {router}"), tmp_path / "run"), tmp_path / "model"
    assert main(["export", str(run), "--out", str(out), "--format", "model", "--trust-code"]) == 0
    expected = moediff.load_model(run, trust_code=True).state_dict()
    for load in moediff.load_model, MoEPixArt.from_pretrained:
        torch.testing.assert_close(load(out, trust_code=True).state_dict(), expected, rtol=0, atol=0)
        if router == EXAMPLE_ROUTER:
            with pytest.raises(UserError, match="trust"):
                load(out)


def test_an_exported_lora_has_the_effect_of_its_run(home, run, tmp_path):
    from peft import PeftModel

    lora = lora_recipe(tmp_path / "lora", run, *captioned(home / "images"))
    assert "transformer_blocks.1.ff.unconditional.up_weight" in {target.name for target in lora.targets}
    adapted = save_recipe(tmp_path / "lora", lora, lora.initial_weights())
    assert main(["export", str(adapted), "--out", str(tmp_path / "peft"), "--format", "peft"]) == 0
    conditioning = lora.data.conditioning
    condition = conditioning.encode(["snow", ""], (4, 8, 8), CPU)
    expected = denoise(conditioning, started(lora).eval(), condition)
    assert not torch.allclose(denoise(conditioning, moediff.load_model(run), condition), expected, atol=1e-2)
    in_peft = PeftModel.from_pretrained(moediff.load_model(run), tmp_path / "peft")
    for model in moediff.load_model(adapted), in_peft:
        torch.testing.assert_close(denoise(conditioning, model, condition), expected, rtol=1e-4, atol=1e-5)


def test_the_report_maps_a_bucket_by_caption(run, tmp_path):
    page = report(tmp_path / "report.html", run)
    assert "16 samples of the run's data" in page.text
    assert list(page.table("block")) == ["1"]
    shares = {caption: row["U"] for caption, row in page.table("caption").items()}
    assert shares.pop("no caption") == shares.pop("“”") == "100"
    assert shares["“snow”"] == "0"
    assert {image.width / image.height for image in page.decoded("noise")} == {2}


def test_the_report_on_an_export_uses_its_prompts(exported, tmp_path):
    page = report(tmp_path / "report.html", exported)
    assert "of the model's own samples" in page.text
    assert "“snow”" in page.table("caption")


@pytest.mark.parametrize("moe", [PROMOE, "router: token_choice", "router: diffmoe"])
def test_a_trace_counts_what_a_real_pass_saves_and_its_flops(home, moe):
    recipe = from_scratch(home, f"{moe}, exact_upcycling: true")
    model, conditioning = started(recipe).train(), recipe.data.conditioning
    forward = partial(
        denoise, conditioning, model, conditioning.encode(["snow"], (4, 32, 32), CPU), (4, 32, 32)
    )
    trace = recipe.network.costs(10, "auto").trace(False)
    use_kernel(model, "grouped_mm")
    assert trace.saved_bytes == pytest.approx(saved_bytes(forward, model), rel=0.05)
    use_kernel(model, "reference")  # torch counts nothing for fused operations.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as flops:
        forward()
    # A router's forward pass counts as a third of its training FLOPs, which is an approximation.
    assert trace.forward_flops == pytest.approx(flops.get_total_flops(), rel=0.01)


def test_plan_counts_the_active_parameters(capsys):
    moe = "model.moe={router: token_choice, experts_per_token: 2}"
    assert main(["plan", "--config", "pixart_sigma", "--gpus", "8", moe]) == 0
    dense = 610_856_096  # PixArt-Σ XL/2.
    mlp, router = 2 * 1152 * 4608 + 4608 + 1152, 8 * 1152
    total, active = (dense + 14 * (further * mlp + router) for further in (7, 1))
    text = " ".join(capsys.readouterr().out.split())
    assert f"{total:,} in all, {active:,} active for a token" in text


def test_a_run_with_experts_passes_them_on(home, run):
    keys = f"init_from={run}", f"data.path={home}/images"
    further = pixart_recipe(*keys, "model.moe={router: promoe_tc, contrastive_weight: 0.5}")
    assert (further.network.moe.num_experts, further.network.moe.contrastive_weight) == (4, 0.5)
    torch.testing.assert_close(started(further).state_dict(), moediff.load_model(run).state_dict())
    for override, message in (
        ("model.moe=null", "cannot become dense"),
        ("model.moe={router: token_choice}", "has other MoE layers"),
        ("model.moe={router: promoe_tc, num_experts: 6}", "does not fit this model"),
    ):
        with pytest.raises(UserError, match=message):
            started(pixart_recipe(*keys, override))


def test_mlps_that_experts_cannot_compute_are_refused(home, tmp_path):
    save_tiny_pixart(tmp_path, activation_fn="geglu")
    with pytest.raises(UserError, match="activation_fn=gelu-approximate, and this one has geglu"):
        started(upcycling(home, PROMOE, f"init_from={tmp_path}"))
