"""Write one HTML page on runs: scores against compute, losses, previews, and what their experts do."""

import argparse

from moediff.cli.arguments import STORED_MODEL, add_trust_code, at_least
from moediff.console import console
from moediff.files import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help=STORED_MODEL)
    parser.add_argument(
        "--out", type=user_path, default="report.html", metavar="FILE", help="default: report.html"
    )
    parser.add_argument(
        "--samples",
        type=at_least(0),
        default=256,
        metavar="N",
        help="the number of samples on which routing is measured; 0 loads no model (default: 256)",
    )
    for option, part in (("--vae", "VAE"), ("--text-encoder", "text encoder"), ("--base", "base model")):
        parser.add_argument(option, metavar="PATH", help=f"where the runs' {part} is now, if it has moved")
    add_trust_code(parser, "a run")


def run(arguments: argparse.Namespace) -> None:
    from moediff.inference.loading import OpenOptions  # Slow to import.
    from moediff.tools.report.page import write_report

    options = OpenOptions(arguments.vae, arguments.text_encoder, arguments.base, arguments.trust_code)
    write_report(arguments.runs, arguments.out, arguments.samples, options)
    console.print(f"Report: {arguments.out}")
