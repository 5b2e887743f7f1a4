"""The one training loop."""

import logging
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from moediff.checkpoint.best import mark_best
from moediff.checkpoint.folders import protect_base
from moediff.data.shapes import spell_shape
from moediff.data.stream import Batch
from moediff.distributed.cluster import SHARED_ERRORS, Cluster
from moediff.engine.job import TrainingJob
from moediff.engine.kernel_choice import RECORD_FILE, choose_kernel, training_job
from moediff.engine.monitor.diagnosis import diagnose_step
from moediff.engine.monitor.log import logging_to, never_fatal
from moediff.engine.monitor.metrics import Speedometer, compute_metrics, size_metrics, step_metrics
from moediff.engine.monitor.profiling import Profiler
from moediff.engine.monitor.scoring import Scoring, open_scorer, score_metrics
from moediff.engine.monitor.setup_report import report_memory, report_setup
from moediff.engine.monitor.tracking import Tracker
from moediff.engine.monitor.validation import validate
from moediff.engine.plan import RunPlan
from moediff.engine.recent_values import Window
from moediff.engine.saving.resuming import load_starting_state
from moediff.engine.saving.run_folder import claim_run_folder, write_status
from moediff.engine.saving.saver import Saver
from moediff.engine.saving.snapshots import snapshot_is_due, write_snapshot
from moediff.engine.stopping import StopRequest, StopRequests
from moediff.engine.trainer import StepResult, Trainer
from moediff.engine.zero import internals
from moediff.errors import TrainingError, UserError
from moediff.files import require_utf8, user_path
from moediff.hub import PINNED_NAME
from moediff.kernels.selection import use_kernel

logger = logging.getLogger(__name__)


def train(job: TrainingJob, plan: RunPlan, cluster: Cluster) -> None:
    """Train until the last step or a request to stop, from the newest checkpoint if there is one."""
    config, run = job.config, user_path(job.config.output_dir)
    require_utf8(run)
    _check_data(job, cluster)
    with ExitStack() as stack:
        stack.enter_context(claim_run_folder(run, cluster))
        stop_file = run / "STOP" if cluster.is_main else None
        requests = stack.enter_context(StopRequests(stop_file, config.train.time_limit_minutes))
        with cluster.together():
            if cluster.is_main:
                stack.enter_context(logging_to(run))
                if job.base_folder:
                    protect_base(job.base_folder, run)
        logger.info("Choosing the kernel backend, and compiling it on first use…")
        outline = training_job(job, plan)
        sizes, kernel = size_metrics(outline.model), choose_kernel(outline, cluster, run / RECORD_FILE)
        report_setup(job, plan, cluster, kernel)
        scorer = open_scorer(job, cluster, run)
        eval_settings = scorer.settings if scorer else None

        logger.info("Building the model and the optimizer…")
        trainer = Trainer(job, plan, cluster)
        for model in (trainer.model, *trainer.companions):
            use_kernel(model.module, kernel)
        logger.info("Loading the weights…")
        load_starting_state(trainer, run)
        job.forget_initial_weights()
        if snapshot_is_due(trainer):  # A crash may have come between the checkpoint and its snapshot.
            write_snapshot(trainer, run)
        if cluster.is_main:  # A crash or a rollback may have left the link behind.
            mark_best(run, eval_settings)
        scoring = Scoring(trainer, scorer, run, requests) if scorer else None
        request, step = None, trainer.progress.step
        if step >= trainer.timetable.steps and not (scoring and scoring.is_behind):
            length = "train.steps" if config.train.steps else "train.epochs"
            logger.info("%s has reached step %d. Raise %s to go on.", run, step, length)
        else:
            tracker = profiler = None
            with cluster.together():
                if cluster.is_main:
                    write_status(run, "running")
                    tracker = stack.enter_context(Tracker(run, trainer, sizes))
            if cluster.is_main and config.train.profile:
                profiler = stack.enter_context(closing(Profiler(run, step, trainer.timetable.steps)))
            saver = stack.enter_context(closing(Saver(trainer, run, eval_settings)))
            batches = stack.enter_context(closing(trainer.batches()))
            internals.set_timeout(config.parallel.timeout_seconds)
            loop = _Loop(trainer, batches, saver, requests, Speedometer(trainer), tracker, profiler, scoring)
            logger.info("Training from step %d to %d…", step, trainer.timetable.steps)
            request = loop.run()
            report_memory(trainer)

        if cluster.is_main:
            write_status(run, request.status if request else "finished")
        for model in (trainer.model, *trainer.companions):
            if model.engine is not None:
                model.engine.destroy()


