import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from moediff.cli.main import main
from moediff.data.stream import ExampleStream, collate
from moediff.engine.job import job_of
from moediff.engine.models import Models
from moediff.errors import UserError
from moediff.inference.loading import open_model
from tests.support.plain import assert_same_updates, filled, train_plainly
from tests.support.ranks import start_training
from tests.support.runs import logged_metrics
from tests.support.text import (
    TINY_PIXART,
    pixart_recipe,
    save_captioned_folder,
    save_run,
    save_tiny_pixart,
    watch_encoders,
)

# Buckets of 12, 6 and, below the batch of 4, 3 images.
SIZES = [(16, 16), (20, 40), (24, 24), (20, 40), (17, 17), (45, 15), (32, 32)]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("pixart")
    save_tiny_pixart(home / "base", use_additional_conditions=True)
    save_captioned_folder(home / "images", 21, SIZES)
    return home


def settings(home):
    return [f"init_from={home}/base", f"data.path={home}/images"]


LESSON = ["data.random_crop=true", "validation.samples=2", "validation.every=1", "train.steps=6"]


@pytest.fixture(scope="module")
def run(home):
    """Begun on two ranks, and finished on one, to which `init_from` no longer leads anywhere."""
    command = ["--config", str(TINY_PIXART), f"output_dir={home}/run", *settings(home), *LESSON]
    first = [
        "train.steps=4",
        "train.micro_batch_size=1",
        "train.activation_checkpointing=true",
        "data.workers=1",
    ]
    with start_training(2, home, [*command, "parallel.zero_stage=3", *first]) as ranks:
        assert "21 images in 3 bucket(s) of 3 to 12" in ranks.expect(0, 0)
    with start_training(1, home, [*command, "parallel.zero_stage=1", f"init_from={home}/gone"]) as ranks:
        assert "Resuming from" in ranks.expect(0)
    return home / "run"


def test_buckets_at_zero_3_match_one_process_and_resume_on_another_rank_count(home, run):
    recipe = pixart_recipe(*settings(home), *LESSON)
    stream = ExampleStream(recipe.examples, recipe.config.seed)
    batches = [stream.batch(range(first, first + 4)) for first in range(0, 24, 4)]
    assert len({batch["data"].shape for batch in batches}) == 3
    assert 0 < sum(batch["dropped"].sum() for batch in batches) < 24
    # No bias of the keys changes a softmax.
    assert_same_updates(run, train_plainly(recipe), idle=["to_k.bias"])
    assert all(line["held_out/loss"] > 0 for line in logged_metrics(run))


def test_sample_takes_prompts_and_needs_the_encoder_only_for_new_ones(run, tmp_path, capsys):
    def sample(name, *options):
        status = main(["sample", str(run), "--out", str(tmp_path / name), "--num", "2", *options])
        return status or np.load(tmp_path / name / "samples.npz")["arr_0"]

    no_encoder = "--text-encoder", str(tmp_path)
    stored, mixed = sample("a", *no_encoder), sample("b", "--prompt", "../'owl'", "--prompt", " SNOW")
    assert stored.shape == (2, 16, 16, 3)
    assert np.array_equal(stored[1], mixed[1])
    assert not np.array_equal(stored[0], mixed[0])
    assert sample("c", "--prompt", "an owl", *no_encoder) == 2
    assert "Cannot load the text encoder" in "".join(capsys.readouterr())


def test_previews_show_each_prompt_under_its_caption(home, run, monkeypatch):
    recipe = pixart_recipe(*settings(home))
    model = open_model(run).load()
    preview = job_of(recipe).preview(Models(model, model))
    assert [caption for caption, _ in preview.captioned] == ['A "red" fox/🦊', "snow"]
    with Image.open(run / "previews/step-00000006.png") as saved:
        assert np.abs(np.asarray(saved, int) - preview.grid).max() <= 1

    monkeypatch.setattr("moediff.recipes.training_data.previews.PREVIEW_PIXELS", 16 * 16)
    large = job_of(recipe).preview(Models(model, model))
    assert np.abs(np.asarray(preview.grid.crop((0, 0, *large.grid.size)), int) - large.grid).max() <= 1
    assert large.grid.width == 2 * large.captioned[0][1].width - 2


