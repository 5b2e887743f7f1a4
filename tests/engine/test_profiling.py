import gzip
import json

import pytest

from tests.support.runs import finish

pytestmark = pytest.mark.thorough


@pytest.mark.parametrize(("steps", "traced"), [(8, [4, 5, 6]), (2, [1, 2])])
def test_profile(tmp_path, steps, traced):
    output = finish(tmp_path / "run", "train.profile=true", f"train.steps={steps}")

    (path,) = (tmp_path / "run" / "profiles").iterdir()
    names = [event["name"] for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]]
    assert f"Profile: {path}" in output
    assert [name for name in names if name.startswith("step ")] == [f"step {step}" for step in traced]
    assert "moediff_cpu::activate_backward" in names
