"""Does denoising teach a UNet to tell clothes apart? A linear probe must gain from the training."""

import json
import sys
from pathlib import Path
from typing import Any

import torch

from demos.digits import moediff, trained
from moediff.data.grids import make_grid
from moediff.inference.generation import image_maker_of
from moediff.inference.loading import open_model

# Each network gets its best block, chosen on a tenth of these training images.
PROBE = ["--grid", "--level", 4, "--train-samples", 6000, "--epochs", 5, "--batch-size", 64, "--lr", 0.03]
SAMPLES = 40


def probed(run: Path, name: str, *options: str) -> dict[str, Any]:
    out = run / f"probe-{name}.json"
    moediff("probe", run, *PROBE, *options, "--out", out)
    return json.loads(out.read_text())


def main() -> int:
    run = trained("pixel_fashion_mnist")
    stored = open_model(run)
    images = image_maker_of(stored, stored.load(), torch.device("cpu")).numbered_images(0, range(SAMPLES))
    make_grid(images, 1, columns=10).save(run / "samples.png")

    results = {"trained": probed(run, "trained"), "untrained": probed(run, "untrained", "--untrained")}
    print(f"\nSamples: {run / 'samples.png'}")
    for name, result in results.items():
        print(f"{name:>9}: {result['accuracy']:.2%} of the test images, from block {result['block']}")
    return int(results["trained"]["accuracy"] <= results["untrained"]["accuracy"])


if __name__ == "__main__":
    sys.exit(main())
