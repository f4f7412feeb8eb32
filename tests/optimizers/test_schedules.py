"""Each schedule over 20 steps as the engine drives it. The toy data has 8 steps in an epoch."""

from functools import cache
from math import cos, pi

import by_hand
import pytest
import yaml
from support import assert_close, train_toy
from toy_copies import train_copies

from muster import keras, register, tf
from muster.registry import entries


def cosine_decay(progress, top=1.0, floor=0.0):
    return floor + (top - floor) * (1 + cos(pi * min(progress, 1))) / 2


def with_warmup(steps, after, start=0.0):
    return lambda t: start + (1 - start) * t / steps if t < steps else after(t)


KERAS = keras.optimizers.schedules
SCHEDULES = {
    "constant": ("warmup_steps=4 warmup_from=0.2", with_warmup(4, lambda t: 1, 0.2)),
    "cosine": (
        "warmup_epochs=0.5 floor=0.1",
        with_warmup(4, lambda t: cosine_decay((t - 4) / 16, floor=0.1)),
    ),
    "cosine_restarts": (
        "period_steps=3 period_growth=2 warmup_steps=2",
        with_warmup(2, lambda t: KERAS.CosineDecayRestarts(1.0, 3, t_mul=2.0)(t - 2 + 1e-5)),
    ),
    "stepwise": (
        "boundary_epochs=[1,2] warmup_steps=3",
        with_warmup(3, lambda t: 0.1 ** ((t >= 8) + (t >= 16))),
    ),
    "polynomial": ("total_steps=15", lambda t: KERAS.PolynomialDecay(1.0, 15, 0.0, 0.9)(t)),
    "exponential": ("period_steps=6 factor=0.5", lambda t: KERAS.ExponentialDecay(1.0, 6, 0.5)(t)),
    "one_cycle": (
        "",
        lambda t: (
            cosine_decay(t / 6, 0.04, 1.0) if t < 6 else cosine_decay((t - 6) / 14, floor=4e-6)
        ),
    ),
}


OPTIONS = {
    "short": ("cosine", "total_steps=10", lambda t: cosine_decay(t / 10)),
    "by_epoch": ("cosine", "total_epochs=3 whole_epochs=true", lambda t: cosine_decay(t // 8 / 3)),
    "scaled": ("constant", "total_steps=9 reference_batch_size=32", lambda t: 0.25),
    "default_drops": ("stepwise", "total_steps=18", lambda t: 0.1 ** ((t >= 12) + (t >= 16))),
    "staircase": (
        "exponential",
        "total_steps=9 period_epochs=0.7 staircase=true",
        lambda t: 0.1 ** (10 * t // 56),
    ),
    "peaks": (
        "cosine_restarts",
        "total_steps=9 period_epochs=1 peaks=[1,0.5] floor=0.1",
        lambda t: cosine_decay(t % 8 / 8, 1 if t < 8 else 0.5, 0.1),
    ),
    # A user's schedule that fails for any step after the run's last.
    "table": ("table", "", lambda t: 1 / (t + 1)),
}
SGD = ["optimizer=sgd", "optimizer.momentum=0", "optimizer.learning_rate=0.1"]


def action(name, settings):
    pairs = (setting.split("=") for setting in settings.split())
    return {"schedule": {"name": name} | {key: yaml.safe_load(value) for key, value in pairs}}


@cache
def run_of_all_schedules():
    """The run's main schedule is `cosine`, and every schedule also drives an action."""
    actions = {name: action(name, settings) for name, (settings, _) in SCHEDULES.items()}
    main = ["schedule=cosine", *(f"schedule.{s}" for s in SCHEDULES["cosine"][0].split())]
    return train_copies(actions, *SGD, *main, "trainer.steps=20")


@cache
def rates_of_all_options():
    @register.schedule
    def table(total_steps, warmup_steps, /):
        return lambda step: tf.gather(1 / tf.range(1.0, 31.0), step)

    actions = {key: action(name, settings) for key, (name, settings, _) in OPTIONS.items()}
    return train_copies(actions, *SGD, "trainer.steps=30")[1]


@pytest.mark.parametrize("name", ["main", *sorted(entries.of_kind("schedule").keys() - {"garden"})])
def test_the_logged_rate_is_the_formula_and_is_the_one_applied(name):
    _, formula = SCHEDULES["cosine" if name == "main" else name]
    weights, rates = run_of_all_schedules()
    expected = [float(formula(step)) for step in range(20)]
    assert [rate / 0.1 for rate in rates[name]] == pytest.approx(expected, abs=1e-5)
    factors = iter(expected)

    def scale(g, _):
        factor = next(factors)
        return {key: value * factor for key, value in g.items()}

    assert_close(weights[name], by_hand.descend(20, 0.1, scale))


@pytest.mark.parametrize("key", OPTIONS)
def test_options(key):
    *_, formula = OPTIONS[key]
    assert rates_of_all_options()[key] == pytest.approx([0.1 * formula(t) for t in range(30)])


def test_a_run_in_epochs_counts_accumulated_examples():
    run = train_toy("trainer.epochs=1.5", "trainer.accumulate=3")
    assert run["step"] == 4  # 96 examples, 24 in an update
