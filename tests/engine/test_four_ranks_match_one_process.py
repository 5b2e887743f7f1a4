"""Four DeepSpeed ranks against one plain PyTorch process.

SGD makes an update proportional to its gradient; Adam would hide a wrong scale.
"""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from unittest.mock import patch

import pytest
import torch

from moediff.data.stream import ExampleStream
from moediff.engine.job import job_of
from moediff.engine.models import Models
from moediff.engine.monitor.metrics import step_metrics
from moediff.engine.trainer import StepResult
from moediff.engine.zero import placement
from moediff.moe.context import RoutingContext
from tests.support.ranks import run_on_ranks
from tests.support.runs import (
    FAMILIES,
    RandomWeightsRecipe,
    comparable,
    logged_metrics,
    run_recipe,
    stored_tensors,
    tiny_config,
)

RANKS, BATCH, TOLERANCE, MAX_NORM = 4, 16, 1e-4, 0.5
KEPT = ("parallel.keep_gathered=true",)


@dataclass(frozen=True)
class Case:
    family: str
    stage: int
    ep: int
    micro: int = 4  # At 2, every step accumulates twice.
    group: int = 4
    clip: bool = False
    recompute: bool = False
    null_positions: range | None = None  # Exactly these places in each batch get the null label.
    idle_experts: int = 0  # No token ever picks the last so many.
    overrides: tuple[str, ...] = ()

    def recipe(self, output_dir):
        config = tiny_config(
            output_dir,
            self.family,
            f"parallel.zero_stage={self.stage}",
            f"parallel.expert_parallel={self.ep}",
            f"train.micro_batch_size={self.micro}",
            f"train.routing_group_size={self.group}",
            f"train.activation_checkpointing={self.recompute}",
            f"optimizer.max_grad_norm={MAX_NORM if self.clip else 0}",
            *self.overrides,
        )
        recipe = CaseRecipe.from_config(config)
        recipe.case = self
        return recipe


def covering_cases():
    """Each family meets every stage, EP size and switch; together they meet every stage at every EP size."""
    for turn, family in enumerate(FAMILIES):
        first, second, third = (1, 1, 1) if family == "dense" else (2 ** ((turn + i) % 3) for i in range(3))
        layouts = [
            Case(family, 0, first, micro=2, group=4, clip=True, recompute=turn % 2 == 0),
            Case(family, 1, second, micro=2, group=8, clip=turn % 2 == 0),
            Case(family, 2, third, micro=2, group=2, clip=turn % 2 == 1, recompute=True),
            Case(family, 3, first, micro=4, group=2, clip=True),
            Case(family, 3, second, micro=2, group=4, clip=True, recompute=True),
            Case(family, 3, third, micro=4, group=16),
        ]
        for case in layouts:
            yield f"{family}-zero{case.stage}-ep{case.ep}-micro{case.micro}-group{case.group}", case


