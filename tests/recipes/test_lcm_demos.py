"""The demos that distil, which really train. Each fails by itself if its student misses the target."""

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


@pytest.mark.slow
def test_an_upcycled_pixart_and_its_student_follow_their_prompts(tmp_path):
    output = succeed(
        sys.executable, "-m", "demos.upcycle_pixart", cwd=tmp_path, timeout=3600, PYTHONPATH=ROOT
    )
    assert (tmp_path / output.partition("Routing maps: ")[2].splitlines()[0]).is_file()
