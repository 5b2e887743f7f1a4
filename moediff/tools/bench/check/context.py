"""What a part of the check works with, inside its own process."""

import math
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

from moediff.distributed.cluster import Cluster
from moediff.engine.cluster import join_cluster
from moediff.errors import TrainingError, summary
from moediff.tools.bench.check.parts import PARTS
from moediff.tools.bench.check.runner import findings_file

Command = Callable[[Sequence[str]], int]  # Runs `moediff` with these arguments, in this process.


@dataclass
class Context:
    """All ranks of the part call its methods together."""

    name: str
    out: Path
    cluster: Cluster
    scratch: Path  # A folder that is deleted when the part ends.
    command: Command
    failures: list[str] = field(default_factory=list)

    @property
    def on_gpu(self) -> bool:
        return self.cluster.device.type == "cuda"

    def expert_parallel(self, experts: int) -> int:
        return math.gcd(self.cluster.ranks, experts)

    def say(self, text: str) -> None:
        """Write `text` to disk at once, since a faulty kernel can end the process."""
        if self.cluster.is_main:
            with findings_file(self.out, self.name).open("a", encoding="utf-8") as file:
                print(text, file=file)

    def judge(self, title: str, holds: bool, finding: str) -> None:
        self.say(f"- {title} {'passes' if holds else 'FAILS'}: {finding}.")
        if not holds:
            self.failures.append(title)

    @contextmanager
    def attempting(self, title: str) -> Iterator[None]:
        """An error inside is reported as a failure of `title`, and the part continues."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.judge(title, False, summary(error))

    def run(self, *arguments: object) -> None:
        print("moediff", *arguments)
        if status := self.command(list(map(str, arguments))):
            raise TrainingError(f"`moediff {arguments[0]}` exited with status {status}")


def run_part(name: str, out: Path, command: Command) -> list[str]:
    """Return the titles of what failed."""
    module, _, function = PARTS[name].function.partition(".")
    with join_cluster() as cluster, ExitStack() as stack:
        own = stack.enter_context(tempfile.TemporaryDirectory(dir=out)) if cluster.is_main else None
        context = Context(name, out, cluster, Path(cluster.gather(own)[0]), command)
        with context.attempting(name):
            getattr(import_module(f"{__package__}.{module}"), function)(context)
        cluster.gather(None)  # Wait until no rank needs the scratch folder.
    return context.failures
