"""The pipeline's latents and its `callback_on_step_end`, for every objective and solver."""

import diffusers
import numpy as np
import pytest
import torch
from diffusers.callbacks import PipelineCallback

from moediff import MoEDiffPipeline, build_model
from moediff.errors import UserError
from tests.support.vae import save_small_vae

SOLVERS = [
    *((kind, solver) for kind in ("flow", "diffmoe_flow") for solver in ("euler", "heun", "sde", "lcm")),
    *(("ddpm", solver) for solver in ("ddpm", "ddim", "lcm")),
    *(("edm", solver) for solver in ("euler", "heun")),
]


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    vae = diffusers.AutoencoderKL.from_pretrained(save_small_vae(tmp_path_factory.mktemp("vae")))
    sizes = {"depth": 2, "hidden_size": 16, "num_heads": 2, "input_size": 8, "num_classes": 3}
    model = build_model("promoe_s", **sizes, moe={"num_experts": 2}, kernel="reference").eval()
    for weight in model.parameters():
        weight.detach().normal_(0, 0.1)
    return model, vae


def pipeline_for(parts, kind="flow", solver="euler"):
    settings = {
        "solver": solver,
        "steps": 4,
        "guidance": 2,
        "spacing": "leading" if kind == "ddpm" else "even",
    }
    return MoEDiffPipeline(*parts, {"kind": kind}, settings)


def latents(pipeline, callback=None, labels=(0, 1), **options):
    return pipeline(labels, seed=0, output_type="latent", callback_on_step_end=callback, **options).images


@pytest.mark.parametrize(("kind", "solver"), SOLVERS)
def test_a_callback_sees_each_step_and_may_replace_its_result(parts, kind, solver):
    pipeline, seen = pipeline_for(parts, kind, solver), []

    def watch(caller, step, timestep, tensors):
        assert (caller, caller.num_timesteps, list(tensors)) == (pipeline, 4, ["latents"])
        seen.append((step, float(timestep), tensors["latents"]))
        return tensors

    want = latents(pipeline)
    assert torch.equal(latents(pipeline, watch), want)
    steps, timesteps, states = zip(*seen, strict=True)
    assert steps == (0, 1, 2, 3)
    assert list(timesteps) == sorted(set(timesteps), reverse=kind != "diffmoe_flow")
    assert torch.equal(states[-1], want)

    def rejoin(_, step, timestep, tensors):
        return {"latents": [-states[0], states[1], tensors["latents"], tensors["latents"]][step]}

    def stray(_, step, timestep, tensors):
        tensors["latents"].mul_(-1 if step == 0 else 1)

    torch.testing.assert_close(latents(pipeline, rejoin), want)
    assert not torch.allclose(latents(pipeline, stray), want, atol=0.01)


def test_steps_are_those_of_diffusers_scheduler(parts):
    pipeline, seen = pipeline_for(parts, "ddpm", "ddim"), []
    latents(pipeline, lambda _, step, t, tensors: seen.append((t, tensors["latents"])), guidance_scale=1)
    scheduler = diffusers.DDIMScheduler(clip_sample=False)
    scheduler.set_timesteps(4)
    assert [t for t, _ in seen] == scheduler.timesteps.tolist()
    (_, x), (t, want) = seen[:2]
    noise = pipeline.transformer(x, t.expand(2), torch.tensor([0, 1])).sample[:, :4]
    torch.testing.assert_close(scheduler.step(noise, int(t), x).prev_sample, want, rtol=1e-4, atol=1e-4)


def test_latents_decode_to_the_images(parts):
    pipeline = pipeline_for(parts)
    decoded = pipeline.vae.decode(latents(pipeline) / pipeline.vae.config.scaling_factor).sample
    images = pipeline([0, 1], seed=0, output_type="pt").images
    assert ((decoded / 2 + 0.5).clamp(0, 1) - images).abs().max() < 1 / 255
    assert np.array_equal(pipeline([0, 1], seed=0, output_type="np").images, images.permute(0, 2, 3, 1))


class TurnGuidanceOff(PipelineCallback):
    tensor_inputs = ["latents", "class_labels"]  # noqa: RUF012

    def callback_fn(self, pipeline, step, timestep, tensors):
        if step > 0:
            return tensors
        pipeline._guidance_scale = 0.0
        return {"latents": torch.ones_like(tensors["latents"]), "class_labels": 2 - tensors["class_labels"]}


def test_a_callback_may_change_the_guidance_and_the_labels_or_interrupt(parts):
    pipeline = pipeline_for(parts)

    def restart(_, step, timestep, tensors):
        return {"latents": torch.ones_like(tensors["latents"])} if step == 0 else {}

    want = latents(pipeline, restart, labels=(2, 1), guidance_scale=1)
    assert torch.equal(latents(pipeline, TurnGuidanceOff()), want)
    assert not torch.equal(latents(pipeline, restart, labels=(2, 1)), want)

    seen = []

    def interrupt(caller, step, timestep, tensors):
        seen.append(tensors["latents"])
        caller._interrupt = step == 1

    assert torch.equal(latents(pipeline, interrupt), seen[1])
    assert len(seen) == 2


def test_mistakes_in_a_callback_are_named(parts):
    pipeline = pipeline_for(parts)
    with pytest.raises(UserError, match="may hold latents or class_labels, but has 'prompt_embeds'"):
        latents(pipeline, print, callback_on_step_end_tensor_inputs=["prompt_embeds"])
    with pytest.raises(UserError, match=r"Keep the shape \[2, 4, 8, 8\]"):
        latents(pipeline, lambda *_: {"latents": torch.ones(1)})
