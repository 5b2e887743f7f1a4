"""Whether an optimizer suits a run. A user's class is tried on a toy problem, to see that it resumes."""

import logging

import torch
from torch import Tensor, nn

from moediff.checkpoint.writer import Piece
from moediff.config.dotted import is_dotted, named_arguments
from moediff.config.optimizer import OptimizerConfig
from moediff.config.schema import RunConfig
from moediff.engine.optim.optimizer import GroupSettings, build_optimizer
from moediff.engine.optim.optimizer_state import GroupCounters, optimizer_pieces, restore_optimizer
from moediff.engine.zero.shards import Shard
from moediff.errors import UserError, summary

logger = logging.getLogger(__name__)

ELEMENTWISE = (
    *("adamw", "sgd", "lion"),
    *(f"torch.optim.{name}" for name in ("Adadelta", "Adam", "Adamax", "AdamW", "NAdam", "RAdam")),
    *("torch.optim.RMSprop", "torch.optim.SGD"),
)
DISABLE_SHARDING = "Set parallel.zero_stage=0 and parallel.expert_parallel=1"
# These steps are enough to reach most periodic behaviour of an optimizer.
SHAPE, SAVED_AT, STEPS = (6, 4), 7, 20


def can_be_sharded(settings: OptimizerConfig) -> bool:
    return settings.name in (*ELEMENTWISE, "muon") or settings.elementwise


def check_can_be_sharded(config: RunConfig) -> None:
    if not _is_sharded(config) or can_be_sharded(config.optimizer):
        return
    if (name := config.optimizer.name) == "came":
        raise UserError(
            "CAME keeps statistics for the rows and columns of each whole tensor. ZeRO stages 1 to 3 would "
            "give it flat shards, and expert parallelism only some experts, so its steps would be wrong.\n"
            f"{DISABLE_SHARDING}, or use adamw, muon or lion."
        )
    raise UserError(
        f"{name} is not known to work element by element. ZeRO stages 1 to 3 would give it flat shards "
        "and expert parallelism only some experts, which changes any use of shapes or norms.\n"
        f"{DISABLE_SHARDING}, or set optimizer.elementwise=true if it does."
    )


def check_optimizer(config: RunConfig) -> None:
    check_can_be_sharded(config)
    settings, name = config.optimizer, config.optimizer.name
    if not is_dotted(name):
        return
    whole = _Toy(settings, [SHAPE])
    for key in sorted(settings.arguments.keys() - named_arguments(type(whole.optimizer))):
        logger.warning("%s takes optimizer.arguments.%s only through **kwargs, and may ignore it.", name, key)
    _check_resuming(whole, _Toy(settings, [SHAPE]), name)
    if _is_sharded(config) and not _works_in_pieces(settings, whole):
        raise UserError(
            f"{name} fails on pieces of a parameter, or takes other steps there.\n{DISABLE_SHARDING}."
        )


def _is_sharded(config: RunConfig) -> bool:
    return config.parallel.zero_stage > 0 or config.parallel.expert_parallel > 1


class _Toy:
    """24 weights, in parameters of these shapes, with gradients that depend on the step alone."""

    def __init__(self, settings: OptimizerConfig, shapes: list[tuple[int, ...]]) -> None:
        self.sizes = [torch.Size(shape).numel() for shape in shapes]
        parts = torch.linspace(-1, 1, sum(self.sizes), dtype=torch.float32).split(self.sizes)
        self.parameters = [nn.Parameter(part.view(shape)) for part, shape in zip(parts, shapes, strict=True)]
        self.start = self.weights()
        group = GroupSettings(1, decays=True).as_group() | {"params": [nn.Parameter(self.start.view(SHAPE))]}
        if len(shapes) == 1:
            group["params"] = self.parameters
        self.optimizer = build_optimizer(settings.model_copy(update={"lr": 0.01}), [group])
        # ZeRO swaps in its shards in the same way.
        self.optimizer.param_groups[0]["params"] = self.parameters
        self.counters = GroupCounters(self.optimizer)
        self.shards = [Shard("toy", torch.Size(SHAPE), 0, self.sizes[0], self.parameters[0], 0)]

    def weights(self) -> Tensor:
        return torch.cat([parameter.detach().flatten() for parameter in self.parameters])

    def train(self, steps: range) -> None:
        for step in steps:
            noise = torch.randn(sum(self.sizes), generator=torch.Generator().manual_seed(step))
            # Optimizers that adapt their learning rate only do so if the gradient has a steady part.
            gradient = self.start + noise
            for parameter, part in zip(self.parameters, gradient.split(self.sizes), strict=True):
                parameter.grad = part.view_as(parameter)
            self.counters.begin_step()
            self.optimizer.step()


class _InMemory:
    def __init__(self, pieces: list[Piece]) -> None:
        self.tensors = {piece.key: piece.values.detach().reshape(piece.shape).clone() for piece in pieces}

    def read(self, key: str, start: int, stop: int) -> Tensor:
        return self.tensors[key].flatten()[start:stop]

    def read_whole(self, key: str) -> Tensor:
        return self.tensors[key]


def _check_resuming(first: _Toy, second: _Toy, name: str) -> None:
    try:
        first.train(range(SAVED_AT))
    except Exception as error:
        raise UserError(f"{name} cannot take a plain step(). {summary(error)}.") from error
    try:
        for key, value in first.optimizer.param_groups[0].items():
            if isinstance(value, Tensor):
                raise UserError(f"it keeps a tensor as {key!r} in its groups")
        stored = _InMemory(list(optimizer_pieces(first.optimizer, first.shards)))
        restore_optimizer(second.optimizer, second.shards, stored)
        second.counters.restore(first.counters.changed())
        second.shards[0].weights.copy_(first.weights())
        for toy in first, second:
            toy.train(range(SAVED_AT, STEPS))
        if not torch.equal(first.weights(), second.weights()):
            raise UserError("in a trial it took other steps afterwards")
    except Exception as error:
        cause = error if isinstance(error, UserError) else summary(error)
        raise UserError(
            f"{name} could not be resumed from a checkpoint: {cause}.\n"
            "Checkpoints hold the tensors and numbers in each parameter's state, and its group's numbers."
        ) from error


def _works_in_pieces(settings: OptimizerConfig, whole: _Toy) -> bool:
    pieces = _Toy(settings, [(7,), (17,)])
    try:
        pieces.train(range(STEPS))
    except Exception:  # It is the user's code, and may fail in any way.
        return False
    return bool((pieces.weights() - whole.weights()).norm() <= 1e-4 * (whole.weights() - whole.start).norm())