CASES = dict(covering_cases()) | {
    "empty-expert": Case("promoe_tc", 3, 2, idle_experts=1),
    "rank-with-no-tokens": Case("promoe_tc", 3, 4, idle_experts=1, recompute=True),
    "rank-with-no-tokens-zero2": Case("token_choice", 2, 2, idle_experts=2, clip=True),
    "rank-with-no-tokens-grouped_mm": Case(
        "promoe_tc", 3, 2, idle_experts=2, overrides=("model.kernel=grouped_mm",)
    ),
    "rank-with-no-tokens-reference": Case(
        "promoe_tc", 0, 2, idle_experts=2, overrides=("model.kernel=reference",)
    ),
    "null-on-one-rank": Case("promoe_tc", 3, 2, null_positions=range(4, 8)),
    "null-on-one-rank-of-a-group": Case("promoe_ec", 3, 4, group=16, null_positions=range(4, 8)),
    "null-on-all-ranks": Case("promoe_tc", 3, 4, group=8, null_positions=range(BATCH)),
    "null-on-all-ranks-zero1": Case("promoe_ec", 1, 2, null_positions=range(BATCH)),
    "null-on-no-rank": Case("promoe_tc", 3, 2, null_positions=range(0)),
    "balance-per-sample": Case("promoe_tc", 3, 2, group=8, overrides=("model.moe.balance_per_sample=true",)),
    "swiglu-in-every-block": Case(
        "token_choice", 3, 2, overrides=("model.use_swiglu=true", "model.moe.interleave=false")
    ),
    "momentum-and-decay": Case(
        "diffmoe", 2, 2, overrides=("optimizer.momentum=0.9", "optimizer.weight_decay=0.1")
    ),
    "kept-gathered": Case("promoe_tc", 3, 2, micro=2, clip=True, overrides=KEPT),
    "kept-gathered-recomputing": Case("diffmoe", 3, 4, recompute=True, overrides=KEPT),
    "kept-gathered-with-previews": Case("promoe_ec", 3, 1, overrides=(*KEPT, "log.preview_every=1")),
    "offload-zero2": Case(
        "promoe_tc", 2, 2, micro=2, clip=True, overrides=("parallel.deepspeed_config=zero2_offload",)
    ),
    "offload-zero3": Case(
        "promoe_tc", 3, 2, micro=2, clip=True, overrides=("parallel.deepspeed_config=zero3_offload",)
    ),
}
FAULTY = Case("promoe_tc", 3, 2)
# Each family below stage 3 and at it, and the ranks that have nothing to do.
QUICK = [
    *(name for number, (name, _) in enumerate(covering_cases()) if number % 3 == number // 6 % 3),
    *("empty-expert", "rank-with-no-tokens", "null-on-one-rank", "null-on-all-ranks", "offload-zero3"),
    "kept-gathered",
]


class CaseRecipe(RandomWeightsRecipe):
    case, first_position = None, 0

    def initial_state(self):
        state = super().initial_state()
        if idle := self.case.idle_experts:
            size = self.config.model.hidden_size
            for block in (1, 3):
                # All tokens lean one way, and the idle experts' router rows the other.
                state[f"blocks.{block}.modulation.bias"][3 * size : 4 * size] += 2
                state[f"blocks.{block}.mlp.router.weight"][-idle:] -= 1
        return state

    def losses(self, model, batch):
        if self.case.null_positions is not None:
            positions = range(self.first_position, self.first_position + len(batch["label"]))
            is_null = torch.tensor([position in self.case.null_positions for position in positions])
            batch = batch | {"label": torch.where(is_null, 10, batch["label"] % 10)}
        return super().losses(model, batch)


def scaling_expert_gradients():
    mark = placement.mark_split_expert

    def mark_and_scale(parameter, groups):
        mark(parameter, groups)
        parameter.register_hook(lambda grad: grad * groups.exchange.size())

    return patch.object(placement, "mark_split_expert", mark_and_scale)


def train_cases(names, cluster, folder):
    for name in names:
        case = CASES.get(name, FAULTY)
        print(name, flush=True)
        recipe = case.recipe(folder / name)
        recipe.first_position = cluster.rank * case.micro
        with scaling_expert_gradients() if name == "faulty" else nullcontext():
            run_recipe(recipe, cluster)


def launch(tmp_path_factory, names):
    folder = tmp_path_factory.mktemp("four-ranks")
    run_on_ranks(partial(train_cases, names), RANKS, folder, timeout=600)
    return folder


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return launch(tmp_path_factory, [*QUICK, "faulty"])


@pytest.fixture(scope="module")
def other_runs(tmp_path_factory):
    return launch(tmp_path_factory, [name for name in CASES if name not in QUICK])


def train_in_one_process(case):
    """Each routing group is a batch of its own here, so none of the grouping code takes part."""
    recipe = replace(case, overrides=(*case.overrides, "model.kernel=reference")).recipe("unused")
    config = recipe.config
    model = recipe.build_model()
    model.load_state_dict(recipe.initial_state(), assign=True)
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    ema = {name: weight.detach().clone() for name, weight in weights.items()}
    settings = config.optimizer
    optimizer = torch.optim.SGD(
        weights.values(), settings.lr, settings.momentum, weight_decay=settings.weight_decay
    )
    stream, metrics = ExampleStream(recipe.examples, config.seed), []

    for step in range(config.train.steps):
        results = []
        for recipe.first_position in range(0, BATCH, case.group):
            first = step * BATCH + recipe.first_position
            results.append(
                job_of(recipe).losses(
                    Models(model, model),
                    stream.batch(range(first, first + case.group)),
                    RoutingContext(step=step),
                )
            )
        losses = {
            name: sum(result.losses[name] for result in results) / len(results) for name in results[0].losses
        }
        optimizer.zero_grad()
        sum(losses.values()).backward()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), MAX_NORM if case.clip else torch.inf)
        optimizer.step()

        for name, weight in weights.items():
            ema[name] = 0.5 * ema[name] + 0.5 * weight.detach()
        for name in results[0].router_statistics:
            threshold = model.get_buffer(f"{name}.threshold")
            quantile = sum(result.router_statistics[name] for result in results) / len(results)
            threshold.copy_(0.95 * threshold + 0.05 * quantile if step else quantile)
        routing = {
            name: sum(result.metrics[name] for result in results) / len(results)
            for name in results[0].metrics
        }
        metrics.append(
            comparable({"step": step + 1, **step_metrics(StepResult(losses, norm, settings.lr, routing))})
        )

    state = {f"weights/{name}": tensor for name, tensor in model.state_dict().items()}
    return recipe.initial_state(), state | {f"ema/{name}": tensor for name, tensor in ema.items()}, metrics


def mismatched_tensors(run, initial, expected):
    """Those whose distance from `expected` is over the tolerance, relative to their own update."""
    stored = stored_tensors(run)
    return {
        key
        for key, want in expected.items()
        if not (stored[key] - want).norm() <= TOLERANCE * (want - initial[key.partition("/")[2]]).norm()
    }


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.thorough) for name in CASES]
)
def test_updates_losses_and_gradient_norm(request, name):
    case, runs = CASES[name], request.getfixturevalue("runs" if name in QUICK else "other_runs")
    initial, expected, metrics = train_in_one_process(case)

    assert mismatched_tensors(runs / name, initial, expected) == set()
    assert logged_metrics(runs / name) == [pytest.approx(row, rel=TOLERANCE) for row in metrics]

    # The case must be what it claims to be.
    if case.clip:
        assert metrics[0]["grad_norm"] > MAX_NORM
    if case.family != "dense":
        key = "blocks.1.mlp.experts.up_weight"
        moved = (expected[f"weights/{key}"] != initial[key]).flatten(1).any(1)
        idle = len(moved) if case.null_positions == range(BATCH) else case.idle_experts
        assert moved.tolist() == [True] * (len(moved) - idle) + [False] * idle


def test_expert_gradients_times_the_ep_size_are_noticed(runs):
    initial, expected, metrics = train_in_one_process(FAULTY)

    experts = {key for key in expected if ".experts." in key}
    assert experts
    assert experts <= mismatched_tensors(runs / "faulty", initial, expected)
    assert logged_metrics(runs / "faulty")[0]["grad_norm"] != pytest.approx(
        metrics[0]["grad_norm"], rel=TOLERANCE
    )
