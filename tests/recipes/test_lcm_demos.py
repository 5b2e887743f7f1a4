"""The two demos, which really train. Each fails by itself if its student misses the target."""

import sys

import pytest

from tests.support.commands import succeed
from tests.support.ranks import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("teacher", ["pixart", "promoe"])
def test_the_student_beats_its_teacher(tmp_path, teacher):
    command = sys.executable, "-m", "demos.distil_digits", teacher
    output = succeed(*command, cwd=tmp_path, timeout=3600, PYTHONPATH=ROOT)
    assert (tmp_path / output.partition("Image: ")[2].splitlines()[0]).is_file()
