"""Each optimizer over 20 steps as the engine drives it, against its formula in NumPy."""

import importlib.util
import math
from functools import cache

import by_hand
import numpy as np
import pytest
from support import assert_close, checkpoint, rows, train_toy, weights
from toy_copies import train_copies

import muster
from muster import keras, register, tf
from muster.optimizers import addons
from muster.registry import entries

ADDONS = {"rectified_adam", "adabelief", "yogi", "novograd", "sgdw"}
DECAY = 0.1
HAS_ADDONS = importlib.util.find_spec("tensorflow_addons") is not None
needs_addons = pytest.mark.skipif(not HAS_ADDONS, reason="needs the addons extra")

# Each formula takes a weight, its gradient, the rate, the step from 1, its state `s`, and
# whether the weight decays. It returns the new weight.


def moments(g, t, s):
    s["m"] = 0.9 * s.get("m", 0) + 0.1 * g
    s["v"] = 0.999 * s.get("v", 0) + 0.001 * g**2
    return s["m"] / (1 - 0.9**t), s["v"] / (1 - 0.999**t)


def sgd(w, g, lr, t, s, decays):
    s["u"] = 0.9 * s.get("u", 0) - lr * g
    return w + s["u"]


def adam(w, g, lr, t, s, decays):
    moments(g, t, s)
    return w - lr * math.sqrt(1 - 0.999**t) / (1 - 0.9**t) * s["m"] / (np.sqrt(s["v"]) + 1e-7)


def decoupled(formula):
    return lambda w, g, lr, t, s, decays: formula(w * (1 - lr * DECAY * decays), g, lr, t, s, False)


def rmsprop(w, g, lr, t, s, decays):
    s["v"] = 0.9 * s.get("v", 0) + 0.1 * g**2
    return w - lr * g / (np.sqrt(s["v"]) + 1e-7)


def adagrad(w, g, lr, t, s, decays):
    s["v"] = s.get("v", 0.1) + g**2
    return w - lr * g / (np.sqrt(s["v"]) + 1e-7)


def adadelta(w, g, lr, t, s, decays):
    s["v"] = 0.95 * s.get("v", 0) + 0.05 * g**2
    update = np.sqrt(s.get("d", 0) + 1e-7) / np.sqrt(s["v"] + 1e-7) * g
    s["d"] = 0.95 * s.get("d", 0) + 0.05 * update**2
    return w - lr * update


def lion(w, g, lr, t, s, decays):
    direction = np.sign(0.9 * s.get("m", 0) + 0.1 * g)
    s["m"] = 0.99 * s.get("m", 0) + 0.01 * g
    return w - lr * direction


def adafactor(w, g, lr, t, s, decays):
    keep, square = 1 - t**-0.8, g**2 + 1e-30
    if w.ndim == 2:
        s["r"] = keep * s.get("r", 0) + (1 - keep) * square.mean(1)
        s["c"] = keep * s.get("c", 0) + (1 - keep) * square.mean(0)
        s["v"] = np.outer(s["r"] / s["r"].mean(), s["c"])
    else:
        s["v"] = keep * s.get("v", 0) + (1 - keep) * square
    u = g / np.sqrt(s["v"])
    return w - lr * max(1e-3, np.sqrt((w**2).mean())) * u / max(1, np.sqrt((u**2).mean()))


def lamb(w, g, lr, t, s, decays):
    m, v = moments(g, t, s)
    u = m / (np.sqrt(v) + 1e-6) + DECAY * decays * w
    return w - lr * u * (np.linalg.norm(w) / np.linalg.norm(u) if decays else 1)


def lars(w, g, lr, t, s, decays):
    d = g + DECAY * decays * w
    ratio = 0.001 * np.linalg.norm(w) / np.linalg.norm(d) if decays else 1
    s["u"] = 0.9 * s.get("u", 0) + lr * d * ratio
    return w - s["u"]


