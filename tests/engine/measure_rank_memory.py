"""How much resident memory a rank gains while it loads, previews, snapshots, samples and exports.

    python -m tests.engine.measure_rank_memory [--blocks 32] [--ranks 4] [--keep-freed]

The model is a narrow Nucleus-Image with random weights. Each task runs on a tiny model first, so that imports
and library code do not count. The figure is Linux's peak resident size, less the size when the task began.

CPU ranks keep freed blocks under 32 MiB for reuse. The published models' blocks are far larger and go back to
the system, so these do too, unless --keep-freed is given.
"""

import argparse
import ctypes
import gc
import json
import math
import os
import re
import shutil
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from moediff.cli.main import main
from moediff.distributed import cluster as cluster_module
from moediff.distributed.cluster import join_ranks, sharing_work
from moediff.distributed.device import M_MMAP_THRESHOLD
from moediff.engine.cluster import join_cluster
from moediff.engine.monitor.validation import validate
from moediff.engine.saving.snapshots import write_snapshot
from moediff.inference.loading import open_model
from moediff.recipes.registry import load_recipe_config
from moediff.recipes.setting_up import make_recipe
from tests.support.published import IMAGE_SIZE, LENGTH, nucleus_transformer, save_tiny_nucleus
from tests.support.ranks import Ranks
from tests.support.runs import make_trainer, save_now
from tests.support.text import save_captioned_folder

MODELS = ("tiny", "large")
PROMPT = "a b c"


def _status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1])


def _bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


@contextmanager
def _measuring(folder, task):
    """The large model's figures replace the tiny one's."""
    gc.collect()
    if not (folder / "keep-freed").exists():
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**19)
        # A command joins the ranks again, which would raise the threshold in the middle of the task.
        cluster_module.keep_freed_memory = lambda: None
    ctypes.CDLL(None).malloc_trim(0)  # Memory that was freed earlier could hide a gain.
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before, read = _status("VmRSS"), _bytes_read()
    yield
    gain = {"task": task, "resident": _status("VmHWM") - before, "read": _bytes_read() - read}
    (folder / f"gain-{task}-{os.environ['RANK']}.json").write_text(json.dumps(gain))


def _save_models(folder, blocks):
    save_captioned_folder(folder / "images", count=40, captions=[PROMPT])
    for model in MODELS:
        save_tiny_nucleus(folder / model)
    shutil.rmtree(folder / "large/transformer")
    nucleus_transformer(
        num_layers=blocks,
        attention_head_dim=128,
        axes_dims_rope=(16, 56, 56),
        mlp_ratio=4.0,
        num_experts=16,
        moe_intermediate_dim=304,
        capacity_factors=[2.0] * blocks,
    ).save_pretrained(folder / "large/transformer", max_shard_size="300MB")


def _trainer(folder, model, recipe, cluster):
    config = {
        "recipe": recipe,
        "output_dir": str(folder / f"{model}-{recipe}"),
        "base": {"path": str(folder / model)},
        "data": {"kind": "captioned_folder", "path": str(folder / "images"), "image_size": IMAGE_SIZE},
        "text_encoder": {"max_length": LENGTH},
        "train": {"steps": 1, "global_batch_size": 4},
        "optimizer": {"name": "sgd"},
        "ema": {"enabled": recipe == "finetune"},
        "parallel": {"zero_stage": 3, "expert_parallel": 2},
        "validation": {"samples": 4},
        "sample": {"steps": 1, "prompts": [PROMPT]},
    }
    file = folder / f"config-{cluster.rank}.yaml"
    file.write_text(json.dumps(config))
    return make_trainer(make_recipe(load_recipe_config(str(file), [], print)), cluster)


def _lora(folder):
    with sharing_work(), join_cluster() as cluster:
        for model in MODELS:
            with _measuring(folder, "start lora"):
                _trainer(folder, model, "lora", cluster)


def _finetune(folder):
    with sharing_work(), join_cluster() as cluster:
        for model in MODELS:
            with _measuring(folder, "start finetune"):
                trainer = _trainer(folder, model, "finetune", cluster)
            with _measuring(folder, "held-out loss"):
                validate(trainer)
            with _measuring(folder, "preview"):
                assert trainer.preview()
            save_now(trainer, run := folder / f"{model}-finetune")
            with _measuring(folder, "snapshot"):
                write_snapshot(trainer, run)


def _sample(folder):
    with sharing_work(), join_ranks() as cluster:
        for precision in "fp32", "bf16":
            for model in MODELS:
                out = folder / f"{model}-{precision}"
                options = ["--out", str(out), "--num", str(cluster.ranks), "--batch-size", "1", "--shard"]
                with _measuring(folder, f"sample {precision}"):
                    run = str(folder / f"{model}-finetune")
                    assert main(["sample", run, *options, "--precision", precision]) == 0


def _export(folder):
    for model in MODELS:
        run, out = folder / f"{model}-finetune", folder / f"{model}-export"
        with _measuring(folder, "export"):
            assert main(["export", str(run), "--out", str(out)]) == 0


def measure(folder, blocks, ranks, keeps_freed=False):
    """The model's bytes in fp32, and for each task any rank's largest gain and the bytes that all read."""
    if keeps_freed:
        (folder / "keep-freed").touch()
    jobs = (_save_models, 1, blocks), (_lora, ranks), (_finetune, ranks), (_sample, ranks), (_export, 1)
    for function, count, *arguments in jobs:
        with Ranks(count, folder, function, folder, *arguments) as started:
            started.expect(*[0] * count, timeout=1200)
    gains, reads = Counter(), Counter()
    for file in sorted(folder.glob("gain-*.json"), key=lambda file: file.stat().st_mtime):
        gain = json.loads(file.read_text())
        gains[gain["task"]] = max(gains[gain["task"]], gain["resident"])
        reads[gain["task"]] += gain["read"]
    return 4 * sum(map(math.prod, open_model(folder / "large").shapes.values())), gains, reads


def _report():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--blocks", type=int, default=32)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--keep-freed", action="store_true")
    arguments = parser.parse_args()
    os.environ |= {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        whole, gains, reads = measure(Path(folder), arguments.blocks, arguments.ranks, arguments.keep_freed)
    share = whole / arguments.ranks
    print(f"{whole // 4:,} parameters: {whole / 2**20:,.0f} MiB in fp32, {share / 2**20:,.0f} MiB a rank")
    for task, gain in gains.items():
        read = reads[task] / whole
        print(f"{task:15} {gain / 2**20:6,.0f} MiB {gain / share:5.2f} shares; {read:.2f} models read")


if __name__ == "__main__":
    _report()
