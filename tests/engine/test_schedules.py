import pytest

from moediff.config.schema import EmaConfig, RunConfig
from moediff.config.section import validate
from moediff.config.timetable import Timetable
from moediff.engine.ema import ema_decay
from moediff.engine.loss_scale import GROWTH_INTERVAL, LossScale
from moediff.engine.schedule import Schedule


def configured(train, examples=1000, **optimizer):
    config = validate(RunConfig, {"output_dir": "run", "train": train, "optimizer": {"lr": 1, **optimizer}})
    return config, Timetable(config, examples)


def assert_rates(want, train=None, **optimizer):
    schedule = Schedule(*configured(train or {"steps": 100}, **optimizer))
    assert {step: schedule(step) for step in want} == pytest.approx(want)


def test_warm_up_then_cosine():
    want = {0: 0.1009, 4: 0.5005, 9: 1, 10: 1, 11: 0.9997259, 55: 0.55, 99: 0.1002741}
    assert_rates(want, min_lr=0.1, warmup_steps=10, schedule="cosine")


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
