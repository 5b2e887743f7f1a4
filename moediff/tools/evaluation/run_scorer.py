"""`eval.every`: the Fréchet distance of a denoising recipe's samples, on all ranks of its run."""

import logging
from collections.abc import Generator
from functools import partial
from pathlib import Path

from moediff.config.layout import Layout
from moediff.distributed.cluster import Cluster
from moediff.engine.job import TrainingJob
from moediff.engine.models import Models
from moediff.engine.shared_errors import failing_together
from moediff.errors import UserError
from moediff.files import user_path
from moediff.recipes.denoise.recipe import DenoisingRecipe
from moediff.tools.evaluation.choice import open_network
from moediff.tools.evaluation.run_reference import (
    STATISTICS_FILE,
    identify,
    open_run_reference,
    reference_statistics,
)
from moediff.tools.evaluation.run_samples import RunSamples
from moediff.tools.evaluation.scoring import batch_size_for, features_of
from moediff.tools.evaluation.statistics import RunningGaussian, quick_frechet_distance

logger = logging.getLogger(__name__)


def attach_scorer(job: TrainingJob) -> None:
    if isinstance(job.recipe, DenoisingRecipe):
        job.open_scorer = partial(_open_scorer, job.recipe)


def _open_scorer(recipe: DenoisingRecipe, cluster: Cluster, run: Path) -> "RunScorer | None":
    if recipe.config.data.kind == "synthetic":  # That one override turns any config into a timing run.
        logger.info("Synthetic data are no images, so this run is not scored despite eval.every.")
        return None
    logger.info("Opening the reference and loading the feature network…")
    return RunScorer(recipe, cluster, run)


class RunScorer:
    def __init__(self, recipe: DenoisingRecipe, cluster: Cluster, run: Path) -> None:
        config = recipe.config.eval
        self.cluster, self.count = cluster, config.samples
        with cluster.together():
            self.samples = RunSamples(recipe)
            reference = open_run_reference(config, recipe.data.source, self.samples.shape, cluster.device)
            try:
                self.network = open_network(config.features, config.model, config.input_size, cluster.device)
            except UserError as error:
                raise UserError(f"eval.features={config.features}: {_as_keys(str(error))}") from error
        self.name = self.network.distance_name
        self.settings = {
            **self.network.identity.settings(),
            "reference": identify(reference),
            **self.samples.settings(),
        }
        if any(each != self.settings for each in cluster.gather(self.settings)):
            raise UserError("The hosts see different files at eval.reference or eval.model. Make them equal.")
        logger.info(
            "Eval: %s of %s samples every %d steps, on %s, against %s",
            self.name,
            f"{self.count:,}",
            config.every,
            self.network.identity.describe(),
            reference.path,
        )
        path = user_path(config.statistics) if config.statistics else run / STATISTICS_FILE
        self.reference = reference_statistics(reference, self.network, path, cluster)

    def rounds(self, models: Models, layout: Layout) -> Generator[None, None, None]:
        """The batches are the same on any layout, because some routers pool the samples of a batch."""
        size, (data_rank, slice_rank) = self.samples.batch_size, divmod(self.cluster.rank, layout.sequence)
        with failing_together(self.cluster):
            self.features = RunningGaussian(self.network.pooled_width, self.network.device)
        for first in range(0, self.count, size * layout.data_ranks):
            # Every rank must call the model, so the last round is padded with samples that are not counted.
            start = first + data_rank * size
            numbers = range(start, start + size)
            with failing_together(self.cluster):
                conditions = self.samples.conditions(numbers)
            with failing_together(self.cluster):
                images = self.samples.images(models, numbers, conditions)[: max(self.count - start, 0)]
                images = images[slice_rank :: layout.sequence]  # A sequence group has sampled the same ones.
                at_once = batch_size_for(images.shape[1:])
                for row in range(0, len(images), at_once):
                    self.features.add(features_of(images[row : row + at_once], self.network).pooled)
            yield

    def distance(self) -> float:
        with failing_together(self.cluster):
            samples = self.features.result_over_ranks()
            distance = quick_frechet_distance(samples, self.reference) if self.reference else None
        return self.cluster.gather(distance)[0]


def _as_keys(message: str) -> str:
    """The networks' messages name the flags of `moediff eval`."""
    return message.replace("--features ", "eval.features=").replace("--model", "eval.model")
