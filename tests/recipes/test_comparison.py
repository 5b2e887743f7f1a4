import sys
from pathlib import Path

import pytest
from PIL import Image

from demos import compare_families
from moediff.errors import UserError
from moediff.files import read_json
from tests.support.commands import succeed
from tests.support.ranks import ROOT

FASHION_MNIST = Path(compare_families.FULL.config("dense").data.path)


def test_the_families_have_equal_active_parameters(monkeypatch):
    compare_families.check_active_parameters(compare_families.FULL)
    monkeypatch.setitem(compare_families.MODELS, "diffmoe", "{router: diffmoe}")
    with pytest.raises(UserError, match="active parameters differ"):
        compare_families.check_active_parameters(compare_families.FULL)


@pytest.mark.slow
@pytest.mark.skipif(not FASHION_MNIST.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_the_command_measures_every_run_and_upcycles_to_every_family(tmp_path):
    command = sys.executable, "-m", "demos.compare_families", "--quick"
    succeed(*command, cwd=tmp_path, timeout=900, PYTHONPATH=ROOT)

    folder = tmp_path / compare_families.QUICK.folder
    written = read_json(folder / "results.json")
    assert [row["run"] for row in written["results"]] == list(compare_families.RUN_LIST)
    assert list(written["upcycled_starts"]) == list(compare_families.MODELS)
    with Image.open(folder / "samples.png") as image:
        assert image.height >= 2 * 28 * len(compare_families.RUN_LIST)
