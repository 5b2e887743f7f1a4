"""A family from outside the package is trained, distilled, adapted, sampled and exported like ours."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from moediff import load_model
from moediff.config.loading import read_yaml
from moediff.errors import UserError
from moediff.families.registry import built_in_families
from tests.support.extending import command_line, samples
from tests.support.runs import logged_metrics, stored_tensors

SHARED = {
    "data": {"kind": "digits"},
    "train": {"steps": 4, "global_batch_size": 8},
    "optimizer": {"name": "sgd", "lr": 0.1},
    "checkpoint": {"every": 2},
    "log": {"every": 1, "preview_every": 4},
}
TOY = {"recipe": "denoise", "model": {"family": "toy_family.Toy", "width": 12}, "sample": {"steps": 3}}
LOSS = "tests.support.own_parts.Reconstruction"
TRUST = "--trust-code"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "code").mkdir()  # It is not the working folder, so a run has to remember it.
    shutil.copy(Path(__file__).with_name("toy_family.py"), home / "code")
    (home / "code/toy.yaml").write_text(json.dumps(SHARED | TOY))
    (home / "bare.yaml").write_text(json.dumps(SHARED))
    command_line(home, "train --config code/toy.yaml output_dir=toy parallel.zero_stage=0")
    return home


def test_the_built_in_families_are_found_by_their_modules():
    assert set(built_in_families()) == {"dit", "hidream", "nucleus", "pixart", "stable_diffusion", "unet"}


def test_it_takes_its_classes_from_the_data_and_resumes_on_two_ranks_at_zero_3(home):
    assert stored_tensors(home / "toy")["weights/labels.weight"].shape == (11, 12)
    assert (home / "toy/previews/step-00000004.png").exists()
    shutil.copytree(home / "toy", home / "resumed")
    layout = "parallel.zero_stage=3 checkpoint.resume_step=2"
    command_line(home, f"train --config code/toy.yaml output_dir=resumed {layout}", ranks=2)
    assert logged_metrics(home / "resumed") == [
        pytest.approx(row, rel=1e-4) for row in logged_metrics(home / "toy")
    ]


@pytest.mark.parametrize(
    ("recipe", "loss"),
    [("lcm", "consistency"), ("lora", "mse"), ("lcm_lora", "consistency"), ("denoise", "mse")],
)
def test_every_recipe_starts_from_it_and_the_result_is_sampled(home, recipe, loss):
    command_line(home, f"train --config bare.yaml recipe={recipe} init_from=toy output_dir={recipe} {TRUST}")
    command_line(
        home,
        f"sample {recipe} --num 3 --out {recipe}/samples {TRUST}",
        f"export {recipe} --out {recipe}/export {TRUST}",
        f"sample {recipe}/export --num 3 --out {recipe}/again {TRUST}",
    )
    assert all(row[loss] > 0 and row["grad_norm"] > 0 for row in logged_metrics(home / recipe))
    assert samples(home / recipe / "samples").shape == (3, 8, 8, 1)
    np.testing.assert_array_equal(samples(home / recipe / "again"), samples(home / recipe / "samples"))


def test_load_model_gives_the_stored_weights_only_when_trusted(home, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # Later tests' processes would inherit the folder.
    model = load_model(home / "toy", trust_code=True)
    assert torch.equal(model.up.weight, stored_tensors(home / "toy")["ema/up.weight"])
    with pytest.raises(UserError, match=r"toy_family\.Toy"):  # Trust is not remembered.
        load_model(home / "toy")


def test_a_run_remembers_every_folder_that_its_code_came_from(home, tmp_path):
    """Here the family comes with a moved export, and the extra loss from the working folder."""
    command_line(home, f"export toy --out {tmp_path / 'received'} {TRUST}")
    (tmp_path / "work").mkdir()
    shutil.copy(home / "code/toy_family.py", tmp_path / "received")
    (tmp_path / "work/size.py").write_text(
        "import moediff\nclass Size(moediff.ExtraLoss):\n"
        "    def forward(self, hidden_states, batch):\n        return batch['output'].square().mean()\n"
    )
    keys = f"init_from=../received output_dir=../run extra_losses.size.name=size.Size {TRUST}"
    command_line(tmp_path / "work", f"train --config {home / 'bare.yaml'} {keys}")
    folders = read_yaml(str(tmp_path / "run/config.yaml"))[1]["code_folders"]
    assert set(folders) == {str(tmp_path / "work"), str(tmp_path / "received")}
    command_line(tmp_path, f"sample run --num 1 --out samples {TRUST}")


def test_it_is_planned_and_reported(home):
    output = command_line(home, f"plan --config toy/config.yaml --gpus 2 {TRUST}")
    assert f"Parameters: {11 * 12 + 66 * 12 + 13 * 64:,} in all" in output
    command_line(home, "report toy --out toy.html", unimported="toy_family")
    assert "toy_family.Toy" in (home / "toy.html").read_text()


@pytest.mark.parametrize(
    "command",
    [
        "sample toy --num 1 --out refused",
        "export toy --out refused",
        "plan --config toy/config.yaml",
        "train --config bare.yaml init_from=toy output_dir=refused",
        "train --config bare.yaml recipe=lora base.path=toy output_dir=refused",
    ],
)
def test_without_trust_it_is_refused_by_name_and_not_imported(home, command):
    output = command_line(home, command, exits=2, unimported="toy_family")
    assert "toy_family.Toy. If you trust it, add --trust-code" in output


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.widht=3", "Unknown key model.widht. Did you mean model.width?"),
        ("model.family=toy_family.Denoiser", "not a subclass of moediff's Family"),
        ("model.family=vit", "model.family should be dit, hidream, nucleus, pixart"),
        (f"'extra_losses.a={{name: {LOSS}, blocks: [0]}}'", "names its blocks' classes in `_no_split"),
        (f"extra_losses.a.name={LOSS}", "Reconstruction refuses the hidden_size None"),
        ("model.num_classes=3", "model.num_classes is 3, but the data have 10 classes"),
        (f"init_from=toy model.width=8 {TRUST}", "model.width was 12 and is now 8"),
    ],
)
def test_mistakes_are_refused(home, overrides, message):
    assert message in command_line(
        home, f"train --config code/toy.yaml output_dir=wrong {overrides}", exits=2
    )
