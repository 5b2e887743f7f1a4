"""What a folder says about its run, without loading a weight."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from moediff.checkpoint.folders import find_checkpoint, list_checkpoints
from moediff.checkpoint.manifest import MANIFEST_FILE, RunState, read_manifest
from moediff.config.dotted import UntrustedCodeError, is_dotted
from moediff.config.loading import read_yaml
from moediff.config.section import flatten
from moediff.convert.downloading import fetch_model
from moediff.engine.metric_names import ACTIVE_PARAMETERS, MODEL_FLOPS, PARAMETERS, TEACHER_FLOPS, THROUGHPUT
from moediff.errors import UserError, explain_os_errors
from moediff.families.base.family import Family
from moediff.families.registry import built_in_network
from moediff.files import read_settings_text
from moediff.hub import Repository, is_hub_name, open_repository
from moediff.inference.loading import OpenOptions, is_export, open_model
from moediff.moe.counting import active_parameters
from moediff.tools.report.history import History, read_history

UNSET = "–"


@dataclass
class Run:
    name: str
    folder: Path
    hub_name: str | None = None  # With its commit.
    config: dict[str, Any] = field(default_factory=dict)
    history: History = field(default_factory=History)
    state: RunState | None = None  # Of the newest checkpoint.
    network: Family | None = None
    own_model: str | None = None  # The path of a user's family or recipe, which a report need not import.
    saved_step: int | None = None
    status: str | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def settings(self) -> dict[str, str]:
        """By dotted key."""
        return {key: _as_text(value) for key, value in flatten(self.config).items() if value is not None}

    def value(self, section: str, key: str) -> Any:
        values = self.config.get(section)
        return values.get(key) if isinstance(values, Mapping) else None

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        """Turn a `UserError` into a note, so that one damaged file does not hide the rest of the run."""
        try:
            yield
        except UntrustedCodeError:
            raise
        except UserError as error:
            self.notes.append(str(error))


def open_runs(sources: Sequence[str | Path], trust_code: bool = False) -> list[Run]:
    """Each run is named after its folder or repository, or after its whole path if two have the same name."""
    found = {each.origin: (each, str(source)) for source in sources for each in [open_repository(source)]}
    names = {
        origin: Path(source if is_hub_name(source) else origin).name for origin, (_, source) in found.items()
    }
    counts = Counter(names.values())
    return [
        _open_run(names[origin] if counts[names[origin]] == 1 else source, repository, trust_code)
        for origin, (repository, source) in found.items()
    ]


def _open_run(name: str, repository: Repository, trust_code: bool) -> Run:
    fetch_model(repository, "config.yaml", "metrics.jsonl", "status", "previews/*.png")
    folder = repository.folder
    run = Run(name, folder, repository.origin if is_hub_name(repository.origin) else None)
    settings, metrics = folder / "config.yaml", folder / "metrics.jsonl"
    with explain_os_errors(f"read {folder}"):
        has_checkpoint = (folder / MANIFEST_FILE).exists() or bool(list_checkpoints(folder))
        if not (has_checkpoint or settings.is_file() or metrics.is_file() or is_export(folder)):
            problem = "is not a run" if folder.exists() else "does not exist"
            raise UserError(f"{folder} {problem}. Give the folder of a run, a checkpoint or an export.")
    with run.noting_errors():
        if has_checkpoint:
            run.state = state = read_manifest(find_checkpoint(folder)).run
            run.config, run.saved_step = state.config, state.progress.step
            if is_dotted(state.model_class):
                run.own_model = state.model_class
            else:
                run.network = built_in_network(state.model_class, state.architecture)
        elif is_export(folder):
            stored = open_model(run.hub_name or folder, options=OpenOptions(trust_code=trust_code))
            run.config = stored.usage.model_dump(mode="json")
            run.network, run.saved_step = stored.network, stored.step
            run.own_model = None if stored.network.is_built_in else stored.network.class_name
    with run.noting_errors():
        if settings.is_file():  # Newer than the checkpoint's, once a run has been extended.
            run.config = read_yaml(str(settings))[1]
    with run.noting_errors():
        if metrics.is_file():
            run.history = read_history(metrics)
            run.notes += run.history.notes
    with run.noting_errors():
        if (folder / "status").is_file():
            run.status = read_settings_text(folder / "status").strip()
    return run


def summarize(run: Run) -> dict[str, str]:
    settings, step = run.settings, run.history.step or run.saved_step
    planned = run.value("train", "steps")
    of_planned = f" of {planned:,}" if isinstance(planned, int) and run.status else ""
    facts = {
        "Folder": run.hub_name or str(run.folder),
        "Recipe": settings.get("recipe"),
        "Model": run.own_model or (run.network and run.network.describe()),
        "Base": settings.get("base.path"),
        "Data": settings.get("data.path") or settings.get("data.kind") or settings.get("data.name"),
        "Batch": settings.get("train.global_batch_size"),
        "Step": step and f"{step:,}{of_planned}",
        "Status": run.status,
    }
    for title, name in (("Last loss", "loss"), ("Held-out loss", "held_out/loss")):
        if (curve := run.history.curves.get(name)) and curve.last is not None:
            facts[title] = f"{curve.last[0]:.4g}"
    return {title: str(fact) for title, fact in (facts | _costs(run)).items() if fact}


def _costs(run: Run) -> dict[str, str]:
    history, facts = run.history, {}
    total, active = history.costs.get(PARAMETERS), history.costs.get(ACTIVE_PARAMETERS)
    if not total and run.network and not run.own_model:  # Earlier releases did not log them.
        model = run.network.build()
        total, active = sum(each.numel() for each in model.parameters()), active_parameters(model)
    if total:
        facts["Parameters"] = f"{total:,}" + (f", {active:,} active" if active and active != total else "")
    if flops := history.costs.get(MODEL_FLOPS):
        teacher = history.costs.get(TEACHER_FLOPS)
        facts["Compute"] = f"{flops:.3g} FLOPs" + (f", and {teacher:.3g} in the teacher" if teacher else "")
    if speed := history.progress.get(THROUGHPUT):
        facts["Throughput"] = f"{np.median(speed.points()[1]):,.1f} images/s"
    if history.scores:
        alike = (each for each in history.scores if each.settings == history.scores[-1].settings)
        best = min(alike, key=lambda each: each.distance)
        facts["Best score"] = f"{best.distance:.4g} at step {best.step:,}"
    return facts


def differences(runs: Sequence[Run]) -> dict[str, list[str]]:
    """The settings that are not the same in all runs."""
    settings = [run.settings for run in runs]
    keys = sorted({key for each in settings for key in each} - {"output_dir"})
    rows = {key: [each.get(key, UNSET) for each in settings] for key in keys}
    return {key: row for key, row in rows.items() if len(set(row)) > 1}


def _as_text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text.replace(r"\${", "${")  # As `dump_config` escapes it.
