import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from moediff.cli.main import main
from moediff.errors import UserError
from moediff.tools.evaluation.backbone import Backbone
from moediff.tools.evaluation.choice import open_network

CPU = torch.device("cpu")
IMAGES = np.random.default_rng(0).integers(0, 256, (6, 20, 20, 3), np.uint8)
VIT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def save(model, folder):
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(
        '{"image_mean": [0.1, 0.2, 0.3], "image_std": [1, 2, 4]}'
    )
    return model.eval().requires_grad_(False)


def pixels(side):
    resized = np.stack(
        [Image.fromarray(one).resize((side, side), Image.Resampling.BICUBIC) for one in IMAGES]
    )
    return torch.tensor((resized / 255 - [0.1, 0.2, 0.3]) / [1, 2, 4]).float().permute(0, 3, 1, 2)


def test_a_resnets_features_are_what_its_classifier_reads(tmp_path, capsys):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 12], depths=[1, 1])
    model = save(transformers.ResNetForImageClassification(config), tmp_path)
    features = Backbone(str(tmp_path), CPU, 32)(IMAGES).pooled
    torch.testing.assert_close(model.classifier(features), model(pixels(32)).logits)

    np.savez(images := str(tmp_path / "images.npz"), IMAGES)
    options = ["--features", "backbone", "--model", str(tmp_path), "--input-size", "32"]
    assert main(["eval", images, "--reference", images, *options, "--out", str(tmp_path / "a.json")]) == 0
    content = json.loads(Path(tmp_path, "a.json").read_text())
    assert content["results"][0]["metrics"]["FD"] == pytest.approx(0, abs=1e-9)
    assert content["network"]["input_size"] == 32
    assert "at 32×32" in capsys.readouterr().out


def test_a_vit_without_a_trained_pooler_gives_its_mean_token_at_any_size(tmp_path):
    config = transformers.ViTConfig(**VIT, image_size=16, patch_size=4)
    model = save(transformers.ViTForImageClassification(config), tmp_path)
    first, second = (Backbone(str(tmp_path), CPU, side) for side in (None, 24))
    for network, side in (first, 16), (second, 24):
        tokens = model.vit(pixels(side), interpolate_pos_encoding=True).last_hidden_state
        torch.testing.assert_close(network(IMAGES).pooled, tokens.mean(1))
    assert first.identity.sha256 == second.identity.sha256


def test_clip_gives_the_features_of_its_image_tower(tmp_path):
    config = transformers.CLIPConfig(text_config=VIT, vision_config=VIT | {"image_size": 16, "patch_size": 4})
    model = save(transformers.CLIPModel(config), tmp_path)
    wanted = model.vision_model(pixels(16)).pooler_output
    torch.testing.assert_close(Backbone(str(tmp_path), CPU)(IMAGES).pooled, wanted)


def test_wrong_models_and_sizes_are_refused(tmp_path):
    save(transformers.BertModel(transformers.BertConfig(**VIT, vocab_size=4)), tmp_path / "text")
    save(transformers.ViTModel(transformers.ViTConfig(**VIT, image_size=16, patch_size=4)), tmp_path / "vit")
    for arguments, message in (
        (("backbone", str(tmp_path), None), "Cannot load"),
        (("backbone", str(tmp_path / "text"), None), "of type bert, not of images"),
        (("backbone", str(tmp_path / "vit"), 2), "cannot take RGB images of 2×2"),
        (("inception", None, 64), "Leave out the input size"),
        (("pixels", "resnet", None), "use no model"),
        (("pixels", None, 33), "at most 32"),
    ):
        with pytest.raises(UserError, match=message):
            open_network(*arguments, CPU)
