"""Nucleus-Image and HiDream-I1 on our layer, against diffusers' own models and pipelines."""

import math

import diffusers
import numpy as np
import pytest
import torch
from torch.nn import functional as F

from moediff.checkpoint.reader import reader_of
from moediff.convert.published_networks import published_network
from moediff.data.config import TextEncoderConfig
from moediff.inference.generation import image_maker_of
from moediff.inference.loading import open_model
from moediff.kernels.selection import use_kernel
from tests.support.published import IMAGE_SIZE, LENGTH, SAVERS, is_nucleus, pipeline_images, save_tiny_nucleus

CPU = torch.device("cpu")
PROMPTS = ["a b c d e", "z"]


@pytest.fixture(scope="module", params=SAVERS)
def base(request, tmp_path_factory):
    return SAVERS[request.param](tmp_path_factory.mktemp(request.param))


def stock_output(model, x, sigma, condition):
    """Data − noise, from diffusers' own class. HiDream's passes gradients to its experts only in training."""
    batch, channels, height, width = x.shape
    if is_nucleus(model):
        packed = diffusers.NucleusMoEImagePipeline._pack_latents(x, batch, channels, height, width, 2)
        output = model(packed, [(1, height // 2, width // 2)], condition["caption"], condition["mask"], sigma)
        return diffusers.NucleusMoEImagePipeline._unpack_latents(output.sample, height, width, 2, 1)[:, :, 0]
    llama = condition["llama"].transpose(0, 1).contiguous()
    patches = model.train()(x, 1000 * sigma, condition["caption"], llama, condition["pooled"]).sample
    columns = patches[:, :, : height * width // 4].transpose(2, 3).flatten(1, 2)
    return F.fold(columns, (height, width), kernel_size=2, stride=2)


def assert_matches_diffusers(base, size, kernel):
    stored, theirs = open_model(base), diffusers.DiffusionPipeline.from_pretrained(base).transformer
    ours, conditioning = stored.load().train(), stored.network.conditioning(stored.usage.text_encoder)
    use_kernel(ours, kernel)
    x, sigma = torch.randn(2, 4, *size, generator=torch.manual_seed(0)), torch.tensor([0.999, 0.3])
    condition = conditioning.encode(PROMPTS, x.shape[1:], CPU)

    output = conditioning.predict(ours, x, 1000 * sigma, condition).sample
    expected = stock_output(theirs, x, sigma, condition)
    torch.testing.assert_close(output, -expected, rtol=0, atol=1e-5)

    (output * x).sum().backward()
    (-expected * x).sum().backward()
    gradients = {name: weight.grad for name, weight in ours.named_parameters() if weight.requires_grad}
    read = stored.network.to_file(reader_of(gradients))
    for name, weight in theirs.named_parameters():
        if "norm_added_q" in name:
            assert weight.grad is None
            continue
        scale = weight.grad.abs().max()
        assert scale > 0, name
        torch.testing.assert_close(
            read(name, 0, weight.numel()), weight.grad.flatten(), rtol=0, atol=1e-4 * scale
        )


@pytest.mark.parametrize(("size", "kernel"), [((8, 8), "reference"), ((6, 10), "fused_cpu")])
def test_outputs_and_gradients_are_diffusers(base, size, kernel):
    assert_matches_diffusers(base, size, kernel)


def test_nucleus_may_score_by_a_sigmoid(tmp_path):
    assert_matches_diffusers(save_tiny_nucleus(tmp_path, use_sigmoid=True), (8, 8), "reference")


def test_any_range_of_a_weight_is_read_from_the_shards_and_written_back(base):
    stored, random = open_model(base), np.random.default_rng(0)
    theirs = diffusers.DiffusionPipeline.from_pretrained(base).transformer.state_dict()
    assert len(list(base.glob("transformer/*.safetensors"))) > 1
    back = stored.network.to_file(stored.read)
    for read, tensors in (back, theirs), (stored.read, stored.load().state_dict()):
        for name, tensor in tensors.items():
            start, stop = sorted(random.choice(tensor.numel() + 1, 2, replace=False).tolist())
            assert torch.equal(read(name, start, stop), tensor.flatten()[start:stop]), name


@pytest.mark.parametrize("spacing", ["even", "linspace"])
def test_samples_are_those_of_the_pipeline(base, spacing):
    stored = open_model(base)
    sample = stored.usage.sample.model_copy(update={"steps": 3, "image_size": IMAGE_SIZE, "spacing": spacing})
    encoder = stored.usage.text_encoder.model_copy(update={"max_length": LENGTH})
    usage = stored.usage.model_copy(update={"sample": sample, "text_encoder": encoder})
    maker = image_maker_of(type(stored)(**vars(stored) | {"usage": usage}), stored.load(), CPU)
    noise, pipeline = next(maker.noises(0, [0])), diffusers.DiffusionPipeline.from_pretrained(base)

    expected = pipeline_images(pipeline, PROMPTS[0], noise, **stored.network.pipeline_call(usage))
    assert np.abs(maker.images(PROMPTS[:1], iter([noise])) - expected).max() < 0.6
    assert np.abs(maker.images(PROMPTS[1:], iter([noise])) - expected).max() > 2


def test_under_autocast_the_noise_level_keeps_its_digits(base):
    stored = open_model(base)
    model, conditioning = stored.load(), stored.network.conditioning(stored.usage.text_encoder)
    condition, x = conditioning.encode(PROMPTS[:1], (4, 8, 8), CPU), torch.ones(1, 4, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = [
            conditioning.predict(model, x, torch.tensor([t]), condition).sample for t in (999.0, 1000.0)
        ]
    assert not torch.equal(*outputs)


@pytest.mark.parametrize(
    ("name", "parameters", "routed"),
    [
        ("NucleusAI/Nucleus-Image", 16_922_679_296, 15_325_986_816),
        ("HiDream-ai/HiDream-I1-Full", 17_105_733_184, 10_192_158_720),
    ],
)
def test_the_published_models_build_without_memory(name, parameters, routed):
    network = published_network(name)
    weights = dict(network.build().named_parameters())
    assert all(weight.is_meta for weight in weights.values())
    assert sum(weight.numel() for weight in weights.values()) == parameters
    assert sum(weight.numel() for name, weight in weights.items() if ".experts." in name) == routed
    assert sum(map(math.prod, network.file_shapes.values())) == parameters


def test_hidream_takes_more_patches_than_it_pads_to(tmp_path):
    stored, x = open_model(SAVERS["hidream"](tmp_path)), torch.randn(1, 4, 8, 12)
    conditioning, theirs = (
        stored.network.conditioning(),
        diffusers.DiffusionPipeline.from_pretrained(tmp_path).transformer,
    )
    condition, theirs.max_seq = conditioning.placeholder(3, CPU), 24
    output = conditioning.predict(stored.load(), x, torch.tensor([500.0]), condition).sample
    torch.testing.assert_close(
        output, -stock_output(theirs, x, torch.tensor([0.5]), condition), rtol=0, atol=1e-5
    )


def test_a_length_that_the_chat_template_fills_is_named(tmp_path, monkeypatch):
    warnings, network = [], open_model(save_tiny_nucleus(tmp_path)).network
    monkeypatch.setattr("moediff.data.encoders.text.warn_once", warnings.append)
    for length in 8, 4:
        network.conditioning(TextEncoderConfig(path=str(tmp_path), max_length=length)).encoder(CPU)
    assert ["max_length of 4" in warning for warning in warnings] == [True]
