"""The metrics against closed forms, SciPy and their definitions written out in full."""

import numpy as np
import pytest
import torch
from scipy import linalg, special, stats
from scipy.spatial.distance import cdist

from moediff.tools.evaluation.neighbours import Manifold, precision_and_recall
from moediff.tools.evaluation.statistics import (
    Gaussian,
    RunningGaussian,
    RunningInceptionScore,
    frechet_distance,
    quick_frechet_distance,
)


def gaussian(mean, covariance):
    return Gaussian(*(torch.tensor(np.array(part), dtype=torch.float64) for part in (mean, covariance)))


def streamed(rows, batch=7):
    running = RunningGaussian(rows.shape[1], torch.device("cpu"))
    for part in torch.from_numpy(rows).split(batch):
        running.add(part)
    return running.result()


def correlated(random, count, width):
    return random.normal(size=(count, width)) @ random.normal(size=(width, width)) + random.normal(size=width)


@pytest.mark.parametrize("batch", [1, 7, 1000])
@pytest.mark.parametrize("offset", [0, 1e7])
def test_streamed_moments_are_those_of_the_whole(batch, offset):
    rows = correlated(np.random.default_rng(0), 200, 12) + offset
    result = streamed(rows, batch)
    np.testing.assert_allclose(result.mean, rows.mean(0), rtol=1e-12)
    np.testing.assert_allclose(result.covariance, np.cov(rows, rowvar=False), atol=1e-7)


def test_distance_between_gaussians_with_the_same_axes():
    axes = stats.ortho_group.rvs(4, random_state=0)
    first, second = np.array([1.0, 2, 3, 0]), np.array([2.0, 0, 5, 0])
    found = frechet_distance(
        gaussian([0, 0, 0, 0], axes * first**2 @ axes.T), gaussian([3, 0, 4, 0], axes * second**2 @ axes.T)
    )
    assert found == pytest.approx(25 + 1 + 4 + 4, rel=1e-12)


def test_distance_in_the_plane_where_the_covariances_do_not_commute():
    first, second = np.array([[2.0, 1], [1, 3]]), np.array([[5.0, -2], [-2, 1]])
    root_trace = np.sqrt(np.trace(first @ second) + 2 * np.sqrt(linalg.det(first @ second)))
    found = frechet_distance(gaussian([1, 0], first), gaussian([0, 1], second))
    assert found == pytest.approx(2 + 5 + 6 - 2 * root_trace, rel=1e-12)


@pytest.mark.parametrize("seed", range(4))
def test_distance_is_scipys(seed):
    random = np.random.default_rng(seed)
    first, second = correlated(random, 300, 40), correlated(random, 200, 40)
    one, other = np.cov(first, rowvar=False), np.cov(second, rowvar=False)
    spread = np.trace(one + other - 2 * linalg.sqrtm(one @ other).real)
    expected = np.square(first.mean(0) - second.mean(0)).sum() + spread
    assert frechet_distance(streamed(first), streamed(second)) == pytest.approx(expected, rel=1e-9)
    assert frechet_distance(streamed(second), streamed(first)) == pytest.approx(expected, rel=1e-9)


def test_distance_is_exact_with_fewer_images_than_features():
    rows = correlated(np.random.default_rng(0), 10, 200)
    mean, variance = rows.mean(0), rows.var(0, ddof=1).sum()
    assert frechet_distance(streamed(rows), streamed(rows)) == pytest.approx(0, abs=1e-9)
    assert frechet_distance(streamed(rows), streamed(3 * rows)) == pytest.approx(
        4 * (mean @ mean + variance), rel=1e-12
    )
    collapsed = np.zeros_like(rows)
    assert frechet_distance(streamed(rows), streamed(collapsed)) == pytest.approx(mean @ mean + variance)


def inception_score(logits, batch, **options):
    score = RunningInceptionScore(**options)
    for part in torch.from_numpy(logits).split(batch):
        score.add(part)
    return score.result()


@pytest.mark.parametrize("batch", [1, 7, 50, 1000])
def test_inception_score_is_the_mean_over_consecutive_chunks(batch):
    logits = 3 * np.random.default_rng(0).normal(size=(130, 20))
    chunks = np.split(special.softmax(logits, axis=1), [50, 100])
    expected = np.mean([np.exp(stats.entropy(part, part.mean(0), axis=1).mean()) for part in chunks])
    assert inception_score(logits, batch, chunk=50) == pytest.approx(expected, rel=1e-12)


def test_inception_score_counts_the_sure_classes_in_each_5000():
    labels = np.concatenate([np.arange(5000) % 10, np.arange(5000) % 2])
    assert inception_score(1e4 * np.eye(10)[labels], 64) == pytest.approx((10 + 2) / 2)


def precision_recall(samples, reference, block=64):
    return precision_and_recall(
        *(Manifold.around(torch.from_numpy(points), block) for points in (samples, reference)), block
    )


@pytest.mark.parametrize("block", [3, 16, 1000])
def test_precision_and_recall_in_blocks_are_those_of_the_whole_matrix(block):
    random = np.random.default_rng(0)
    samples, reference = 0.7 * random.normal(size=(70, 5)) + 0.6, random.normal(size=(50, 5))

    def share_inside(points, centres):
        radii = np.sort(cdist(centres, centres), axis=1)[:, 3]
        return (cdist(points, centres) <= radii).any(1).mean()

    expected = share_inside(samples, reference), share_inside(reference, samples)
    assert 0 < expected[1] < expected[0] < 1
    assert precision_recall(samples, reference, block) == expected


def test_a_point_on_the_rim_is_inside():
    reference = np.array([[0.0], [1], [2], [3]])  # The outer balls reach -3 and 6.
    assert precision_recall(np.array([[6.0], [6.001], [-3], [-3.001]]), reference) == (0.5, 1)


def test_a_collapsed_model_is_precise_and_recalls_only_what_it_copies():
    reference = np.random.default_rng(0).normal(size=(40, 300)).astype(np.float32)
    assert precision_recall(reference[:20].repeat(5, axis=0), reference, block=7) == (1, 0.5)


@pytest.mark.parametrize("counts", [(200, 200), (10, 200), (200, 10), (10, 20)])
def test_the_quick_distance_agrees_also_with_fewer_rows_than_features(counts):
    random, gaussians = np.random.default_rng(0), []
    for count in counts:
        rows = torch.from_numpy(random.standard_normal((count, 64)) * np.logspace(0, -3, 64))
        gaussians.append(Gaussian(rows.mean(0), rows.T.cov()))
    assert quick_frechet_distance(*gaussians) == pytest.approx(frechet_distance(*gaussians), rel=1e-5)
