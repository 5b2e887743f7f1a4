"""Score samples against a reference: FID, sFID, IS, precision and recall, or FD-DINOv2."""

import argparse

from moediff.console import console
from moediff.files import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "samples",
        nargs="+",
        type=user_path,
        metavar="SAMPLES",
        help="an npz file, a folder that `moediff sample` wrote, or a folder of images",
    )
    parser.add_argument(
        "--reference",
        type=user_path,
        required=True,
        metavar="REF",
        help="an npz file or a folder of images",
    )
    parser.add_argument(
        "--features", choices=["inception", "dinov2"], default="inception", help="default: inception"
    )
    parser.add_argument(
        "--model",
        metavar="NAME_OR_PATH",
        help="Inception's weights file, or a DINOv2 folder or Hugging Face name; "
        "default: the published Inception weights, or facebook/dinov2-large",
    )
    parser.add_argument("--out", type=user_path, metavar="FILE", help="a .json file for the results")


def run(arguments: argparse.Namespace) -> None:
    from moediff.tools.evaluation.evaluate import evaluate  # Slow to import.

    evaluate(
        arguments.samples,
        arguments.reference,
        arguments.features,
        arguments.model,
        arguments.out,
        console.print,
    )
