"""The stored models that `moediff sample` draws from, and the guide of each."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from moediff.checkpoint.folders import find_checkpoint, list_checkpoints, past_best_link, step_of
from moediff.checkpoint.manifest import MANIFEST_FILE
from moediff.convert.lora.files import is_adapter
from moediff.errors import UserError, either
from moediff.hub import Repository, is_hub_name, open_repository
from moediff.inference.loading import is_export
from moediff.tools.sampling.request import Request

logger = logging.getLogger(__name__)

GUIDE_SHARE = 1 / 16  # Of the model's steps, as in Karras et al. (2024).
MAX_GUIDE_SHARE = 1 / 2  # A later checkpoint is too much like the model. By default a run keeps only those.


class Source(NamedTuple):
    model: str
    guide: str | None


def find_sources(request: Request) -> list[Source]:
    """A name on the Hub gets its commit here, so that all ranks and all guidance scales see one model."""
    repository = open_repository(request.run)
    if request.autoguidance:
        return _with_early_checkpoints(request, repository)
    guide = _newest(open_repository(request.guide)) if request.guide is not None else None
    if not request.checkpoints:
        return [Source(_newest(repository), guide)]
    folders = _asked_for(request, _saved(request, repository, "--checkpoints"))
    if guide and "all" in request.checkpoints and len(folders) > 1:
        folders = [folder for folder in folders if folder.resolve() != Path(guide).resolve()]
    return [Source(_fetched(repository, folder), guide) for folder in folders]


def _newest(repository: Repository) -> str:
    if is_hub_name(repository.origin):
        return repository.origin
    path = repository.folder
    return str(path if is_export(path) or is_adapter(path) else find_checkpoint(path))


def _saved(request: Request, repository: Repository, option: str) -> dict[int, Path]:
    repository.fetch(*repository.matching(f"checkpoints/*/{MANIFEST_FILE}"))
    if saved := {step_of(folder): folder for folder in list_checkpoints(repository.folder)}:
        return saved
    cure = " Name a weaker model with --guide." if option == "--autoguidance" else ""
    raise UserError(f"{option} needs a run with checkpoints, and {request.run} has none.{cure}")


def _asked_for(request: Request, saved: Mapping[int, Path]) -> list[Path]:
    steps = (
        saved.keys() if "all" in request.checkpoints else dict.fromkeys(request.checkpoints or [max(saved)])
    )
    if missing := [step for step in steps if step not in saved]:
        raise UserError(
            f"{request.run} has no checkpoint of step {missing[0]}. Steps that work: {either(saved)}."
        )
    return [saved[int(step)] for step in steps]


def _fetched(repository: Repository, checkpoint: Path) -> str:
    repository.fetch(*repository.matching(f"checkpoints/{checkpoint.name}/rank-*"))
    return str(checkpoint)


def _with_early_checkpoints(request: Request, repository: Repository) -> list[Source]:
    path = past_best_link(repository.folder.absolute())
    if not request.checkpoints and path in (siblings := list_checkpoints(path.parent.parent)):
        saved, folders = {step_of(folder): folder for folder in siblings}, [path]
    else:
        saved = _saved(request, repository, "--autoguidance")
        folders = _asked_for(request, saved)
    sources = []
    for folder in folders:
        step = step_of(folder)
        if early := [each for each in saved if 0 < each <= MAX_GUIDE_SHARE * step]:
            guide = saved[min(early, key=lambda each: abs(each - GUIDE_SHARE * step))]
            sources.append(Source(_fetched(repository, folder), _fetched(repository, guide)))
        elif "all" in request.checkpoints and folder != folders[-1]:
            logger.warning("Step %d has no early checkpoint to guide it, and is left out.", step)
        else:
            wanted = max(1, round(GUIDE_SHARE * step))
            raise UserError(
                f"--autoguidance needs a checkpoint from the first half of the {step} steps, and "
                f"{request.run} has none.\nTrain with checkpoint.keep_steps=[{wanted}] "
                "to keep one, or name a weaker model with --guide."
            )
    return sources
