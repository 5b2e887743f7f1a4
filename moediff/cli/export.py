"""Write a run's model as a diffusers pipeline folder."""

import argparse

from moediff.cli.arguments import add_trained_model
from moediff.console import console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trained_model(parser)
    parser.add_argument(
        "--format",
        choices=["pipeline", "dit", "peft", "kohya", "model"],
        default="pipeline",
        help="pipeline (default): MoEDiffPipeline for our DiT, else diffusers' own; "
        "dit: diffusers' DiTPipeline; peft: a LoRA's adapter, for peft and diffusers; "
        "kohya: a LoRA's adapter, for ComfyUI; model: the network alone",
    )
    parser.add_argument(
        "--dtype",
        choices=["fp32", "bf16", "fp16"],
        default="fp32",
        help="the dtype of the denoiser's weights in the files; default: fp32",
    )


def run(arguments: argparse.Namespace) -> None:
    from moediff.inference.exporting import export
    from moediff.inference.loading import OpenOptions  # Slow to import.

    options = OpenOptions(arguments.vae, arguments.text_encoder, arguments.base, arguments.trust_code)
    export(arguments.run, arguments.out, arguments.weights, arguments.format, options, arguments.dtype)
    console.print(f"Export: {arguments.out}")
