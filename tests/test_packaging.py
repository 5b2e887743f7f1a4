"""moediff installed outside the checkout. Only its dependencies come from the test environment."""

import shutil
import sys
import sysconfig

import pytest

from tests.support.commands import succeed
from tests.support.ranks import ROOT

pytestmark = pytest.mark.thorough

SOURCES = ["moediff", "configs", "ds_configs", "csrc", "pyproject.toml", "README.md", "LICENSE", ".gitignore"]


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_installed_package_trains_on_the_fused_path(tmp_path, origin):
    project, site = tmp_path / "project", tmp_path / "site"
    project.mkdir()
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, project / name)
    if origin == "wheel":
        succeed(sys.executable, "-m", "build", "--no-isolation", cwd=project)  # By way of the sdist.
        (requirement,) = project.glob("dist/*.whl")
    else:
        identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
        for arguments in (["init"], ["add", "."], [*identity, "commit", "--message", "Test"]):
            succeed("git", *arguments, cwd=project)
        requirement = f"git+{project.as_uri()}"
    succeed(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        site,
        requirement,
    )
    shutil.rmtree(project)

    # -S leaves .pth files unread, and with them the editable install of this checkout.
    path = f"{site}:{sysconfig.get_path('purelib')}"
    arguments = "train", "--config", "digits", "train.steps=2"
    output = succeed(
        sys.executable,
        "-S",
        site / "bin/moediff",
        *arguments,
        cwd=tmp_path,
        PYTHONPATH=path,
        TORCH_EXTENSIONS_DIR=tmp_path,
    )

    assert "backend fused_cpu" in output
    assert (tmp_path / "runs/digits/checkpoints/step-00000002/manifest.json").exists()
