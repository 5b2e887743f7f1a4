"""Runs of users' recipes are sampled, exported, planned and loaded, also those of the first release."""

import shutil
import sys
from unittest.mock import patch

import numpy as np
import pytest
import torch

from moediff import load_model
from moediff.errors import UserError
from tests.support.commands import succeed
from tests.support.extending import command_line, samples
from tests.support.own import EXAMPLE
from tests.support.own_parts import OwnModel, Tied
from tests.support.release import unpack_release
from tests.support.runs import TINY, logged_metrics, stored_tensors

PARTS = "tests.support.own_parts"
SHORT = "train.steps=4 checkpoint.every=2 log.every=1"
TRAININGS = {
    "flow": f"--config {EXAMPLE} settings.width=8 {SHORT}",
    "absolute": f"--config {TINY} recipe={PARTS}.Absolute model.family=dit model.depth=2 {SHORT}",
    "own_model": f"--config {TINY} recipe={PARTS}.OwnModel model=null {SHORT}",
}
TRUST = "--trust-code"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    command_line(home, *(f"train {arguments} output_dir={name}" for name, arguments in TRAININGS.items()))
    return home


@pytest.mark.parametrize("name", TRAININGS)
def test_a_run_and_its_export_give_the_same_samples(home, name):
    output = command_line(
        home,
        f"sample {name} --num 50 --out {name}/samples {TRUST}",
        f"export {name} --out {name}/export {TRUST}",
        f"sample {name}/export --num 50 --out {name}/again {TRUST}",
        f"plan {TRAININGS[name]} output_dir=planned --gpus 2 {TRUST}",
        f"report {name} --out {name}.html",
    )
    images = samples(home / name / "samples")
    assert images.shape == (50, 8, 8, 1)
    assert len(np.unique(images, axis=0)) == 50
    np.testing.assert_array_equal(samples(home / name / "again"), images)
    assert "Parameters: " in output


@pytest.mark.parametrize("name", ["absolute", "own_model"])
def test_a_denoising_recipe_resumes_on_two_ranks(home, name):
    run = shutil.copytree(home / name, home / f"{name}-resumed")
    command_line(home, f"train {TRAININGS[name]} output_dir={run} checkpoint.resume_step=2", ranks=2)
    assert logged_metrics(run) == [pytest.approx(row, rel=1e-4) for row in logged_metrics(home / name)]


def test_a_subclass_has_its_own_losses_and_settings(home):
    row = logged_metrics(home / "absolute")[-1]
    assert row["size"] > 0
    assert row["loss"] == pytest.approx(row["mse"] + row["size"])
    assert "weight: 0.5" in (home / "absolute/config.yaml").read_text()


def test_tied_weights_stay_tied_and_frozen_ones_come_from_the_recipe(home):
    model, stored = load_model(home / "own_model", trust_code=True), stored_tensors(home / "own_model")
    assert model.second.weight is model.first.weight
    assert torch.equal(model.first.weight, stored["ema/first.weight"])
    assert "weights/frozen.weight" not in stored

    def another_model(recipe):
        torch.manual_seed(1)
        return Tied(11)

    with patch.object(OwnModel, "model", another_model), pytest.raises(UserError, match="frozen weights"):
        load_model(home / "own_model", trust_code=True)


def test_init_from_brings_the_settings_and_the_weights(home):
    (home / "bare.yaml").write_text(f"recipe: flow.Flow\ncode_folders: [{EXAMPLE.parent}]\n")
    still = "train.steps=1 train.global_batch_size=4 optimizer.name=sgd optimizer.lr=1e-30"
    command = f"train --config bare.yaml init_from=flow output_dir=continued {still}"
    assert "flow.Flow. If you trust it" in command_line(home, command, exits=2)
    command_line(home, f"{command} {TRUST}")
    wanted = stored_tensors(home / "flow")["ema/0.weight"]
    assert torch.equal(stored_tensors(home / "continued")["weights/0.weight"], wanted)


@pytest.mark.parametrize("recipe", ["lora", "lcm"])
def test_a_denoising_recipes_own_model_is_a_base(home, recipe):
    (home / "based.yaml").write_text("data: {kind: digits}\ntrain: {steps: 1, global_batch_size: 2}\n")
    command_line(
        home,
        f"train --config based.yaml recipe={recipe} init_from=own_model output_dir={recipe} {TRUST}",
        f"sample {recipe} --num 2 --out {recipe}/samples {TRUST}",
    )
    assert samples(home / recipe / "samples").shape == (2, 8, 8, 1)


def test_init_from_needs_the_same_frozen_weights_and_a_resume_needs_no_init_from(home):
    source = shutil.copytree(home / "own_model", home / "source")
    command = f"train {TRAININGS['own_model']} init_from=source output_dir=second {TRUST}"
    assert "other frozen weights" in command_line(home, f"{command} seed=1", exits=2)
    command_line(home, command)
    shutil.rmtree(source)
    assert "Resuming from" in command_line(home, f"{command} train.steps=5")


def test_inherited_settings_import_nothing_without_trust(home):
    (home / "named.py").touch()
    (home / "importing.py").write_text(
        "from importlib import import_module\nfrom flow import Flow\n"
        "class Importing(Flow):\n"
        "    class Settings:\n        width: int = 4\n        module: str = 'os'\n"
        "    def __init__(self):\n        import_module(self.settings.module)\n"
    )
    command = f"train --config {EXAMPLE} recipe=importing.Importing train.steps=1"
    command_line(home, f"{command} settings.module=named output_dir=first")
    output = command_line(home, f"{command} init_from=first output_dir=refused", exits=2, unimported="named")
    assert "--trust-code" in output


def test_what_only_the_recipe_could_do_is_refused(home):
    output = command_line(home, f"sample flow --num 1 --steps 3 --out refused {TRUST}", exits=2)
    assert "samples by its own preview()" in output
    (home / "lora.yaml").write_text("data: {kind: digits}\ntrain: {steps: 1, global_batch_size: 2}\n")
    adapting = f"train --config lora.yaml recipe=lora base.path=flow output_dir=refused {TRUST}"
    whole = f"train --config lora.yaml init_from=own_model output_dir=refused {TRUST}"
    assert f"Set recipe={PARTS}.OwnModel" in command_line(home, whole, exits=2)
    assert "subclass of moediff.DenoisingRecipe" in command_line(home, adapting, exits=2)


@pytest.mark.thorough
def test_the_first_releases_example_resumes_and_is_sampled(tmp_path):
    release = unpack_release(tmp_path)
    arguments = f"--config examples/own_recipe/flow.yaml settings.width=8 {SHORT}"
    train = sys.executable, "-m", "moediff", "train", *arguments.split()
    succeed(*train, "output_dir=run", cwd=release, PYTHONPATH=release)
    shutil.copytree(release / "run", release / "resumed")
    (release / "moediff").rename(release / "released")
    command_line(release, f"train {arguments} output_dir=resumed checkpoint.resume_step=2")
    assert logged_metrics(release / "resumed") == [
        pytest.approx(row, rel=1e-5) for row in logged_metrics(release / "run")
    ]
    # That release did not record the module's folder.
    command_line(release / "examples/own_recipe", f"sample ../../run --num 2 --out samples {TRUST}")
    assert samples(release / "examples/own_recipe/samples").shape == (2, 8, 8, 1)
