"""Teach the small PixArt inverted digits with a LoRA, and compare its samples before and after.

python -m demos.adapt_digits
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from demos.digits import FULL_INK, RUNS, draw, share_followed, trained
from moediff.data.formats.digits import DIGIT_NAMES
from moediff.data.grids import make_grid

IMAGES = 500
SAMPLES = 1000
MOST_BEFORE, LEAST_AFTER, LEAST_FOLLOWED = 0.1, 0.9, 0.9
SHOWN = 40


def write_inverted_digits(folder: Path) -> None:
    """Write a data set as a user would: images, each with its caption in a .txt file beside it."""
    folder.mkdir(parents=True, exist_ok=True)
    digits = load_digits()
    for number in range(IMAGES):
        pixels = np.round(255 * (1 - digits.images[number] / FULL_INK)).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"{number:03}.png")
        (folder / f"{number:03}.txt").write_text(f"a handwritten {DIGIT_NAMES[digits.target[number]]}\n")


def share_inverted(images: np.ndarray) -> float:
    """The share of images brighter than mid-grey. Among the real digits, exactly the inverted ones are."""
    return float((images.mean((1, 2, 3)) > 255 / 2).mean())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the seed of the samples")
    seed = parser.parse_args().seed
    base = trained("pixart_digits")
    write_inverted_digits(RUNS / "inverted_digits")
    run = trained("pixart_lora_digits")

    (before, labels), (after, _) = draw(base, SAMPLES, seed), draw(run, SAMPLES, seed)
    followed = share_followed(255 - after, labels)
    print(f"before: inverted {share_inverted(before):6.1%}  followed {share_followed(before, labels):6.1%}")
    print(f"after:  inverted {share_inverted(after):6.1%}  followed {followed:6.1%}")
    image = run / "comparison.png"
    make_grid(np.concatenate([before[:SHOWN], after[:SHOWN]]), len(DIGIT_NAMES)).save(image)
    print(f"Image: {image}")

    if (
        share_inverted(before) < MOST_BEFORE
        and share_inverted(after) > LEAST_AFTER
        and followed >= LEAST_FOLLOWED
    ):
        return 0
    print(
        f"Missed: under {MOST_BEFORE:.0%} must be inverted before and over {LEAST_AFTER:.0%} after, "
        f"with {LEAST_FOLLOWED:.0%} of the prompts followed."
    )
    return 1


if __name__ == "__main__":
    sys.exit(main())
