import json
import shutil

import numpy as np
import pytest
from PIL import Image

from moediff.cli.main import main
from moediff.errors import UserError
from moediff.tools.sampling.sample_folder import SampleFolder
from tests.support.ranks import Ranks
from tests.support.runs import finish


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A DiffMoE, whose images depend on which others are in their batch, with DDPM's noise at every step."""
    folder = tmp_path_factory.mktemp("sampling") / "run"
    finish(
        folder,
        "objective={kind: ddpm, num_train_timesteps: 10, beta_end: 0.2}",
        "train.steps=5",
        "checkpoint.every=1",
        "sample.batch_size=3",
        "sample.labels=random",
        ranks=1,
    )
    return folder


def command(run, out, *arguments, num=10):
    return ["sample", str(run), "--out", str(out), "--num", str(num), *arguments]


def arrays(out):
    with np.load(out / "samples.npz") as file:
        return file["arr_0"], file["arr_1"]


@pytest.fixture(scope="module")
def alone(run):
    assert main(command(run, run.parent / "alone")) == 0
    return run.parent / "alone"


def test_exactly_n_pngs_with_the_pixels_and_labels_of_the_npz(alone):
    images, labels = arrays(alone)
    files = sorted((alone / "images").iterdir())
    assert (images.shape, images.dtype, labels.dtype) == ((10, 8, 8, 1), np.uint8, np.int64)
    assert [file.name for file in files] == [f"img{n:06d}_class{label}.png" for n, label in enumerate(labels)]
    assert np.array_equal([Image.open(file) for file in files], images[..., 0])
    assert len(np.unique(images, axis=0)) == 10


def test_three_ranks_give_the_same_images(run, alone, tmp_path):
    with Ranks(3, tmp_path, main, command(run, tmp_path / "out")) as ranks:
        assert ranks.expect(0, 0, 0).count("Grid:") == 1
    np.testing.assert_equal(arrays(tmp_path / "out"), arrays(alone))


def test_a_repeated_command_makes_only_the_batches_that_are_missing(run, alone, tmp_path, capsys):
    out = shutil.copytree(alone, tmp_path / "out")
    files = sorted((out / "images").iterdir())
    files[4].rename(files[4].with_name(f".123.{files[4].name}"))  # As a killed job leaves it.
    (out / "samples.npz").unlink()
    untouched = [file.stat().st_ino for file in files[:3] + files[6:]]

    assert main(command(run, out)) == 0

    assert "has 7 of 10 images already" in capsys.readouterr().out
    assert [file.stat().st_ino for file in files[:3] + files[6:]] == untouched
    assert sorted((out / "images").iterdir()) == files
    np.testing.assert_equal(arrays(out), arrays(alone))


def test_raising_num_extends_the_folder(run, alone, tmp_path):
    assert main(command(run, tmp_path, num=4)) == main(command(run, tmp_path)) == 0
    np.testing.assert_equal(arrays(tmp_path), arrays(alone))


def test_sweep(run, alone, tmp_path):
    assert main(command(run, tmp_path, "--checkpoints", "3", "5", "--guidance", "10.5", "2")) == 0

    folders = sorted(tmp_path.iterdir())
    assert [folder.name for folder in folders] == [
        f"step-0000000{n}-guidance-{w}" for n in "35" for w in ("10.5", "2")
    ]
    np.testing.assert_equal(arrays(folders[-1]), arrays(alone))
    assert len({arrays(folder)[0].tobytes() for folder in folders}) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--seed", "1"], "seed was 0 and is now 1"),
        (["--weights", "live"], "weights was ema and is now live"),
        (["--num", "5"], "holds more than 5 images"),
        (["--checkpoints", "7"], "Steps that work: 3, 4 or 5"),
        (["--solver", "heun"], "Use ddpm, ddim or lcm"),
        (["--steps", "11"], "2 to 10 steps"),
        (["--guided-channels", "2"], "1 channel(s)"),
        (["--guidance", "nan"], "sample.guidance"),
        (["--vae", "elsewhere"], "needs no VAE"),
    ],
)
def test_mistakes_leave_the_folder_alone(run, alone, arguments, message, capsys):
    before = {file: file.read_bytes() for file in alone.rglob("*.*")}
    assert main(command(run, alone, *arguments)) == 2
    assert message in capsys.readouterr().err
    assert {file: file.read_bytes() for file in alone.rglob("*.*")} == before


@pytest.mark.parametrize("channels", [1, 3, 16])
def test_any_number_of_channels_survives_the_pngs(tmp_path, channels):
    images = np.random.default_rng(0).integers(256, size=(2, 4, 4, channels), dtype=np.uint8)
    folder = SampleFolder(tmp_path, [1, 0])
    folder.claim({})
    folder.write(range(2), images)
    folder.pack(num_classes=2)
    np.testing.assert_equal(arrays(tmp_path), (images, [1, 0]))


def test_a_folder_is_resumed_with_tuples_and_with_keys_that_it_is_too_old_for(tmp_path):
    folder = SampleFolder(tmp_path, [0])
    folder.claim({"prompts": ("a fox",)})
    folder.write(range(1), np.zeros((1, 4, 4, 3), dtype=np.uint8))
    with pytest.raises(UserError, match=r"eta was 0\.0 and is now 0\.5"):
        folder.claim({"prompts": ("a fox",), "eta": 0.5})
    folder.claim({"prompts": ("a fox",), "eta": 0.0})
    assert folder.missing() == []


def test_bf16_gives_nearly_the_same_images_and_is_never_mixed_with_fp32(run, alone, tmp_path, capsys):
    assert main(command(run, tmp_path, "--precision", "bf16")) == 0
    assert json.loads((tmp_path / "settings.json").read_text())["precision"] == "bf16"
    difference = np.abs(arrays(tmp_path)[0].astype(int) - arrays(alone)[0])
    assert 0 < difference.mean() < 1
    assert main(command(run, tmp_path)) == 2
    assert "precision was bf16 and is now fp32" in capsys.readouterr().err


def test_a_folder_that_records_no_precision_holds_fp32_samples(run, alone, tmp_path):
    out = shutil.copytree(alone, tmp_path / "out")
    settings = json.loads((out / "settings.json").read_text())
    del settings["precision"]
    (out / "settings.json").write_text(json.dumps(settings))
    assert main(command(run, out, "--precision", "bf16")) == 2
    assert main(command(run, out, num=12)) == 0


def test_tf32_is_refused_on_a_cpu(run, tmp_path, capsys):
    assert main(command(run, tmp_path, "--precision", "tf32")) == 2
    assert "needs a GPU" in capsys.readouterr().err
