"""The scores as a table and as JSON."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from moediff import __version__
from moediff.console import markdown_table
from moediff.distributed.device import hardware_name
from moediff.files import write_json
from moediff.tools.evaluation.network import Network
from moediff.tools.evaluation.scoring import Summary

FORMAT_VERSION = 1
PUBLISHED_COUNT = 50_000
DECIMALS = {
    "FID": 3,
    "sFID": 3,
    "FD-DINOv2": 2,
    "FD": 3,
    "FD-pixels": 4,
    "IS": 2,
    "precision": 4,
    "recall": 4,
}


class Report:
    def __init__(self, network: Network, reference: Summary) -> None:
        self.network = network
        self.reference = {**_describe(reference), "stored_statistics": list(reference.stored)}
        self.results: list[dict[str, Any]] = []

    def add(self, samples: Summary, metrics: dict[str, float]) -> None:
        self.results.append({**_describe(samples), "metrics": metrics})

    def write(self, path: Path) -> None:
        content = {
            "format_version": FORMAT_VERSION,
            "moediff": __version__,
            "torch": torch.__version__,
            "hardware": hardware_name(self.network.device),
            "network": asdict(self.network.identity),
            "reference": self.reference,
            "results": self.results,
            "best": self._best()["path"],
        }
        write_json(path, content)

    def table(self) -> str:
        """The scores as Markdown, with the network, the reference and any notes."""
        lines = [["samples", "images", *self.results[0]["metrics"]]]
        for result in self.results:
            figures = (f"{value:.{DECIMALS[name]}f}" for name, value in result["metrics"].items())
            lines.append([result["path"], f"{result['pictures']:,}", *figures])
        if len(self.results) > 1:
            marks = ["best" if result is self._best() else "" for result in self.results]
            lines = [[*line, mark] for line, mark in zip(lines, ["", *marks], strict=True)]
        notes = self._notes()
        heading = [
            f"Features: {self.network.identity.describe()}",
            f"Reference: {self.reference['path']}, {self.reference['pictures']:,} images",
        ]
        return "\n".join([*heading, "", *markdown_table(lines), *[""] * bool(notes), *notes])

    def _best(self) -> dict[str, Any]:
        """The first result with the lowest Fréchet distance."""
        return min(self.results, key=lambda result: result["metrics"][self.network.distance_name])

    def _notes(self) -> list[str]:
        notes = []
        if stored := self.reference["stored_statistics"]:
            notes.append(f"- The reference's statistics for {' and '.join(stored)} are those stored in it.")
        for entry in [self.reference, *self.results]:
            if (used := entry["precision_recall_pictures"]) < entry["pictures"]:
                notes.append(f"- Precision and recall use {used:,} of the images in {entry['path']}.")
        if any(result["pictures"] != PUBLISHED_COUNT for result in self.results):
            notes.append(f"- Scores depend on the count. Published ones are of {PUBLISHED_COUNT:,} samples.")
        return notes


def _describe(summary: Summary) -> dict[str, Any]:
    return {
        # A name that is not UTF-8 must still be printable.
        "path": os.fsencode(summary.images.path).decode(errors="replace"),
        "pictures": len(summary.images),
        "shape": summary.images.shape,
        "precision_recall_pictures": len(summary.manifold.points) if summary.manifold else 0,
    }
