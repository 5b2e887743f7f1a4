"""Score samples against a reference: FID, sFID, IS, precision and recall, or FD on other features."""

import argparse
from typing import get_args

from moediff.cli.arguments import at_least
from moediff.config.limits import MAX_IMAGE_SIDE
from moediff.config.schema import FeaturesName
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
        "--features", choices=get_args(FeaturesName), default="inception", help="default: inception"
    )
    parser.add_argument(
        "--model",
        metavar="NAME_OR_PATH",
        help="Inception's weights file, or the folder or Hugging Face name of a DINOv2 or a backbone; "
        "default: the published Inception weights, facebook/dinov2-large or microsoft/resnet-50",
    )
    parser.add_argument(
        "--input-size",
        type=at_least(1, MAX_IMAGE_SIDE),
        metavar="PIXELS",
        help="the side to which images are resized for the features; default: the network's own",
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
        arguments.input_size,
    )
