"""A run of every recipe, begun with the first release's own code, resumes to the stored curve here."""

import json
import sys

import numpy as np
import pytest

from moediff.config.section import flatten
from moediff.recipes.registry import load_recipe_config
from tests.recipes.test_stored_curves import CASES, CURVES, SAMPLES, outcome, write_inputs
from tests.support.commands import succeed
from tests.support.release import IN_FORKS, unpack_release

pytestmark = pytest.mark.thorough

RESUMED = [
    *("promoe_ec", "upcycled", "cache", "pixart", "pixart_cache", "pixel_edm"),
    *("lcm", "lcm_lora", "lora_sd", "conditional_lora", "conditional_lora_sd"),
]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return unpack_release(tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def home(release, tmp_path_factory):
    home, commands = write_inputs(tmp_path_factory.mktemp("home")), []
    for name in RESUMED:
        training, _, first = CASES[name]
        commands += [first] if first else []
        commands.append(
            f"train {training} output_dir=runs/{name} log.every=1 log.preview_every=0 train.steps=2"
        )
    succeed(sys.executable, "-c", IN_FORKS, *commands, cwd=home, PYTHONPATH=release, timeout=600)
    return home


@pytest.mark.parametrize("name", RESUMED)
def test_a_run_resumes(home, name):
    curve, images = outcome(home, name, makes_cache=False)
    assert "Resuming from" in (home / "runs" / name / "train.log").read_text()
    assert curve == [pytest.approx(row, rel=1e-4) for row in json.loads(CURVES.read_text())[name]]
    np.testing.assert_allclose(images.astype(int), np.load(SAMPLES)[name], rtol=0, atol=1)


def test_its_configs_mean_what_they_did(release):
    script = (
        "import json, sys; from moediff.recipes.registry import load_recipe_config as load; "
        "print(json.dumps([load(name, [], len).model_dump(mode='json') for name in sys.argv[1:]]))"
    )
    files = sorted(map(str, release.glob("configs/*.yaml")))
    released = succeed(sys.executable, "-c", script, *files, cwd=release, PYTHONPATH=release)
    assert len(files) > 30
    for file, then in zip(files, json.loads(released.splitlines()[0]), strict=True):
        now = flatten(load_recipe_config(file, [], print).model_dump(mode="json"))
        assert {key: now[key] for key in flatten(then)} == flatten(then), file
