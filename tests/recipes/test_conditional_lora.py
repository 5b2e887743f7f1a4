"""The recipe in one plain process: what adapters are shown, where they start, and what is refused."""

import dataclasses
import logging

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from moediff.adapters.conditional.model import owner_of
from moediff.data.stream import ExampleStream
from moediff.engine.job import job_of
from moediff.engine.models import Models
from moediff.errors import UserError
from moediff.files import bundled_folder
from moediff.moe.context import RoutingContext
from moediff.recipes.conditional_lora.recipe import ConditionalLoraRecipe
from moediff.recipes.registry import load_recipe_config
from tests.support.conditional import EDGES, recipe_of, save_tiny_dit, save_untrained, write_config
from tests.support.hub import require_model
from tests.support.plain import filled, train_plainly
from tests.support.text import CAPTIONS, save_captioned_folder, save_tiny_sd

COPY = EDGES | {"encoder": {"kind": "identity"}, "mode": "only_self", "optimize": True}
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def dit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dit")
    return write_config(folder / "run.yaml", save_tiny_dit(folder / "base"), {"a": COPY, "b": COPY})


@pytest.fixture(scope="module")
def sd(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sd")
    adapters = {"a": COPY | {"mode": "only_res_conv"}, "b": COPY | {"encoder": {"kind": "canny"}}}
    return write_config(
        folder / "run.yaml", save_tiny_sd(folder / "base"), adapters, save_captioned_folder(folder / "data")
    )


def models_of(recipe):
    model = filled(recipe.build_model(), recipe.initial_weights())
    return Models(model, model, recipe.setup.helpers)


def test_new_adapters_change_nothing_and_adapt_only_keys_and_values(dit):
    fresh, x = recipe_of(dit, recipe_class=ConditionalLoraRecipe), torch.randn(2, 1, 8, 8)
    arguments, features = (x, torch.tensor([3.0, 500]), torch.tensor([1, 2])), {"a": x.expand(-1, 3, -1, -1)}
    base = fresh.base.load().requires_grad_(False)
    with torch.no_grad():
        assert torch.equal(
            models_of(fresh).module.eval()(*arguments, features=features).sample, base(*arguments).sample
        )

    outputs, active = [], models_of(recipe_of(dit)).module
    active.base.blocks[0].attention.qkv.register_forward_hook(lambda *call: outputs.append(call[2]))
    active(*arguments, features=features), active(*arguments, features={})
    assert [bool(part.any()) for part in (outputs[0] - outputs[1]).chunk(3, dim=-1)] == [False, True, True]


def test_each_condition_and_the_prompt_are_dropped_independently(dit):
    recipe = recipe_of(dit, "condition_dropout=0.3", "prompt_dropout=0.3")
    batch, seen, models = ExampleStream(recipe.examples, 0).batch(range(600)), {}, models_of(recipe)

    def spy(*arguments, features, **options):
        seen.update(features)
        return models.trained(*arguments, features=features, **options)

    with torch.no_grad():
        job_of(recipe).losses(dataclasses.replace(models, trained=spy), batch, RoutingContext())

    grey = [~seen[name].flatten(1).any(1) for name in "ab"]
    dropped = torch.stack([*grey, batch["label"] == 10]).float()
    assert (dropped.mean(1) - 0.3).abs().max() < 0.06  # Three standard errors.
    assert (dropped.corrcoef() - torch.eye(3)).abs().max() < 0.13
    assert torch.equal(seen["b"][~grey[1], :1], batch["data"][~grey[1]])


def test_an_adapters_own_source_wins_and_a_changed_frozen_one_is_noticed(dit, tmp_path):
    def start(recipe, adapter):
        state = models_of(recipe).module.state_dict()
        return torch.cat(
            [each.flatten() for name, each in state.items() if (owner_of(name) or "-")[0] == adapter]
        )

    one, two = (recipe_of(dit, f"seed={seed}") for seed in (1, 2))
    settings = [f"init_from={save_untrained(one, tmp_path / 'one')}", "adapters.b.optimize=false"]
    recipe = recipe_of(dit, *settings, f"adapters.b.init_from={save_untrained(two, tmp_path / 'two')}")
    assert torch.equal(start(recipe, "a"), start(one, "a"))
    assert torch.equal(start(recipe, "b"), start(two, "b"))
    assert not torch.equal(start(one, "b"), start(two, "b"))

    assert recipe.defines_run("adapters.b.checksum")
    assert not recipe.defines_run("adapters.b.init_from")
    with pytest.raises(UserError, match="other weights"):
        recipe_of(dit, *settings, f"adapters.b.checksum={recipe.config.adapters['b'].checksum}")
    assert list(recipe_of(dit, "adapters.b.enable=false").setup.adapters) == ["a"]


def test_another_encoder_is_refused_for_a_frozen_adapter_and_noted_for_a_trained_one(
    dit, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(logging.getLogger("moediff"), "propagate", True)  # The command line turns it off.
    source = f"init_from={save_untrained(recipe_of(dit), tmp_path / 'earlier')}"
    for change in "kind=canny", "transforms=[{kind: grayscale}]":
        with pytest.raises(UserError, match=f"another encoder: adapters.b.encoder.{change[:4]}"):
            recipe_of(dit, source, f"adapters.b.encoder.{change}", "adapters.b.optimize=false")
    models_of(recipe_of(dit, source, "adapters.b.encoder.kind=canny"))
    assert "adapters.b.encoder.kind is canny, but was identity" in caplog.text
    assert "adapters.a.encoder" not in caplog.text


def test_a_preview_has_conditions_above_predictions(sd, tmp_path):
    folder = save_captioned_folder(tmp_path / "unseen", count=11, seed=1)
    recipe = recipe_of(sd, f"preview.path={folder}", "preview.count=3", "preview.encoded=true")
    preview = job_of(recipe).preview(models_of(recipe))

    def tile(row, column):  # Images of 16 pixels are shown four times as large.
        return np.asarray(preview.grid)[2 + 66 * row :: 4, 2 + 66 * column :: 4][:16, :16]

    assert preview.grid.size == (3 * 66 + 2, 3 * 66 + 2)
    assert np.array_equal(tile(0, 2), Image.open(folder / "2.png"))
    assert set(np.unique(tile(1, 2))) == {0, 255}
    assert [text for text, _ in preview.captioned] == list(CAPTIONS[:3])

    fixed = recipe_of(sd, f"preview.path={{a: {folder}, b: {folder}}}", "data.prompt=ink", "preview.count=1")
    assert fixed.previews.prompts == ["ink"]
    with pytest.raises(UserError, match="paired by position"):
        recipe_of(sd, f"preview.path={{a: {folder}, b: {sd.parent / 'data'}}}")


def test_dinov2_as_the_style_encoder_and_a_tiny_vae(sd, tmp_path):
    require_model("facebook/dinov2-small", "config.json", "preprocessor_config.json", "model.safetensors")
    sizes = {"encoder_block_out_channels": (4, 4), "decoder_block_out_channels": (4, 4)}
    diffusers.AutoencoderTiny(**sizes, num_encoder_blocks=(1, 1), num_decoder_blocks=(1, 1)).save_pretrained(
        tmp_path / "vae"
    )
    encoder = {"kind": "vision", "path": "facebook/dinov2-small"}
    adapter = {
        "encoder": encoder,
        "mapper": "vector",
        "mode": "only_cross",
        "rank": 2,
        "c_dim": 4,
        "optimize": True,
    }
    file = write_config(tmp_path / "run.yaml", sd.parent / "base", {"style": adapter}, sd.parent / "data")
    recipe = recipe_of(file, f"vae.path={tmp_path / 'vae'}", "train.steps=1", "train.global_batch_size=1")

    before, after, _ = train_plainly(recipe)
    assert before["mapper_style.ls.0.weight"].shape == (4, 384)
    assert not torch.equal(before["mapper_style.ls.0.weight"], after["mapper_style.ls.0.weight"])

    pixels, encoder = (
        np.random.default_rng(0).integers(256, size=(224, 224, 3), dtype=np.uint8),
        recipe.setup.encoders["style"],
    )
    wanted = encoder.network(**encoder.processor(pixels, do_resize=False, return_tensors="pt")).pooler_output
    got = encoder(torch.from_numpy(pixels).movedim(-1, 0)[None] / 127.5 - 1)
    torch.testing.assert_close(got, wanted, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("adapters.a.mode=only_cross", "matches no layer of this DiT.\nUse only_self, only_value"),
        ("adapters.a.rank=0.01", "0.01 of a layer's 20 inputs"),
        ("adapters.a.rank=1.5", "in a, rank should be"),
        ("adapters.b.rnak=2", "in b, Unknown key rnak. Did you mean rank"),
        ("adapters.a.mapper=vector", "needs the mapper pyramid or pyramid_xl"),
        ("adapters.a.lora_scale=0", "cannot be trained"),
        ("adapters.a.optimize=false", "a has nothing to load"),
        ("adapters={a: {optimize: false}, b: {enable: false}}", "Every adapter is frozen"),
        ("adapters={a: {enable: false}, b: {enable: false}}", "at least one"),
        ("adapters.my style={}", "is not a valid name"),
        ("snapshot.every=2", "cannot be merged"),
        ("controlnet.path=anywhere", "needs a UNet"),
        ("preview.path=nowhere", "nowhere does not exist"),
        ("preview.path={a: nowhere}", "one for each of a, b"),
    ],
)
def test_mistakes(dit, override, message):
    with pytest.raises(UserError, match=message):
        recipe_of(dit, override)


def test_a_map_cannot_condition_the_caption(sd):
    with pytest.raises(UserError, match="read the caption"):
        recipe_of(sd, "adapters.a.mode=full")


def test_the_published_configs_load():
    files = list(bundled_folder("configs").glob("loradapter_*.yaml"))
    assert len(files) == 6
    for file in files:
        assert all(each.optimize for each in load_recipe_config(str(file), [], print).adapters.values())
