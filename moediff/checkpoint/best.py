"""The scores of checkpoints, and `RUN/best`, which is a link to the checkpoint with the lowest one."""

import logging
import os
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from moediff.checkpoint.folders import BEST_LINK, SCORE_FILE, checkpoint_folder, list_checkpoints, step_of
from moediff.errors import UserError
from moediff.files import write_json

logger = logging.getLogger(__name__)


class Score(BaseModel):
    """Two scores can be compared only if their settings are equal."""

    distance: float
    settings: dict[str, Any]


def write_score(checkpoint: Path, score: Score) -> None:
    write_json(checkpoint / SCORE_FILE, score.model_dump(mode="json"))


def stored_scores(run: Path) -> dict[int, Score]:
    """The scores of the run's checkpoints by step, oldest first."""
    scores = {}
    for folder in list_checkpoints(run):
        try:
            scores[step_of(folder)] = Score.model_validate_json((folder / SCORE_FILE).read_bytes())
        except FileNotFoundError:
            continue
        except (OSError, ValidationError):
            logger.warning("Cannot read %s, so that checkpoint counts as not scored.", folder / SCORE_FILE)
    return scores


def best_step(scores: dict[int, Score], settings: dict[str, Any]) -> int | None:
    """The step with the lowest score of those made with `settings`. In a tie, the earlier one."""
    steps = [step for step, score in scores.items() if score.settings == settings]
    return min(steps, key=lambda step: scores[step].distance, default=None)


def mark_best(run: Path, settings: dict[str, Any] | None) -> int | None:
    """Point the link at the best checkpoint, and return its step. `settings` are those now in use.

    Until a checkpoint has been scored with them, the best under the earlier settings stays the best.
    """
    scores, linked = stored_scores(run), _linked_step(run)
    step = best_step(scores, settings) if settings else None
    if step is None and scores:
        step = best_step(scores, scores[linked if linked in scores else max(scores)].settings)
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
