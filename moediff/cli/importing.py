"""Turn a checkpoint of the ProMoE, DiffMoE, DiT, PixArt, DDAE or LoRAdapter repository into a run folder."""

import argparse

from moediff.cli.arguments import add_trust_code
from moediff.console import console
from moediff.files import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=user_path, metavar="FILE", help="upstream's .pt or .pth file, or LoRAdapter's folder"
    )
    parser.add_argument(
        "--config", required=True, help="the YAML that describes it, or a preset such as dit_xl"
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for example model.input_size=64")
    parser.add_argument("--out", type=user_path, required=True, metavar="DIR", help="a new or empty folder")
    add_trust_code(parser, "the config or its base")


def run(arguments: argparse.Namespace) -> None:
    from moediff.tools.importing.command import import_checkpoint  # Slow to import.

    lines = import_checkpoint(
        arguments.file, arguments.config, arguments.overrides, arguments.out, arguments.trust_code
    )
    console.print("\n".join(lines))