def test_what_the_network_is_conditioned_on_in_training(home):
    data = pixart_recipe(*settings(home), "data.posterior=mode").data
    random = np.random.default_rng(0)
    batch = collate([data.read(1, None, 0), data.read(3, random, 1)])
    condition, wanted = (
        data.condition(batch),
        data.conditioning.encode(["two owls", ""], (4, 8, 8), data.captions.device),
    )
    for name in ("caption", "mask"):
        assert torch.equal(condition[name], wanted[name])
    assert (condition["resolution"].tolist(), condition["aspect_ratio"].tolist()) == (
        [[20, 40]] * 2,
        [[0.5]] * 2,
    )
    latents = data.clean_samples(batch | {"latent_noise": torch.ones(2, 4, 6, 12)})
    torch.testing.assert_close(latents, 0.5 * data.vae.module.encode(batch["data"]).latent_dist.mode())
    assert data.caption(1) == "two owls"


def test_small_buckets_can_be_left_out(home):
    data = pixart_recipe(*settings(home), "data.min_bucket_size=4").data
    assert {data.read(index, None, 0)["data"].shape for index in range(len(data))} == {
        (3, 16, 16),
        (3, 12, 24),
    }
    assert "18 images in 2 bucket(s) of 6 to 12 (3 more" in data.describe()


def test_a_later_stage_may_grow_the_images_and_add_micro_conditions(home, tmp_path):
    stored = open_model(save_tiny_pixart(tmp_path))
    recipe = pixart_recipe(
        *settings(home), f"init_from={tmp_path}", "model={input_size: 12, micro_conditions: true}"
    )
    state = filled(recipe.build_model(), recipe.initial_weights()).state_dict()
    torch.testing.assert_close({name: state[name] for name in stored.shapes}, stored.load().state_dict())
    assert len(state) == len(stored.shapes) + 8
    assert recipe.data.read(0, None, 0)["data"].shape == (3, 24, 24)


def test_pixarts_stored_features_train_with_no_text_encoder(home, tmp_path, monkeypatch):
    online = pixart_recipe(*settings(home), "data.buckets=false", "data.flip=false").data
    batch = collate([online.read(0, None, 0)])
    wanted, (mean, std) = online.condition(batch), online.vae.moments(batch["data"])
    (tmp_path / "data_info.json").write_text('[{"path": "0.png", "prompt": "", "height": 16, "width": 16}]')
    latents = tmp_path / "img_vae_features_16resolution/noflip"
    for folder in (tmp_path / "caption_features_new", latents):
        folder.mkdir(parents=True)
    np.savez(
        tmp_path / "caption_features_new/0", caption_feature=wanted["caption"], attention_mask=wanted["mask"]
    )
    np.save(latents / "0", torch.cat([mean[0], std[0]]))

    data = f"data={{kind: pixart, path: {tmp_path}, stored_latents: true, stored_captions: true}}"
    keys = [*settings(home), data, "data.buckets=false", "data.flip=false", f"output_dir={tmp_path}/run"]
    encoders = watch_encoders(monkeypatch)
    recipe = pixart_recipe(*keys)
    data = recipe.data
    assert [weights() for weights in encoders] == [None]
    assert f"read from {latents}, {tmp_path}/caption_features_new" in data.describe()
    torch.testing.assert_close(data.constants, online.constants)
    noise, stored = {"latent_noise": torch.randn(1, 4, 8, 8)}, collate([data.read(0, None, 0)])
    torch.testing.assert_close(data.clean_samples(stored | noise), online.clean_samples(batch | noise))
    torch.testing.assert_close(data.condition(stored), wanted, rtol=2**-11, atol=1e-7)  # They are fp16.

    save_run(recipe)
    (save_run(recipe, step=2) / "rank-00000.safetensors").unlink()
    torch.testing.assert_close(pixart_recipe(*keys).constants, recipe.constants, rtol=0, atol=0)
    assert len(encoders) == 1
    assert len(pixart_recipe(*keys, "sample.prompts=[snow, owls, rain]").constants) == 8
    assert len(encoders) == 2