def rectified(m, v, t, epsilon):
    top = 2 / 0.001 - 1
    rho = top - 2 * t * 0.999**t / (1 - 0.999**t)
    if rho < 5:
        return m
    r = math.sqrt((rho - 4) * (rho - 2) * top / ((top - 4) * (top - 2) * rho))
    return r * m / (np.sqrt(v) + epsilon)


def rectified_adam(w, g, lr, t, s, decays):
    return w - lr * rectified(*moments(g, t, s), t, 1e-7)


def adabelief(w, g, lr, t, s, decays):
    s["m"] = 0.9 * s.get("m", 0) + 0.1 * g
    s["v"] = 0.999 * s.get("v", 0) + 0.001 * (g - s["m"]) ** 2 + 1e-14
    return w - lr * rectified(s["m"] / (1 - 0.9**t), s["v"] / (1 - 0.999**t), t, 1e-14)


def yogi(w, g, lr, t, s, decays):
    s["m"] = 0.9 * s.get("m", 0) + 0.1 * g
    s["v"] = s.get("v", 1e-6) + 0.001 * np.sign(g**2 - s.get("v", 1e-6)) * g**2
    return w - lr * math.sqrt(1 - 0.999**t) / (1 - 0.9**t) * s["m"] / (np.sqrt(s["v"]) + 1e-3)


def novograd(w, g, lr, t, s, decays):
    s["v"] = 0.999 * s.get("v", (g**2).sum()) + 0.001 * (g**2).sum()
    return sgd(w, g / (np.sqrt(s["v"]) + 1e-7) + DECAY * decays * w, lr, t, s, False)


PLAIN = [
    sgd,
    adam,
    rmsprop,
    adagrad,
    adadelta,
    lamb,
    lars,
    rectified_adam,
    adabelief,
    yogi,
    novograd,
]
FORMULAS = {formula.__name__: formula for formula in PLAIN} | {
    "sgd_or_adam": sgd,
    "adamw": decoupled(adam),
    "sgdw": decoupled(sgd),
    "lion": decoupled(lion),
    "adafactor": decoupled(adafactor),
}


OPTIMIZERS = [name for name in entries.of_kind("optimizer") if name != "garden"]


@cache
def weights_by_optimizer():
    """Trains with all optimizers in one run, on two replicas and with a falling learning rate."""
    actions = {}
    for name in OPTIMIZERS:
        has_decay = "weight_decay" in entries.find("optimizer", name).params
        if HAS_ADDONS or name not in ADDONS:
            decay = {"weight_decay": DECAY} if has_decay else {}
            actions[name] = {"optimizer": {"name": name, **decay}}
    schedule = ["schedule=polynomial", "schedule.power=1", "trainer.steps=20"]
    return train_copies(actions, *schedule, "strategy=mirrored")[0]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[needs_addons] if name in ADDONS else []) for name in OPTIMIZERS],
)
def test_matches_its_formula_and_trains(name):
    """Weight decay must follow the learning rate and exclude biases, also on a second replica."""
    trained = weights_by_optimizer()[name]
    peak = entries.find("optimizer", name).params["learning_rate"].default
    w = by_hand.first_weights()
    before = by_hand.losses(w, by_hand.batch(0, 64))["loss"]
    state = {key: {} for key in w}
    for step in range(20):
        lr, g = peak * (1 - step / 20), by_hand.gradients(w, by_hand.batch(step))
        w = {k: FORMULAS[name](w[k], g[k], lr, step + 1, state[k], "kernel" in k) for k in w}
    assert_close(trained, w, 3e-5)
    assert by_hand.losses(trained, by_hand.batch(0, 64))["loss"] < before


def test_a_missing_addons_extra_is_explained(monkeypatch):
    real = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n, *a: None if n == "tensorflow_addons" else real(n, *a)
    )
    addons.addons_optimizers.cache_clear()
    with pytest.raises(muster.ConfigError, match=r"pip install '\.\[addons\]'"):
        train_toy("optimizer=yogi")


