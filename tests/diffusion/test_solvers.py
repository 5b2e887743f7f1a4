"""The ODE solvers on an equation that has nothing to do with a network or an objective."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch

from moediff.diffusion.solvers import ODE_SOLVERS


@pytest.mark.parametrize(("name", "order"), [("euler", 1), ("heun", 2)])
def test_a_solver_converges_at_its_order_for_any_slope(name, order):
    def error(steps):
        x = torch.ones(1, dtype=torch.float64)
        for sigma, next_sigma in pairwise(np.linspace(1, 0, steps + 1).tolist()):
            x = ODE_SOLVERS[name](lambda x, sigma: -(sigma**2) * x, x, sigma, next_sigma)
        return x.item() - math.exp(1 / 3)

    assert error(100) / error(200) == pytest.approx(2**order, rel=0.05)
