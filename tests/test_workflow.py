"""The commands of docs/1-start/imagenet.md, as they stand there, with settings added to make them small."""

import os
import re
import shlex
import sys

import numpy as np
import pytest
from PIL import Image

from moediff.cli.main import main
from tests.support.commands import succeed
from tests.support.hub import require_model
from tests.support.ranks import ROOT, Ranks
from tests.support.runs import logged_metrics
from tests.support.vae import save_small_vae

pytestmark = pytest.mark.thorough

MODEL = ["vae.path=vae", "model.input_size=8", "model.depth=2", "model.hidden_size=32", "model.num_heads=2"]
TRAINING = [
    "train.steps=4",
    "train.global_batch_size=8",
    "train.routing_group_size=4",
    "optimizer.lr=1e-2",
    "ema.decay=0.5",
]
SMALL = {
    "cache": MODEL,
    "train": [
        *MODEL,
        *TRAINING,
        "parallel.expert_parallel=2",
        "validation.every=4",
        "sample={steps: 3, num: 12, batch_size: 3}",
    ],
    "eval": ["--features", "dinov2", "--model", "facebook/dinov2-small"],
}
CLASSES = ["n01440764", "n01443537", "n01484850"]


def in_folder(folder, arguments):
    os.chdir(folder)
    return main(arguments)


def test_folder_to_cache_to_run_to_samples_to_scores_to_pipeline(tmp_path):
    require_model("facebook/dinov2-small", "config.json", "model.safetensors")
    random = np.random.default_rng(0)
    save_small_vae(tmp_path / "vae")
    np.savez(
        tmp_path / "VIRTUAL_imagenet256_labeled.npz",
        random.integers(256, size=(12, 16, 16, 3), dtype=np.uint8),
    )
    for number in range(30):
        path = tmp_path / "imagenet" / "train" / CLASSES[number % 3] / f"{number}.JPEG"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(20 + number, 40, 3), dtype=np.uint8)).save(path)

    page, outputs = (ROOT / "docs" / "1-start" / "imagenet.md").read_text(), {}
    for line in re.findall(r"```sh\n(.*)\n```", page):
        launched = re.fullmatch(r"deepspeed --hostfile hosts launch/(\w+)\.py (.*)", line)
        name, *arguments = shlex.split(
            " ".join(launched.groups()) if launched else line.removeprefix("moediff ")
        )
        assert not launched or (ROOT / "launch" / f"{name}.py").exists()
        count = 2 if launched else 1
        with Ranks(count, tmp_path, in_folder, tmp_path, [name, *arguments, *SMALL.get(name, [])]) as ranks:
            outputs[name] = ranks.expect(*[0] * count, timeout=300)

    assert list(outputs) == ["cache", "train", "sample", "eval", "export"]
    assert "30 samples of 4×8×8 in 3 classes, of which 3 are held out" in outputs["train"]
    assert logged_metrics(tmp_path / "runs" / "promoe_xl")[-1]["held_out/loss"] > 0
    assert list((tmp_path / "runs" / "promoe_xl" / "previews").iterdir())
    assert all(text in outputs["eval"] for text in ("guidance-1.5", "facebook/dinov2-small"))

    samples = np.load(tmp_path / "samples" / "step-00000004-guidance-1.5" / "samples.npz")
    (snippet,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    script = snippet.replace("[0, 1, 2]", repr([CLASSES[label] for label in samples["arr_1"][:3]]))
    script += "import sys, numpy\nassert 'deepspeed' not in sys.modules\nnumpy.save('images.npy', images)"
    succeed(sys.executable, "-c", script, cwd=tmp_path, OMP_NUM_THREADS=1)
    assert np.array_equal(np.load(tmp_path / "images.npy"), samples["arr_0"][:3])
