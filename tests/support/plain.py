"""Any recipe in one plain PyTorch process with SGD: the baseline that DeepSpeed ranks must match."""

import copy
import math
from fnmatch import fnmatch

import torch

from moediff.data.stream import ExampleStream
from moediff.engine.job import job_of
from moediff.engine.models import Models
from moediff.moe.context import RoutingContext
from tests.support.runs import stored_tensors


def filled(module, read):
    """A model from the meta device, with the weights that `read` gives."""
    state = {
        name: read(name, 0, math.prod(tensor.shape)).view(tensor.shape).clone()
        for name, tensor in module.state_dict().items()
    }
    module.load_state_dict(state, assign=True)
    return module


def train_plainly(recipe, group=None, make_optimizer=None):
    """The trained tensors before and after, and their EMA. `group` samples pass at a time.

    The config must have a constant rate and no EMA warm-up, and plain SGD unless there is a
    `make_optimizer`, which gets a group for each parameter, with its name.
    """
    config, batch = recipe.config, recipe.config.train.global_batch_size
    group = group or batch
    model = filled(job_of(recipe).build_model(), job_of(recipe).initial_weights()).train()
    frozen = {
        name: filled(*source).eval().requires_grad_(False)
        for name, source in job_of(recipe).frozen_models.items()
    }
    average = copy.deepcopy(model).eval().requires_grad_(False)
    models = Models(model, model, frozen, average if job_of(recipe).calls_average else None)
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    before = {name: weight.detach().clone() for name, weight in weights.items()}
    scales = config.optimizer.lr_scales.items()
    rates = [next((scale for glob, scale in scales if fnmatch(name, glob)), 1) for name in weights]
    optimizer = (make_optimizer or torch.optim.SGD)(
        {"params": [weight], "lr": rate * config.optimizer.lr, "name": name}
        for (name, weight), rate in zip(weights.items(), rates, strict=True)
    )
    stream = ExampleStream(recipe.examples, config.seed)

    for step in range(config.train.steps):
        recipe.step = step
        optimizer.zero_grad()
        statistics = []
        for first in range(step * batch, (step + 1) * batch, group):
            result = job_of(recipe).losses(
                models, stream.batch(range(first, first + group)), RoutingContext(step=step)
            )
            (sum(result.losses.values()) * group / batch).backward()
            statistics.append(result.router_statistics)
        torch.nn.utils.clip_grad_norm_(weights.values(), config.optimizer.max_grad_norm or math.inf)
        optimizer.step()
        with torch.no_grad():
            for name, weight in weights.items():
                average.get_parameter(name).lerp_(weight, 1 - config.ema.decay)
            for name in statistics[0]:
                model.get_submodule(name).observe(sum(each[name] for each in statistics) / len(statistics))
            for name, buffer in model.named_buffers():
                average.get_buffer(name).copy_(buffer)
    after = {name: weight.detach() for name, weight in weights.items()}
    return before, after, {name: average.get_parameter(name).detach() for name in weights}


def assert_same_updates(run, baseline, tolerance=1e-4, idle=()):
    """Tensor by tensor, relative to the size of the update. Names that end in `idle` may have none."""
    before, after, average = baseline
    stored = stored_tensors(run)
    assert {key.removeprefix("ema/") for key in stored if key.startswith("ema/")} == set(before)
    for prefix, wanted in (("weights", after), ("ema", average)):
        for name, start in before.items():
            update, error = (wanted[name] - start).norm(), (stored[f"{prefix}/{name}"] - wanted[name]).norm()
            if name.endswith(tuple(idle)):
                assert error <= 1e-6 * start.norm() + tolerance * update, f"{prefix}/{name}"
            else:
                assert error < tolerance * update, f"{prefix}/{name} is off by {error:.2g} of {update:.2g}"
