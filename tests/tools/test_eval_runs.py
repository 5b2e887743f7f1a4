"""What `eval.every` samples for each recipe, and the references that it takes."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file

from moediff.config.schema import EvalConfig
from moediff.config.section import section_schema, validate
from moediff.distributed.cluster import join_ranks
from moediff.distributed.device import tf32_matmuls
from moediff.errors import UserError
from moediff.recipes.denoise.recipe import DenoisingRecipe
from moediff.tools.evaluation.archive import Archive
from moediff.tools.evaluation.data_images import DataImages
from moediff.tools.evaluation.image_folder import Folder
from moediff.tools.evaluation.run_scorer import RunScorer
from moediff.tools.evaluation.scoring import features_of
from tests.recipes.test_stored_curves import CASES, CURVES, in_folder, write_inputs
from tests.support.ranks import Ranks
from tests.support.runs import logged_metrics, tiny_config

EVAL = "eval.every=1 eval.features=pixels eval.input_size=2 eval.samples=5 eval.batch_size=3"
IMAGES = np.random.default_rng(0).integers(0, 256, (70, 8, 8), np.uint8)


@pytest.fixture
def open_scorer(tmp_path):
    def opened(*overrides):
        config = tiny_config(tmp_path, "dense", *EVAL.split(), *overrides)
        return RunScorer(DenoisingRecipe.from_config(config), cluster, tmp_path)

    with join_ranks() as cluster:
        yield opened


def write_idx(folder):
    for name, values in ("images-idx3", IMAGES), ("labels-idx1", np.zeros(len(IMAGES), np.uint8)):
        header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
        (folder / f"t10k-{name}-ubyte").write_bytes(header + values.tobytes())
    return folder / "t10k-images-idx3-ubyte"


def write_folder(folder, images=IMAGES):
    folder.mkdir(parents=True)
    for number, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{number}.bmp")
    return folder


def test_a_file_a_folder_and_a_data_section_give_the_images_statistics(open_scorer, tmp_path):
    np.savez(tmp_path / "real.npz", IMAGES)
    features = np.tile((IMAGES / 255).reshape(-1, 2, 4, 2, 4).mean((2, 4)).reshape(-1, 4), 3)
    for reference in (
        f"eval.reference={tmp_path / 'real.npz'}",
        f"eval.reference={write_folder(tmp_path / 'real')}",
        f"eval.reference.path={write_idx(tmp_path)}",
    ):
        found = open_scorer(reference).reference
        np.testing.assert_allclose(found.mean, features.mean(0), rtol=1e-6)
        np.testing.assert_allclose(found.covariance, np.cov(features.T), atol=1e-8)


def test_the_ranks_parts_of_a_reference_are_its_batches_in_turn(tmp_path):
    np.savez(tmp_path / "real.npz", IMAGES)
    source = DenoisingRecipe.from_config(tiny_config(tmp_path, "dense")).data.source
    for reference in (
        Archive(tmp_path / "real.npz"),
        Folder(write_folder(tmp_path / "real")),
        DataImages(source, 70, (1, 8, 8), torch.device("cpu")),
    ):
        whole = [batch.tolist() for batch in reference.batches(32)]
        assert list(map(len, whole)) == [32, 32, 6]
        for parts in 2, 4:
            for part in range(parts):
                assert [batch.tolist() for batch in reference.batches(32, part, parts)] == whole[part::parts]


def test_statistics_are_reused_until_the_images_or_the_features_change(open_scorer, tmp_path):
    folder, file = write_folder(tmp_path / "real"), tmp_path / "shared" / "real.safetensors"
    shared = [f"eval.reference={folder}", f"eval.statistics={file}"]

    def is_rewritten(*overrides):
        os.link(file, kept := tmp_path / "kept")
        mean = open_scorer(*shared, *overrides).reference.mean
        assert torch.equal(mean, torch.from_numpy(load_file(file)["mean"]))
        is_same = file.samefile(kept)
        kept.unlink()
        return not is_same

    open_scorer(*shared)
    assert not is_rewritten("seed=3", "eval.samples=9")
    Image.fromarray(255 - IMAGES[0]).save(folder / "0.bmp")  # Its name and size stay the same.
    assert is_rewritten()
    assert is_rewritten("eval.input_size=4")


@pytest.mark.parametrize("reference", ["{}", "{{kind: folder, path: {}}}"])
def test_references_with_the_same_file_names_are_told_apart(open_scorer, tmp_path, reference):
    write_folder(tmp_path / "real" / "a")
    write_folder(tmp_path / "other" / "a", 255 - IMAGES)
    shutil.copytree(tmp_path / "real", tmp_path / "copy")
    real, other, copy = (
        open_scorer(f"eval.reference={reference.format(tmp_path / name)}")
        for name in ("real", "other", "copy")
    )
    assert real.settings == copy.settings != other.settings
    np.testing.assert_allclose(other.reference.mean, 1 - real.reference.mean, rtol=1e-6)


def test_the_identity_of_an_idx_reference_never_changes(open_scorer, tmp_path):
    """Stored scores and statistics carry it."""
    assert open_scorer(f"eval.reference.path={write_idx(tmp_path)}").settings["reference"] == "c8049b20"


def test_features_never_use_tf32(open_scorer):
    network, seen = open_scorer("eval.reference_samples=8").network, []

    def watched(images):
        seen.extend([torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32])
        return network(images)

    with tf32_matmuls():
        features_of(IMAGES[..., None], watched)
        assert (seen, torch.backends.cuda.matmul.allow_tf32) == ([False, False], True)


def test_only_settings_that_change_the_score_tell_scores_apart(open_scorer):
    def settings(*overrides):
        return open_scorer("eval.reference_samples=8", *overrides).settings

    usual = settings()
    assert settings("seed=1", "eval.every=7", "model.depth=2", "sample.steps=9", "eval.steps=2") == usual
    for change in "eval.guidance=1", "eval.seed=1", "eval.reference_samples=9", "sample.shift=2":
        assert settings(change) != usual


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("eval.reference=typo.npz", "eval.reference: There is no typo.npz"),
        ("eval.reference=large.npz", "makes images of 8×8, but large.npz has grey images of 9×9"),
        ("eval.reference.kind=idx", "eval.reference: .*needs data.path"),
        ("eval.statistics=large.npz", "is no statistics file of moediff"),
        ("eval.features=backbone eval.model=.", r"eval.features=backbone: Cannot load \."),
        ("eval.solver=ddim", "eval.solver.*does not suit"),
    ],
)
def test_mistakes_are_refused_when_the_scorer_opens(open_scorer, tmp_path, monkeypatch, overrides, message):
    monkeypatch.chdir(tmp_path)
    np.savez("large.npz", np.zeros((5, 9, 9), np.uint8))
    with pytest.raises(UserError, match=message):
        open_scorer(*overrides.split())
    assert len(np.load("large.npz")["arr_0"]) == 5


def test_keys_without_an_effect_are_refused():
    schema = section_schema("eval", EvalConfig)
    assert validate(schema, {"eval": {"every": 0, "samples": 5}})
    for keys, message in (
        ({"samples": 5}, "eval.samples has no effect without eval.every"),
        ({"every": 1, "reference": "real.npz", "reference_samples": 5}, "Remove eval.reference_samples"),
    ):
        with pytest.raises(UserError, match=message):
            validate(schema, {"eval": keys})


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("home"))


def train(home, name, exits=0):
    training, _, first = CASES[name]
    command = f"train {training} {EVAL} output_dir=runs/{name} log.every=1 log.preview_every=0"
    with Ranks(1, home, in_folder, home, [*filter(None, [first]), command]) as ranks:
        return ranks.expect(exits)


THOROUGH = ("cache", "pixart_cache", "pixel_edm", "lcm_lora", "conditional_lora_sd")
SLOW = ("ddpm", "latents", "pixart", "pixel_ddpm", "lcm", "lcm_pixart", "lora", "lora_sd", "conditional_lora")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.thorough) for name in THOROUGH]
    + [pytest.param(name, marks=pytest.mark.slow) for name in SLOW],
)
def test_a_recipe_is_scored_and_keeps_its_stored_curve(home, name):
    assert "Could not" not in train(home, name)
    curve = logged_metrics(home / "runs" / name)
    assert all(line.pop("eval/frechet_distance") > 0 for line in curve)
    assert curve == [pytest.approx(row, rel=1e-4) for row in json.loads(CURVES.read_text())[name]]


@pytest.mark.thorough
def test_a_recipe_that_cannot_sample_refuses_scores(home):
    assert "eval.every needs a recipe that can sample" in train(home, "own_recipe", exits=2)
