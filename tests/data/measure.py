"""The latents' figures in docs/2-train/data.md: `python -m tests.data.measure SCRATCH_FOLDER`.

The data take 11 GB there, and are made once and kept. Each figure comes from a newly forked process.
"""

import argparse
import multiprocessing
import os
import shutil
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import torch

from moediff.data.cache.plan import Plan, VaeRecord
from moediff.data.cache.records import EncodedSample
from moediff.data.cache.shards import finish_cache, write_shard
from moediff.data.config import VaeConfig
from moediff.data.encoders.vae import load_vae
from moediff.data.stream import ExampleStream, micro_batches
from moediff.distributed.device import keep_freed_memory
from moediff.recipes.denoise.recipe import DenoisingRecipe
from tests.support.images import opened, settle
from tests.support.runs import tiny_config
from tests.support.vae import save_small_vae

SHAPE = (4, 32, 32)
BATCH = 64
SAMPLES = {"cache": 12_800, "npz": 1_280}


def make_cache(root, samples, vae, config):
    moments = np.random.default_rng(0).standard_normal((1024, 2, 2, *SHAPE), np.float32)
    plan = Plan(
        samples=samples,
        shard_size=len(moments),
        sample_bytes=moments[0].nbytes,
        data_fingerprint="random",
        reading=2,
        probes=[],
        vae=VaeRecord.of(vae, config),
        downscale=vae.downscale,
        shape=SHAPE,
        bucket_sizes=[vae.image_shape(SHAPE)[1:]],
        has_mirrored=True,
        num_classes=1000,
    )
    for shard in range(plan.shards):
        numbered = enumerate(plan.samples_of(shard))
        write_shard(root, plan, shard, [EncodedSample(moments[row], n % 1000) for row, n in numbered])
    finish_cache(root, plan, [])


def make_class_folders(root, samples, suffix, write):
    """1,280 files a class, named as in ImageNet. Those of a class are links to one file."""
    for label in range(samples // 1280):
        (folder := root / f"n{label:08d}").mkdir()
        first, *others = (folder / f"{folder.name}_{number}{suffix}" for number in range(1280))
        write(first)
        for other in others:
            other.hardlink_to(first)


def make(kind, root, samples, vae, config):
    moments = np.random.default_rng(0).standard_normal((8, 32, 32), np.float32)
    if kind == "cache":
        make_cache(root, samples, vae, config)
    else:
        arrays = {"latent": moments, "latent_flip": moments}
        make_class_folders(root, samples, ".latent.npz", lambda path: np.savez_compressed(path, **arrays))


def clocks():
    return np.array([time.perf_counter(), time.process_time()])


def private_mib(process):
    return process.memory_full_info().uss / 2**20


def start_up(kind, root, vae):
    before, start = psutil.Process().memory_info(), clocks()
    source = opened(kind, root, SHAPE, vae)
    (wall, cpu), after = clocks() - start, psutil.Process().memory_info()
    held = (after.rss - after.shared - before.rss + before.shared) / 2**20
    print(f"{len(source):,} samples in {wall:.3f} s ({cpu:.3f} s of CPU), holding {held:.1f} MiB", flush=True)


def loader(kind, root, config, workers):
    model = "model.in_channels=4", "model.input_size=32", f"vae.path={config.path}"
    data = f"data.kind={kind}", f"data.path={root}", "data.flip=true"
    stream = ExampleStream(
        DenoisingRecipe.from_config(tiny_config("unused", "dense", *model, *data)).examples, seed=0
    )
    return micro_batches(stream, first=0, size=BATCH, stride=BATCH, workers=workers, pin_memory=False)


def rate(kind, root, config, workers):
    for path in root.glob("*.safetensors"):  # Into the page cache: this times the loader, not the disk.
        path.read_bytes()
    batches, count, rates = loader(kind, root, config, workers), 50, []
    next(batches)
    reader = psutil.Process().children()[0] if workers else psutil.Process()
    for _ in range(7):
        start, used = time.perf_counter(), sum(reader.cpu_times()[:2])
        for _ in islice(batches, count):
            pass
        seconds = time.perf_counter() - start, sum(reader.cpu_times()[:2]) - used
        rates.append(count * BATCH / np.array(seconds))
    wall, cpu = np.median(rates, axis=0)
    print(f"{wall:,.0f} samples/s ({cpu:,.0f} for each second of the reader's CPU)", flush=True)


def in_fork(function, *arguments):
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == 0


def report(label, function, *arguments):
    print(f"  {label}: ", end="", flush=True)
    in_fork(function, *arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--kinds", nargs="+", choices=SAMPLES, default=list(SAMPLES))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()  # As a rank does.
    vae, config = load_vae(VaeConfig(path=str(save_small_vae(arguments.scratch / "vae"))))
    for kind, samples in ((kind, SAMPLES[kind] * times) for kind in arguments.kinds for times in (1, 10)):
        root = arguments.scratch / f"{kind}-{samples}"
        if not root.exists():
            draft = Path(tempfile.mkdtemp(dir=arguments.scratch))
            in_fork(make, kind, draft, samples, vae, config)
            settle(draft).rename(root)
        os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=arguments.scratch)
        print(f"data.kind={kind}")
        report("first start", start_up, kind, root, vae)
        report("later start", start_up, kind, root, vae)
        report("in the rank", rate, kind, root, config, 0)
        report("one worker", rate, kind, root, config, 1)
        shutil.rmtree(os.environ["XDG_CACHE_HOME"])


if __name__ == "__main__":
    main()