def test_an_optimizer_that_drops_the_rate_is_refused():
    @register.optimizer
    def fixed_rate(learning_rate, /):
        return keras.optimizers.SGD(0.1)

    with pytest.raises(muster.ConfigError, match="must hand its first argument"):
        train_toy("optimizer=fixed_rate")


@needs_addons
@pytest.mark.parametrize(
    ("overrides", "wrap"),
    [
        ("average=ema ema_dynamic=false", lambda a, o: a.MovingAverage(o)),
        ("average=ema", lambda a, o: a.MovingAverage(o, dynamic_decay=True)),
        (
            "average=ema ema_decay=0.6 average_start=3",
            lambda a, o: a.MovingAverage(o, average_decay=0.6, start_step=3, dynamic_decay=True),
        ),
        ("average=swa", lambda a, o: a.SWA(o)),
        ("average=swa swa_every=3 average_start=4", lambda a, o: a.SWA(o, 4, 3)),
        ("lookahead=true", lambda a, o: a.Lookahead(o)),
        (
            "lookahead=true lookahead_every=4 lookahead_rate=0.8",
            lambda a, o: a.Lookahead(o, 4, 0.8),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ema_swa_and_lookahead_match_addons(overrides, wrap):
    options = [f"trainer.{override}" for override in overrides.split()]
    run = train_toy("optimizer.learning_rate=0.05", "trainer.steps=22", *options)

    optimizer = wrap(addons.addons_optimizers(), keras.optimizers.legacy.Adam(0.05))
    w = {k: tf.Variable(v, dtype=tf.float32) for k, v in by_hand.first_weights().items()}
    for step in range(22):
        g = by_hand.gradients({k: v.numpy() for k, v in w.items()}, by_hand.batch(step))
        optimizer.apply_gradients([(tf.constant(g[k], tf.float32), w[k]) for k in w])
    if "average" in overrides:
        raw = {k: checkpoint(run).state[f"raw/{k}"] for k in w}
        assert_close(raw, {k: v.numpy() for k, v in w.items()})
        w = {k: optimizer.get_slot(v, "average") for k, v in w.items()}
    assert_close(weights(run), {k: v.numpy() for k, v in w.items()})


WITH_BATCH_NORM = ["model.norm=true", "optimizer.learning_rate=0.05", "trainer.steps=24"]


@cache
def weights_without_averaging():
    return weights(train_toy(*WITH_BATCH_NORM))


@pytest.mark.parametrize("average", ["ema", "swa"])
def test_averages_are_evaluated_with_matching_batch_norm_statistics_and_leave_training_alone(
    average,
):
    plain = weights_without_averaging()
    run = train_toy(*WITH_BATCH_NORM, f"trainer.average={average}", "trainer.eval_every=5")
    mean, state = weights(run), checkpoint(run).state
    assert_close({name: state[f"raw/{name}"] for name in mean}, plain, 0)
    assert all((mean[name] != plain[name]).any() for name in mean)

    if average == "swa":
        hidden = [by_hand.hidden(mean, by_hand.batch(step)["input"]) for step in range(20)]
        np.testing.assert_allclose(mean["norm/moving_mean"], np.mean(hidden, (0, 1)), atol=1e-5)
        np.testing.assert_allclose(mean["norm/moving_variance"], np.var(hidden, 1).mean(0), 1e-4)

    data = by_hand.toy.arrays(21, 1)
    h = by_hand.hidden(mean, data["input"]) - mean["norm/moving_mean"]
    h = h / np.sqrt(mean["norm/moving_variance"] + 1e-3) * mean["norm/gamma"] + mean["norm/beta"]
    mae = np.abs(h @ mean["output/kernel"] + mean["output/bias"] - data["label"]).mean()
    assert rows(run, "validation")[-1]["mae"] == pytest.approx(mae, rel=1e-5)