def _check_data(job: TrainingJob, cluster: Cluster) -> None:
    bucketing = job.examples.bucketing
    # The fingerprint leaves the buckets out, because a fixed image may move to another one. But they decide
    # the data order, so all hosts must agree on them.
    buckets = zlib.crc32(bucketing.buckets.tobytes()) if bucketing else 0
    if len(set(cluster.gather(f"{job.examples.fingerprint} {buckets}"))) > 1:
        raise UserError("The hosts see different data at data.path. Copy the same files to all of them.")
    commits = sorted(set(PINNED_NAME.findall(job.config.model_dump_json())))
    if len(views := set(cluster.gather(", ".join(commits) or "none"))) > 1:
        raise UserError(
            f"The hosts found different commits of a Hugging Face name: {'; '.join(sorted(views))}.\n"
            "Name the commit in the config, as org/name@commit."
        )


def _batch_shape(batch: Batch) -> str:
    """The samples' shape, for the log. With aspect-ratio buckets it differs from step to step."""
    return spell_shape(batch["data"].shape[1:]) if hasattr(batch.get("data"), "shape") else ""


@dataclass
class _Loop:
    """The loop over steps. All ranks take the same branches, even if only one wants to save or stop."""

    trainer: Trainer
    batches: Iterator[Batch]
    saver: Saver
    requests: StopRequests
    speedometer: Speedometer
    tracker: Tracker | None
    profiler: Profiler | None
    scoring: Scoring | None
    skipped_in_a_row: int = 0
    previewed_step: int | None = None
    # The same dicts that the last step got, for `train.batch_reuse`.
    reused: list[Batch] = field(default_factory=list)

    def run(self) -> StopRequest | None:
        progress, request = self.trainer.progress, None
        if self.scoring and self.scoring.is_behind:
            self._score(self.scoring)
        while progress.step < self.trainer.timetable.steps:
            with self.profiler.step(progress.step + 1) if self.profiler else nullcontext():
                # A run does not stop while it reuses batches: what a recipe keeps in them cannot be saved.
                batches, request = (self.reused, None) if self.reused else self._next_batches()
                if request:
                    break
                self._check_schedule()
                result = self._step(batches)
            self.reused = batches if result.applied and progress.step % self.trainer.timetable.reuse else []
            if result.applied:
                self._after_update(result, batches[0])
        request = request or (self.scoring.interruption if self.scoring else None)
        if request:
            logger.info(
                "Stopping at step %d for %s. Repeat the command to resume.", progress.step, request.cause
            )
        self._save_and_wait()
        if request and request.leaves_time and self.trainer.config.log.preview_every:
            self._preview()
        return request

    def _check_schedule(self) -> None:
        """Save before exiting if a user's schedule fails, which it may do at any step.

        It then fails on all ranks, because the rate depends on the step alone.
        """
        try:
            self.trainer.schedule(self.trainer.progress.step)
        except UserError:
            self._save_and_wait()
            raise

    def _next_batches(self) -> tuple[list[Batch], StopRequest | None]:
        """The next step's batches, or any rank's request to stop. Also save if any rank's clock says so.

        The ranks share all this, and their errors, in a single collective.
        """
        cluster, batches, news = self.trainer.cluster, [], dict[str, Any]()
        if self.saver.is_due_by_clock():
            news["save"] = True
        if request := self.requests.take():
            news["stop"] = request
        else:
            try:
                with self.speedometer.waiting_for_data():
                    self.saver.raise_if_failed()
                    accumulation = self.trainer.layout.accumulation
                    batches = list(map(self.trainer.on_device, islice(self.batches, accumulation)))
            except SHARED_ERRORS as error:
                news["error"] = cluster.describe_error(error)

        ranks = cluster.gather(news or None)
        if requests := [rank["stop"] for rank in ranks if "stop" in rank]:
            return [], StopRequest(*requests[0])
        try:
            cluster.raise_first([rank["error"] for rank in ranks if "error" in rank])
        except UserError:  # An unreadable file should not cost the steps since the last save.
            self._save_and_wait()
            raise
        if any("save" in rank for rank in ranks):
            self.saver.save()
        return batches, None

    def _step(self, batches: list[Batch]) -> StepResult:
        trainer, limit = self.trainer, self.trainer.config.train.max_skipped_steps
        is_last_try = self.skipped_in_a_row == limit
        result, place = diagnose_step(trainer, batches) if is_last_try else (trainer.step(iter(batches)), "")
        self.skipped_in_a_row = 0 if result.applied else self.skipped_in_a_row + 1
        if result.applied:
            return result
        if is_last_try:
            self.saver.wait()
            raise TrainingError(
                f"The gradient was not finite {limit + 1} times in a row after step {trainer.progress.step}. "
                f"The first non-finite value is in {place}.\n"
                "Lower optimizer.lr or widen train.precision; checkpoint.resume_step rolls the run back."
            )
        scale = f" The loss scale is now {trainer.loss_scale.value:g}." if trainer.loss_scale else ""
        logger.warning(
            "Skipped a batch after step %d: its gradient is not finite.%s", trainer.progress.step, scale
        )
        return result

    def _after_update(self, result: StepResult, batch: Batch) -> None:
        config, timetable, step = self.trainer.config, self.trainer.timetable, self.trainer.progress.step
        self.speedometer.count_step()
        if self.tracker:
            self.tracker.count_step(step, result.lr)
        held_out = {}
        if config.validation.samples and step % config.validation.every == 0:
            with never_fatal(f"measure the held-out loss of step {step}"):
                held_out = validate(self.trainer)
        scoring = self.scoring if self.scoring and self.scoring.is_due() else None
        if held_out or scoring or step % config.log.every == 0 or step == timetable.steps:
            speed = self.speedometer.metrics()
            if self.tracker:
                with never_fatal(f"record the metrics of step {step}"):
                    smoothed = self.trainer.window.summary()
                    metrics = step_metrics(result) | smoothed | held_out
                    metrics |= compute_metrics(self.trainer) | speed
                    self.tracker.record_step(step, metrics, _batch_shape(batch))
        # Extra lines do not reset the window, or else the run's length would change later medians.
        if step % config.log.every == 0:
            self.trainer.window = Window({})
        saves, log = config.checkpoint, config.log
        if (
            timetable.is_due(step, saves.every, saves.every_epochs)
            or timetable.is_due(step, saves.keep_every)
            or step in saves.keep_steps
        ):
            self.saver.save()
        if scoring:
            self._finish_due_save()
            self._score(scoring)
        if snapshot_is_due(self.trainer):
            self._save_and_wait()
            write_snapshot(self.trainer, self.saver.run)
        preview_steps = None if log.preview_every_epochs else log.preview_every
        is_hurried = self.scoring and self.scoring.interruption
        if (
            log.preview_every
            and not is_hurried
            and timetable.is_due(step, preview_steps, log.preview_every_epochs)
        ):
            self._preview()

    def _finish_due_save(self) -> None:
        """Scoring takes long, and a kill or a hang during it must not cost a checkpoint that is due."""
        trainer = self.trainer
        is_late = trainer.cluster.gather(self.saver.is_due_by_clock() or None)
        if is_late or snapshot_is_due(trainer) or trainer.progress.step == trainer.timetable.steps:
            self.saver.save()
        with self.speedometer.paused():
            self.saver.wait()

    def _score(self, scoring: Scoring) -> None:
        step, score = self.trainer.progress.step, None
        with never_fatal(f"score step {step}"), self.speedometer.paused():
            score = scoring.measure()
        if score is None:
            return
        if self.tracker:  # The line comes first, so that no checkpoint holds a score that the metrics lack.
            with never_fatal(f"record the score of step {step}"):
                self.tracker.record_score(step, score_metrics(score) | compute_metrics(self.trainer))
        self.saver.add_score(score)
        if scoring.is_best():
            self.saver.save()

    def _preview(self) -> None:
        if (step := self.trainer.progress.step) == self.previewed_step:
            return
        self.previewed_step = step
        with never_fatal(f"make the preview of step {step}"):
            preview = self.trainer.preview()
            if self.tracker and preview:
                self.tracker.record_preview(step, preview, self.trainer.previewed_weights)

    def _save_and_wait(self) -> None:
        self.saver.save()
        self.saver.wait()
