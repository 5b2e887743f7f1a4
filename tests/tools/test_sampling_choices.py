"""`moediff sample --class` and `--prompts`."""

import json
from pathlib import Path

import numpy as np
import pytest

from moediff import MoEDiffPipeline
from moediff.cli.main import main
from tests.support.text import save_tiny_pixart

EXPORT = Path(__file__).with_name("export-version-1")
UNCONDITIONAL = Path(__file__).parents[1] / "inference/unet-export-version-1"


@pytest.fixture(scope="module")
def pixart(tmp_path_factory):
    return save_tiny_pixart(tmp_path_factory.mktemp("pixart"))


def sample(source, out, *arguments):
    return main(list(map(str, ["sample", source, "--out", out, "--steps", 2, *arguments])))


def test_images_cycle_through_the_classes_that_are_asked_for(tmp_path, capsys):
    pipeline = MoEDiffPipeline.from_pretrained(EXPORT)
    pipeline.register_to_config(id2label={"0": "cat", "1": "dog"})
    pipeline.save_pretrained(tmp_path / "named")
    out = tmp_path / "out"
    assert sample(tmp_path / "named", out, "--class", "dog", "--class", 0, "--num", 3) == 0
    stored = np.load(out / "samples.npz")
    assert stored["arr_1"].tolist() == [1, 0, 1]
    want = pipeline([1, 0, 1], seed=0, num_inference_steps=2, output_type="np").images
    assert np.array_equal(stored["arr_0"], np.round(255 * want))

    assert sample(tmp_path / "named", out, "--num", 3) == 2
    assert "classes was [1, 0] and is now []" in capsys.readouterr().err


def test_a_folder_that_records_no_classes_is_extended(tmp_path):
    assert sample(EXPORT, tmp_path, "--num", 1) == 0
    settings = json.loads((tmp_path / "settings.json").read_text())
    del settings["classes"]
    (tmp_path / "settings.json").write_text(json.dumps(settings))
    assert sample(EXPORT, tmp_path, "--num", 2) == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_of_prompts_is_the_same_as_typing_them(pixart, tmp_path, encoding):
    (tmp_path / "prompts.txt").write_bytes("a fox\r\n\r\n  café, at night \r\n \t\r\n".encode(encoding))
    assert sample(pixart, tmp_path / "file", "--prompts", tmp_path / "prompts.txt", "--prompt", "owls") == 0
    typed = ["--prompt", "a fox", "--prompt", "café, at night", "--prompt", "owls"]
    assert sample(pixart, tmp_path / "typed", *typed, "--num", 3) == 0
    for name in "settings.json", "grid.png":
        assert (tmp_path / "file" / name).read_bytes() == (tmp_path / "typed" / name).read_bytes()


def test_choices_that_do_not_suit_the_model_are_refused(pixart, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in {"blank": b"\r\n \n", "latin": b"a fox\ncaf\xe9", "good": b"a fox"}.items():
        Path(name).write_bytes(content)
    for source, arguments, message in [
        (EXPORT, ["--class", 1000], "no class named '1000'. Give a number up to"),
        (EXPORT, ["--prompts", "good"], "reads no text. Leave out --prompt and --prompts, or use --class"),
        (UNCONDITIONAL, ["--class", 0], "has no classes. Leave out --class"),
        (pixart, ["--class", 0], "has no classes. Use --prompt"),
        (pixart, ["--prompts", "blank"], "blank holds no prompt"),
        (pixart, ["--prompts", "latin"], "latin, line 2, is not UTF-8"),
        (pixart, ["--prompts", "typo"], "Cannot read typo"),
    ]:
        assert sample(source, "out", *arguments) == 2
        assert message in capsys.readouterr().err
