"""The formats' figures in docs/2-train/data.md: `python -m tests.data.measure_formats SCRATCH_FOLDER`.

It makes its data once, and needs 25 GB and 4.4 million files there. Each figure comes from a forked process.
"""

import argparse
import io
import json
import os
import shutil
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import torch
from PIL import Image
from pyarrow import parquet
from sklearn.datasets import load_sample_images

from moediff.data.source import View
from moediff.data.stream import ExampleStream, micro_batches
from moediff.distributed.device import keep_freed_memory
from tests.data.measure import in_fork, private_mib, report
from tests.support.images import opened_for, save_tar, settle

SHARD = 5000
BATCH = 64
# By name: the kind, and what the model is conditioned on.
FORMATS = {
    "folder": ("folder", "label"),
    "parquet": ("parquet", "label"),
    "parquet-snappy": ("parquet", "label"),
    "webdataset": ("webdataset", "label"),
    "captioned_folder": ("captioned_folder", "text"),
    "metadata": ("metadata", "text"),
    "parquet-captions": ("parquet", "text"),
    "webdataset-captions": ("webdataset", "text"),
}


def jpegs(side):
    """Random crops of two photographs."""
    random, photographs = np.random.default_rng(0), load_sample_images().images
    while True:
        top, left = random.integers(427 - 256), random.integers(640 - 256)
        crop = photographs[random.integers(2)][top : top + side, left : left + side]
        Image.fromarray(crop).save(buffer := io.BytesIO(), "JPEG", quality=90)
        yield buffer.getvalue()


def make(name, root, samples, side):
    (kind, condition), images = FORMATS[name], cycle(islice(jpegs(side), 10_000))
    for shard in range(samples // SHARD):
        rows = {f"{shard * SHARD + n:09d}": image for n, image in enumerate(islice(images, SHARD))}
        texts = {key: f"a photograph of a temple or of a flower, number {key}" for key in rows}
        if kind == "parquet":
            columns = {"image": [{"bytes": image, "path": f"{key}.jpg"} for key, image in rows.items()]}
            table = pa.table(columns | {"label": [shard] * SHARD, "text": list(texts.values())})
            compression = "snappy" if "snappy" in name else "none"
            parquet.write_table(
                table, root / f"train-{shard}.parquet", 100, compression=compression, use_dictionary=False
            )
            continue
        files = []
        for key, image in rows.items():
            files.append((f"{key}.jpg", image))
            if kind == "metadata":
                with (root / "metadata.jsonl").open("a") as table:
                    print(json.dumps({"file_name": f"{shard:05d}/{key}.jpg", "text": texts[key]}), file=table)
            elif condition == "text":
                files.append((f"{key}.txt", texts[key].encode()))
            elif kind == "webdataset":
                files.append((f"{key}.cls", b"%d" % shard))
        if kind == "webdataset":
            save_tar(root / f"{shard:05d}.tar", files)
            continue
        (folder := root / f"{shard:05d}").mkdir()
        for file, content in files:
            (folder / file).write_bytes(content)


class Images:
    """The samples as a loader reads them, without the noise, whose cost would hide any difference."""

    bucketing = None

    def __init__(self, source):
        self.source = source

    def __len__(self):
        return len(self.source)

    def example(self, index, random):
        return {"data": self.source.read(index, View()).values}


def open_as(name, root, side):
    return opened_for(FORMATS[name][1], FORMATS[name][0], root, side)


def loader(name, root, side, workers):
    stream = ExampleStream(Images(open_as(name, root, side)), seed=0)
    return micro_batches(stream, first=0, size=BATCH, stride=BATCH, workers=workers, pin_memory=False)


def rates(roots):
    """The formats take turns, so that a change in the machine's speed affects them alike."""
    loaders, seconds = {name: loader(name, root, 256, 0) for name, root in roots.items()}, []
    for _ in range(41):
        seconds.append(
            [timed(lambda batches=batches: list(islice(batches, 2))) for batches in loaders.values()]
        )
    for name, column in zip(roots, np.array(seconds).T, strict=True):
        ratio = np.median(np.array(seconds)[:, 0] / column)
        print(
            f"  {name}: {2 * BATCH / np.median(column):,.0f} images/s, {ratio:.2f} of the first", flush=True
        )


def timed(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def start_up(name, root):
    print(f"{timed(lambda: open_as(name, root, 16)):.2f} s", flush=True)


def worker_memory(name, root):
    batches = loader(name, root, 16, 1)
    for _ in islice(batches, 300):
        pass
    print(f"{private_mib(psutil.Process().children()[0]):.1f} MiB of its own", flush=True)


def made(scratch, name, samples, side):
    if not (root := scratch / f"{name}-{samples}-{side}").exists():
        draft = Path(tempfile.mkdtemp(dir=scratch))
        in_fork(make, name, draft, samples, side)
        settle(draft).rename(root)
    return root


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--samples", nargs="*", type=int, default=[100_000, 1_000_000])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()  # As a rank does.
    os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=arguments.scratch)
    print("One process, 10,000 JPEGs of 256×256 in a full shuffle")
    in_fork(rates, {name: made(arguments.scratch, name, 10_000, 256) for name in arguments.formats})
    for name in arguments.formats:
        for samples in arguments.samples:
            root = made(arguments.scratch, name, samples, 16)
            print(f"{name}, {samples:,} JPEGs of 16×16")
            report("first start", start_up, name, root)
            report("later start", start_up, name, root)
            report("a worker", worker_memory, name, root)
    shutil.rmtree(os.environ["XDG_CACHE_HOME"])


if __name__ == "__main__":
    main()
