"""The Fréchet distance (Heusel et al.) and the Inception Score (Salimans et al.), from streamed features."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor

INCEPTION_SCORE_CHUNK = 5000


@dataclass(frozen=True)
class Gaussian:
    mean: Tensor
    covariance: Tensor

    @cached_property
    def factor(self) -> Tensor:
        """F with F·Fᵀ = covariance, without the directions whose variance is only rounding."""
        variances, directions = torch.linalg.eigh(self.covariance)
        real = variances > variances[-1] * len(variances) * torch.finfo(variances.dtype).eps
        return directions[:, real] * variances[real].sqrt()


def frechet_distance(first: Gaussian, second: Gaussian) -> float:
    # tr (Σ₁Σ₂)^½ is the sum of the singular values of F₁ᵀF₂. Unlike the root of the product, those are
    # real and finite for singular covariances too, so nothing has to be added to the diagonals.
    return _distance(first, second, torch.linalg.svdvals(first.factor.T @ second.factor).sum())


def quick_frechet_distance(samples: Gaussian, reference: Gaussian) -> float:
    """For many scores against one reference. It is about four times as fast, and good to fewer digits."""
    # The eigenvalues of F₂ᵀΣ₁F₂ are the squares of those singular values.
    squares = torch.linalg.eigvalsh(reference.factor.T @ samples.covariance @ reference.factor)
    return _distance(samples, reference, squares.clamp(min=0).sqrt().sum())


def _distance(first: Gaussian, second: Gaussian, overlap: Tensor) -> float:
    covariance_term = first.covariance.trace() + second.covariance.trace() - 2 * overlap
    return max(0.0, float((first.mean - second.mean).square().sum() + covariance_term))


class RunningGaussian:
    """The mean and the covariance (over n − 1) of rows that arrive in batches."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.count = 0
        self.mean = torch.zeros(width, dtype=torch.float64, device=device)
        self.scatter = torch.zeros(width, width, dtype=torch.float64, device=device)

    def add(self, rows: Tensor) -> None:
        # Sums of products are taken about the means (Chan, Golub and LeVeque): raw ones would cancel.
        rows = rows.double()
        mean, total = rows.mean(0), self.count + len(rows)
        centred, shift = rows - mean, mean - self.mean
        self.scatter.addmm_(centred.T, centred).addr_(shift, shift, alpha=self.count * len(rows) / total)
        self.mean += shift * (len(rows) / total)
        self.count = total

    def result(self) -> Gaussian:
        return Gaussian(self.mean.clone(), self.scatter / (self.count - 1))

    def result_over_ranks(self) -> Gaussian:
        """The statistics of all ranks' rows. All ranks call this together, and some may have no rows."""
        sums = torch.cat([self.mean * self.count, self.mean.new_tensor([self.count])])
        dist.all_reduce(sums)
        count, mean = sums[-1], sums[:-1] / sums[-1]
        scatter = self.scatter.addr(self.mean - mean, self.mean - mean, alpha=self.count)
        dist.all_reduce(scatter)
        return Gaussian(mean, scatter / (count - 1))


class RunningInceptionScore:
    """The mean, over consecutive chunks, of exp(mean KL(p ‖ the chunk's mean p)).

    That mean KL is the entropy of the mean less the mean entropy, so two sums a chunk are enough.
    """

    def __init__(self, chunk: int = INCEPTION_SCORE_CHUNK) -> None:
        self.chunk, self.count = chunk, 0
        self.sums: list[tuple[Tensor, Tensor]] = []  # Of probabilities and of entropies.

    def add(self, logits: Tensor) -> None:
        rest = logits.double().softmax(1)
        while len(rest):
            filled = self.count % self.chunk
            part, rest = rest[: self.chunk - filled], rest[self.chunk - filled :]
            probabilities, entropy = self.sums.pop() if filled else (0, 0)
            self.sums.append((probabilities + part.sum(0), entropy + torch.special.entr(part).sum()))
            self.count += len(part)

    def result(self) -> float:
        scores = []
        for probabilities, entropy in self.sums:
            count = probabilities.sum()
            scores.append((torch.special.entr(probabilities / count).sum() - entropy / count).exp())
        return float(torch.stack(scores).mean())
