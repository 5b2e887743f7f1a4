"""The folder of a benchmark's results. A benchmark replaces only its own earlier results."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from moediff.output_folders import locking, refuse_unknown_files
from moediff.tools.bench.check.parts import PARTS

CHECK_FILES = [f"{name}.{suffix}" for name in PARTS for suffix in ("md", "log")]

# For each target: its main file, text that identifies that file as ours, and the files that go with it.
RESULTS = {
    "experts": ("experts.json", b'"moediff"', ["experts.png"]),
    "step": ("step.json", b'"moediff"', ["step.png"]),
    "host": ("host.json", b'"moediff"', []),
    "check": ("report.md", b"# GPU check", CHECK_FILES),
}


@contextmanager
def holding_results(out: Path, target: str) -> Iterator[None]:
    written = [RESULTS[name] for name in ([target, "experts"] if target == "check" else [target])]
    with locking(out, "--out", [name for record, _, others in written for name in (record, *others)]):
        for record, mark, others in written:
            if not ((out / record).is_file() and mark in (out / record).read_bytes()):
                refuse_unknown_files(out, [record, *others])
        yield
