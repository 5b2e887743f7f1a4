"""Encoders against the libraries that they wrap."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from pydantic import TypeAdapter
from scipy.ndimage import gaussian_filter

from moediff.adapters.conditional.config import EncoderConfig
from moediff.adapters.conditional.encoders import Hed
from moediff.errors import UserError
from moediff.inference.conditional.pretrained import load_encoder
from tests.support.conditional import VISION, save_tiny_clip

CLIP_MEAN, CLIP_DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


def encoder(kind, zoom=1, **settings):
    if "path" in settings:
        settings["path"] = str(settings["path"])
    return load_encoder(
        "encoder", TypeAdapter(EncoderConfig).validate_python({"kind": kind, **settings}), zoom
    )[0]


def sample_images(height=16, width=16):
    return torch.rand(2, 3, height, width, generator=torch.Generator().manual_seed(0)) * 2 - 1


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return save_tiny_clip(tmp_path_factory.mktemp("clip"))


def test_clip_sees_the_pooled_middle_square(clip):
    whole, wide = transformers.CLIPModel.from_pretrained(clip), sample_images(20, 26)
    pixels = F.interpolate(F.avg_pool2d((wide[..., 3:23] + 1) / 2, 2), 8, mode="bilinear")
    pixels = (pixels - torch.tensor(CLIP_MEAN)[:, None, None]) / torch.tensor(CLIP_DEVIATION)[:, None, None]
    pooled = whole.vision_model(pixels).pooler_output
    torch.testing.assert_close(encoder("vision", path=clip)(wide), pooled)
    torch.testing.assert_close(
        encoder("vision", path=clip, output="projected")(wide), whole.visual_projection(pooled)
    )


def test_a_models_own_processor(clip):
    images = [Image.fromarray(((each + 1) * 127.5).byte().movedim(0, -1).numpy()) for each in sample_images()]
    pixels = transformers.AutoImageProcessor.from_pretrained(clip)(images, return_tensors="pt").pixel_values
    wanted = transformers.CLIPModel.from_pretrained(clip).vision_model(pixels).pooler_output
    torch.testing.assert_close(encoder("vision", path=clip, own_processor=True)(sample_images()), wanted)


def test_a_classifier_has_no_pooler_and_gives_its_class_token(tmp_path):
    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(**VISION, image_size=16, patch_size=8)
    )
    model.save_pretrained(tmp_path)
    transformers.ViTImageProcessorPil(size=16).save_pretrained(tmp_path)  # It keeps [-1, 1] as it is.
    with pytest.raises(UserError, match="no trained pooler"):
        encoder("vision", path=tmp_path)
    with pytest.raises(UserError, match="not a CLIP model"):
        encoder("vision", path=tmp_path, output="projected")
    got = encoder("vision", path=tmp_path, output="class_token")(sample_images())
    torch.testing.assert_close(got, model.eval().vit(sample_images()).last_hidden_state[:, 0])


def test_wrong_models_are_refused(clip, tmp_path):
    with pytest.raises(UserError, match="other weights"):
        encoder("vision", path=clip, fingerprint="0" * 16)
    with pytest.raises(UserError, match="type clip"):
        encoder("depth", path=clip)
    for kind in ("vision", "hed"):
        with pytest.raises(UserError, match=r"Cannot (load|read)"):
            encoder(kind, path=tmp_path)


def test_depth_is_stretched_over_each_image(tmp_path):
    torch.manual_seed(1)
    sizes = {"image_size": 16, "patch_size": 8, "neck_hidden_sizes": [4, 4], "fusion_hidden_size": 8}
    config = transformers.DPTConfig(
        **VISION | {"num_hidden_layers": 2},
        **sizes,
        backbone_out_indices=[0, 1],
        reassemble_factors=[2, 1],
        initializer_range=0.3,
    )
    model = transformers.DPTForDepthEstimation(config).eval()
    model.save_pretrained(tmp_path)
    depth = F.interpolate(model((sample_images() + 1) / 2).predicted_depth[:, None], 32, mode="bicubic")
    for got, raw in zip(encoder("depth", 2, path=tmp_path)(sample_images()), depth, strict=True):
        assert raw.max() - raw.min() > 0.1
        torch.testing.assert_close(got, ((raw - raw.min()) / (raw.max() - raw.min())).expand(3, -1, -1))


def test_hed_reads_controlnets_file(tmp_path):
    state = Hed().state_dict() | {"norm": torch.tensor([120.0, 110, 100]).view(1, 3, 1, 1)}
    torch.save(state, tmp_path / "ControlNetHED.pth")
    features, sides = (sample_images() + 1) * 127.5 - state["norm"], []
    for stage, count in enumerate((2, 2, 3, 3, 3), 1):
        features = F.max_pool2d(features, 2) if stage > 1 else features
        for n in range(count):
            weights = (state[f"block{stage}.convs.{n}.{part}"] for part in ("weight", "bias"))
            features = F.conv2d(features, *weights, padding=1).relu()
        side = F.conv2d(features, *(state[f"block{stage}.projection.{part}"] for part in ("weight", "bias")))
        sides.append(F.interpolate(side, 16, mode="bicubic"))
    wanted = (sum(sides) / 5).sigmoid().expand(-1, 3, -1, -1)
    torch.testing.assert_close(encoder("hed", path=tmp_path)(sample_images()), wanted)


def test_canny_finds_a_strong_step_and_no_weak_one():
    steps = torch.zeros(2, 1, 8, 8)
    steps[0, ..., 4:], steps[1, ..., 4:] = 1, 0.3  # Sobel's filter makes 512 and 152 of these.
    strong, weak = encoder("canny")(steps)
    assert strong.shape == (3, 8, 8)
    assert strong.mean((0, 1)).tolist() == [0, 0, 0, 1, 0, 0, 0, 0]
    assert not weak.any()
    assert encoder("canny", 4)(steps).shape == (2, 3, 32, 32)


def test_the_identity_clamps_and_applies_transforms():
    def through(**transform):
        return encoder("identity", transforms=[transform])(sample_images())

    assert torch.equal(encoder("identity")(3 * sample_images()), (3 * sample_images()).clamp(-1, 1))
    blurred = gaussian_filter(sample_images().numpy(), 2, mode="nearest", truncate=3, axes=(2, 3))
    np.testing.assert_allclose(through(kind="blur", sigma=2), blurred, atol=1e-6)
    red, green, blue = sample_images().split(1, dim=1)
    grey = 0.299 * red + 0.587 * green + 0.114 * blue
    torch.testing.assert_close(through(kind="grayscale"), grey.expand(-1, 3, -1, -1))
    means = sample_images().mean((2, 3), keepdim=True).expand(-1, -1, 16, 16)
    torch.testing.assert_close(through(kind="downscale", factor=16), means)