def save_null(file, value):
    save_file({"null_caption": torch.full((10, 16), value), "null_mask": torch.ones(10).long()}, file)
    return f"text_encoder.null_caption={file}"


def test_a_run_keeps_the_null_caption_that_it_began_with(home, tmp_path):
    file = tmp_path / "null.safetensors"
    keys = [*settings(home), f"output_dir={tmp_path}/run", save_null(file, 1.0)]
    save_run(pixart_recipe(*keys))

    def null(*overrides):
        return pixart_recipe(*keys, *overrides).constants["null_caption"].mean()

    assert null() == 1
    save_null(file, 2.0)
    with pytest.raises(UserError, match="is not the null caption that the run was trained with"):
        null()
    assert null(f"output_dir={tmp_path}/new") == 2
    file.unlink()
    assert null() == 1
    for mistake in (f"output_dir={tmp_path}/new", f"text_encoder.null_caption={tmp_path}/typo.pth"):
        with pytest.raises(UserError, match=r"read text_encoder\.null_caption"):
            null(mistake)
    assert null(f"output_dir={tmp_path}/new", f"init_from={tmp_path}/run") == 1


def test_a_real_checkpoint_has_the_constants_for_a_resume(home, run, tmp_path):
    keys = [*settings(home), f"output_dir={run}"]
    with pytest.raises(UserError, match="is not the null caption that the run was trained with"):
        pixart_recipe(*keys, save_null(tmp_path / "null.safetensors", 1.0))
    own = {name: one for name, one in open_model(run).constants.items() if name.startswith("null_")}
    save_file(own, tmp_path / "null.safetensors")
    resumed = pixart_recipe(*keys, f"text_encoder.null_caption={tmp_path}/null.safetensors")
    torch.testing.assert_close(resumed.constants, open_model(run).constants, rtol=0, atol=0)


def test_a_fixed_image_leaves_the_data_and_the_held_out_samples_the_same(home, tmp_path):
    images = shutil.copytree(home / "images", tmp_path / "images")
    (images / "5.png").write_bytes(b"")  # Its bucket is left out, but that of squares is not.
    broken, fixed = (
        pixart_recipe(*settings(home), f"data.path={folder}", "data.min_bucket_size=4").data
        for folder in (images, home / "images")
    )
    assert (len(broken), len(fixed)) == (19, 18)
    assert broken.fingerprint == fixed.fingerprint != pixart_recipe(*settings(home)).data.fingerprint
    before, after = (set(data.kept[data.pick_held_out(6)].tolist()) for data in (broken, fixed))
    assert before - after <= {5}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.depth=3", "does not fit this model: model.depth was 2 and is now 3"),
        ("model.input_size=9", r"model.patch_size \(2\) must divide model.input_size \(9\)"),
        ("init_from=./nowhere", "init_from: "),
        ("data.min_bucket_size=13", "the largest bucket has 12 samples"),
        ("sample.solver=euler", "does not suit objective.kind=ddpm"),
    ],
)
def test_mistakes_are_refused(home, override, message):
    with pytest.raises(UserError, match=message):
        pixart_recipe(*settings(home), override)


@pytest.mark.slow
def test_the_digits_demo_follows_its_prompts(tmp_path, monkeypatch):
    from demos.digits import draw, share_followed, trained

    monkeypatch.setattr("demos.digits.RUNS", tmp_path)
    assert share_followed(*draw(trained("pixart_digits"), 500)) >= 0.95
