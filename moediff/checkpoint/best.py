"""The scores of checkpoints, and `RUN/best`, which is a link to the checkpoint with the lowest one."""

import logging
import os
import re
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from moediff.checkpoint.folders import BEST_LINK, SCORE_FILE, checkpoint_folder, list_checkpoints, step_of
from moediff.errors import UserError
from moediff.files import json_checksum, write_json

logger = logging.getLogger(__name__)


class Score(BaseModel):
    """Two scores can be compared only if their settings are equal."""

    distance: float
    settings: dict[str, Any]


class _ScoreFile(Score):
    earlier: list[Score] = []  # Those of the same checkpoint under other settings.


Scores = dict[int, list[Score]]  # Each step's, with its newest last.


def write_score(checkpoint: Path, score: Score) -> None:
    earlier = [each for each in _read_scores(checkpoint) or [] if each.settings != score.settings]
    content = _ScoreFile(distance=score.distance, settings=score.settings, earlier=earlier)
    write_json(checkpoint / SCORE_FILE, content.model_dump(mode="json", exclude_defaults=True))


def stored_scores(run: Path) -> Scores:
    """For the checkpoints that have a score file. The list is empty if that file cannot be read."""
    found = {step_of(folder): _read_scores(folder) for folder in list_checkpoints(run)}
    return {step: scores for step, scores in found.items() if scores is not None}


def best_score(scores: Scores, settings: dict[str, Any]) -> tuple[float, int] | None:
    """The lowest distance of those made with `settings`, and its step. In a tie, the earlier step."""
    alike = [(each.distance, step) for step in scores for each in scores[step] if each.settings == settings]
    return min(alike, default=None)


def steps_to_keep(run: Path) -> set[int]:
    """The best step under each of the settings, and the steps whose scores cannot be read."""
    scores = stored_scores(run)
    distinct = {json_checksum(each.settings): each.settings for own in scores.values() for each in own}
    bests = (best_score(scores, settings) for settings in distinct.values())
    return {best[1] for best in bests if best} | {step for step in scores if not scores[step]}


def mark_best(run: Path, settings: dict[str, Any] | None) -> int | None:
    """Point the link at the best checkpoint, and return its step. `settings` are those now in use.

    Until a checkpoint has been scored with them, the best under the earlier settings stays the best.
    """
    scores, linked = {step: own for step, own in stored_scores(run).items() if own}, _linked_step(run)
    best = best_score(scores, settings) if settings else None
    if best is None and scores:
        best = best_score(scores, scores[linked if linked in scores else max(scores)][-1].settings)
    step = best[1] if best else None
    # A link to a checkpoint without a score is the user's own, unless a rollback has taken its target away.
    is_stale = linked is not None and not (run / BEST_LINK).exists()
    if step != linked and (step is not None or is_stale) and not _is_foreign(run):
        _link(run, step)
    return step


def require_free_link(run: Path) -> None:
    if _is_foreign(run):
        raise UserError(
            f"eval.every would replace {run / BEST_LINK}, which is of unknown origin. Move or rename it."
        )


def _read_scores(checkpoint: Path) -> list[Score] | None:
    try:
        stored = _ScoreFile.model_validate_json((checkpoint / SCORE_FILE).read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValidationError):
        _warn_once(checkpoint / SCORE_FILE)
        return []
    return [*stored.earlier, Score(distance=stored.distance, settings=stored.settings)]


@cache
def _warn_once(file: Path) -> None:
    logger.warning("Cannot read %s. Its checkpoint counts as not scored, and is not pruned.", file)


def _is_foreign(run: Path) -> bool:
    return os.path.lexists(run / BEST_LINK) and _linked_step(run) is None


def _linked_step(run: Path) -> int | None:
    link = run / BEST_LINK
    target = re.fullmatch(r"checkpoints/step-(\d+)", str(link.readlink())) if link.is_symlink() else None
    return int(target[1]) if target else None


def _link(run: Path, step: int | None) -> None:
    link, draft = run / BEST_LINK, run / f".{BEST_LINK}"
    try:
        if step is None:
            link.unlink()
            return
        draft.unlink(missing_ok=True)
        draft.symlink_to(checkpoint_folder(Path(), step))  # It is relative, so the run can be moved.
        draft.replace(link)
    except OSError as error:  # Some file systems have no links.
        logger.warning("Cannot update the link %s (%s). The best step is %s.", link, error.strerror, step)
