"""`eval.every` in the loop: when a step is scored, and whether it is the best so far."""

import logging
import time
from contextlib import closing
from pathlib import Path

from moediff.checkpoint.best import Score, best_score, require_free_link, stored_scores
from moediff.checkpoint.folders import BEST_LINK
from moediff.distributed.cluster import Cluster
from moediff.engine.job import Scorer, TrainingJob
from moediff.engine.metric_names import DISTANCE, SETTINGS
from moediff.engine.monitor.metrics import Metrics
from moediff.engine.stopping import StopRequest, StopRequests
from moediff.engine.trainer import Trainer
from moediff.errors import UserError

logger = logging.getLogger(__name__)


def open_scorer(job: TrainingJob, cluster: Cluster, run: Path) -> Scorer | None:
    """All ranks call this together."""
    if not job.config.eval.every:
        return None
    if job.open_scorer is None:
        raise UserError(
            "eval.every needs a recipe that can sample images: a built-in one, or a subclass of "
            "moediff.DenoisingRecipe.\nRemove the eval section. validation.samples works for any recipe."
        )
    with cluster.together():
        if cluster.is_main:
            require_free_link(run)
    return job.open_scorer(cluster, run)


def score_metrics(score: Score) -> Metrics:
    return {DISTANCE: score.distance, SETTINGS: score.settings}


class Scoring:
    """All ranks make one, once the run has its starting state, and call its methods together."""

    def __init__(self, trainer: Trainer, scorer: Scorer, run: Path, requests: StopRequests) -> None:
        self.trainer, self.scorer, self.requests = trainer, scorer, requests
        self.interruption: StopRequest | None = None  # The request for which a score was given up.
        cluster, state = trainer.cluster, None
        if cluster.is_main:
            scores = stored_scores(run)
            best = best_score(scores, scorer.settings)
            if any(scores.values()) and best is None:
                logger.warning(
                    "The eval settings have changed, so new scores are not compared with earlier ones. "
                    "The next score moves %s, and the earlier best checkpoint is kept.",
                    run / BEST_LINK,
                )
            step, own = trainer.progress.step, scores.get(trainer.progress.step)
            # A finished run has no later step that could be scored with the new settings.
            is_outdated = own and own[-1].settings != scorer.settings and step >= trainer.timetable.steps
            state = [bool(own) and not is_outdated, best]
        has_score, best_so_far = cluster.gather(state)[0]
        self.best: tuple[float, int] | None = best_so_far and tuple(best_so_far)  # The distance and the step.
        # Whether the step that the run resumes from still needs its score.
        self.is_behind = self.is_due() and not has_score

    def is_due(self) -> bool:
        step = self.trainer.progress.step
        return step > 0 and self.trainer.timetable.is_due(step, self.trainer.config.eval.every)

    def is_best(self) -> bool:
        return self.best is not None and self.best[1] == self.trainer.progress.step

    def measure(self) -> Score | None:
        """The present step's score, or None if the job is about to be killed and must save first."""
        trainer, step, started = self.trainer, self.trainer.progress.step, time.monotonic()
        logger.info("Sampling %s images to score step %d…", f"{trainer.config.eval.samples:,}", step)
        trainer.seed_globals(0, "eval")
        with trainer.evaluating(), closing(self.scorer.rounds(trainer.models, trainer.layout)) as rounds:
            for _ in rounds:
                # This also keeps the ranks in step, so that none waits for longer than one round.
                if requests := trainer.cluster.gather(self.requests.urgent()):
                    self.interruption = StopRequest(*requests[0])
                    logger.info("Step %d will be scored when the run resumes.", step)
                    return None
        distance = self.scorer.distance()
        self.best = min(self.best or (distance, step), (distance, step))
        verdict = "the best so far" if self.is_best() else "the best is {:.5g} at step {}".format(*self.best)
        seconds = time.monotonic() - started
        logger.info("%s at step %d: %.5g (%s), in %.1f s", self.scorer.name, step, distance, verdict, seconds)
        return Score(distance=distance, settings=self.scorer.settings)
