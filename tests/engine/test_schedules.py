import pytest
import torch
from diffusers.optimization import get_scheduler

from moediff.config.schema import EmaConfig, RunConfig
from moediff.config.section import validate
from moediff.config.timetable import Timetable
from moediff.engine.optim.schedule import Schedule
from moediff.engine.zero.ema import ema_decay
from moediff.engine.zero.loss_scale import GROWTH_INTERVAL, LossScale
from moediff.errors import UserError


def configured(train, examples=1000, **optimizer):
    config = validate(RunConfig, {"output_dir": "run", "train": train, "optimizer": {"lr": 1, **optimizer}})
    return config, Timetable(config, examples)


def assert_rates(want, train=None, **optimizer):
    schedule = Schedule(*configured(train or {"steps": 100}, **optimizer))
    assert {step: schedule(step) for step in want} == pytest.approx(want)


def test_warm_up_then_cosine():
    want = {0: 0.1009, 4: 0.5005, 9: 1, 10: 1, 11: 0.9997259, 55: 0.55, 99: 0.1002741}
    assert_rates(want, min_lr=0.1, warmup_steps=10, schedule="cosine")


def test_a_cosine_in_stairs_needs_no_state():
    assert_rates({50: 0.5, 74: 0.5, 24: 1}, schedule="cosine", decay_step=25)


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        ("linear", {}, {}),
        ("polynomial", {"power": 2, "min_lr": 1e-7}, {"power": 2}),
        ("cosine_with_restarts", {"cycles": 4}, {"num_cycles": 4}),
    ],
)
def test_after_the_warm_up_the_named_schedules_are_diffusers(name, ours, theirs):
    optimizer = torch.optim.Optimizer([torch.zeros(1)], {"lr": 1})
    (factor,) = get_scheduler(
        name, optimizer, num_warmup_steps=10, num_training_steps=100, **theirs
    ).lr_lambdas
    assert_rates({step: factor(step) for step in range(10, 100)}, schedule=name, warmup_steps=10, **ours)


def test_multistep():
    assert_rates({2: 1, 3: 0.1, 5: 0.1, 6: 0.01}, schedule="multistep", milestones=[3, 6])


def test_the_batch_scales_the_rate_and_cosine_to_constant_undoes_that():
    train = {"steps": 1000, "global_batch_size": 1024}
    assert_rates({0: 4}, train, lr_scaling="linear")
    assert_rates({0: 6.12372e-6}, train | {"global_batch_size": 96}, lr=1e-5, lr_scaling="sqrt")
    want = {0: 2 / 67, 66: 2, 67: 2, 367: 1.5, 667: 1, 999: 1}
    assert_rates(
        want, train, lr_scaling="sqrt", schedule="cosine_to_constant", warmup_steps=67, warmup_start=0
    )


def test_a_warm_up_in_epochs_is_constant_within_each():
    # An epoch is 2.5 steps, so steps 0 to 2 begin in the first, and 3 and 4 in the second.
    want = dict(enumerate([1 / 3, 1 / 3, 1 / 3, 2 / 3, 2 / 3, 1, 1, 1, 1]))
    assert_rates(want, {"epochs": 4, "global_batch_size": 400}, warmup_epochs=3, warmup_start=0)


def test_torchs_schedulers_need_no_saved_state():
    settings = {"schedule": "torch.optim.lr_scheduler.StepLR", "schedule_arguments": {"step_size": 10}}
    assert_rates({25: 0.01, 29: 0.01, 30: 0.001}, **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"schedule": "cosine_to_constant"}, "needs optimizer.lr_scaling"),
        ({"schedule": "cosine_to_constant", "lr_scaling": "sqrt", "lr_batch_size": 512}, "at least"),
        ({"schedule": "multistep"}, "needs milestones"),
        ({"milestones": [3]}, "milestones would have no effect"),
        ({"min_lr": 0.1}, "min_lr would have no effect"),
        ({"min_lr": 0.1, "schedule": "my.Schedule"}, "min_lr would have no effect"),
        ({"power": 2, "schedule": "linear"}, "power would have no effect"),
        ({"cycles": 2, "schedule": "cosine"}, "cycles would have no effect"),
        (
            {
                "schedule": "torch.optim.lr_scheduler.OneCycleLR",
                "schedule_arguments": {"max_lr": 1, "total_steps": 50, "cycle_momentum": False},
            },
            "ends after 50 steps, but the run has 100",
        ),
        ({"warmup_steps": 1, "warmup_epochs": 1}, "not both"),
        ({"schedule": "torch.optim.lr_scheduler.ReduceLROnPlateau"}, "depend on the step alone"),
        ({"schedule": "torch.optim.lr_scheduler.StepLR"}, "missing a required argument: 'step_size'"),
    ],
)
def test_schedules_that_cannot_work_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        Schedule(*configured({"steps": 100}, **settings))


def test_epochs_become_steps():
    _, timetable = configured({"epochs": 4.1, "global_batch_size": 400})
    assert timetable.steps == 11
    assert [step for step in range(1, 12) if timetable.is_due(step, None, 1)] == [3, 5, 8, 10, 11]
    assert [step for step in range(1, 12) if timetable.is_due(step, 4, 2)] == [4, 5, 8, 10, 11]
    assert configured({"epochs": 0.1, "global_batch_size": 100, "batch_reuse": 3})[1].steps == 3


def test_the_power_warm_up_of_the_ema():
    decays = [ema_decay(EmaConfig(warmup="power", decay=0.995), update) for update in (1, 2, 10, 1000, 10**6)]
    assert decays == pytest.approx([0, 0.370, 0.785, 0.99, 0.995], abs=5e-4)


def test_ema_warm_up_rises_to_the_decay():
    assert [ema_decay(EmaConfig(), step) for step in (1, 91, 10**6)] == [0.1, 0.91, 0.9999]
    assert ema_decay(EmaConfig(warmup=False), 1) == 0.9999


def test_loss_scale_halves_at_once_and_doubles_slowly():
    scale = LossScale(8)
    scale.update(overflowed=False)
    scale.update(overflowed=True)
    values = []
    for _ in range(GROWTH_INTERVAL):
        scale.update(overflowed=False)
        values.append(scale.value)
    assert values == [4] * (GROWTH_INTERVAL - 1) + [8]
