"""The learning rate range test (Smith, 2017): trains briefly while the rate grows exponentially."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from muster.config.run_config import RunConfig
from muster.contracts import CallbackRun
from muster.engine import train
from muster.engine.callbacks.base import LoopCallback, LoopSummary, StopTraining
from muster.registry.component import Component

_SMOOTHING_STEPS = 3.0
_EXPLODED = 3  # times the first loss, above the lowest
_FEWEST_STEPS = 10


@dataclass
class RangeTest(LoopCallback):
    """Records the loss at each of `rates`, until it explodes."""

    rates: np.ndarray
    losses: list[float] = field(default_factory=list)

    def before_training(self, run: CallbackRun, step: int) -> None:
        self._run = run

    def max_steps(self, done: int) -> int:
        return 1

    def after_steps(self, summary: LoopSummary) -> None:
        self.losses.append(summary.loss)
        smoothed = self.smooth()
        has_exploded = smoothed[-1] - smoothed.min() > _EXPLODED * abs(smoothed[0])
        if len(self.losses) == len(self.rates) or (has_exploded and summary.step >= _FEWEST_STEPS):
            raise StopTraining("completed")
        self._run.scale_learning_rate(self.rates[1] / self.rates[0])

    def smooth(self) -> np.ndarray:
        """Returns the losses under a Gaussian filter, which unlike a moving average has no lag."""
        from scipy.ndimage import gaussian_filter1d

        return np.asarray(
            gaussian_filter1d(np.array(self.losses), _SMOOTHING_STEPS, mode="reflect")
        )

    def suggest(self) -> float | None:
        """Returns the rate at which the loss falls fastest, or None if it never clearly falls."""
        if len(self.losses) < _FEWEST_STEPS:
            return None
        smoothed, jumps = self.smooth(), np.abs(np.diff(self.losses))
        lowest = int(smoothed.argmin())
        if lowest < 2 or smoothed[: lowest + 1].max() - smoothed[lowest] < 2 * np.median(jumps):
            return None
        return float(f"{self.rates[np.gradient(smoothed[: lowest + 1]).argmin()]:.2g}")


def list_overrides(low: float, steps: int) -> list[str]:
    """Returns the overrides that leave the learning rate and the run's length to the test."""
    return [
        *(f"optimizer.learning_rate={low!r}", f"trainer.steps={steps}", "trainer.callbacks=[]"),
        *(f"trainer.eval_every={steps}", f"trainer.checkpoint_every={steps}", "mlflow=false"),
    ]


def run(config: RunConfig, origin: Mapping[str, Any], high: float) -> RangeTest:
    """Trains in a temporary folder. `config` has the overrides of `list_overrides`."""
    low, steps = config.optimizer.settings["learning_rate"], config.trainer.settings["steps"]
    scaling = {"reference_batch_size": config.schedule.settings["reference_batch_size"]}
    schedule = Component.from_dict("schedule", {"name": "constant", **scaling})
    test = RangeTest(np.geomspace(low, high, steps))
    with tempfile.TemporaryDirectory() as folder:
        config = dataclasses.replace(config, schedule=schedule, run_dir=folder)
        if "signal" in train.train(config, origin, [test]):
            raise KeyboardInterrupt
    return test


def plot(test: RangeTest) -> np.ndarray:
    """Returns the pixels of the loss against the learning rate."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    canvas = FigureCanvasAgg(figure := Figure((6.4, 4.0), dpi=120, layout="constrained"))
    axes, rates, smoothed = figure.subplots(), test.rates[: len(test.losses)], test.smooth()
    axes.semilogx(rates, test.losses, color="#b8c4d0", linewidth=1, label="each batch")
    axes.semilogx(rates, smoothed, color="#2a74c9", label="smoothed")
    if suggestion := test.suggest():
        axes.axvline(
            suggestion, color="#e07b18", linestyle="--", label=f"suggestion: {suggestion:g}"
        )
    low, start = min(test.losses), smoothed[0]
    span = max(start - low, 0.05 * abs(start), 1e-12)  # The explosion would flatten the rest.
    axes.set(xlabel="learning rate", ylabel="training loss", ylim=(low - 0.1 * span, start + span))
    axes.legend()
    canvas.draw()  # type: ignore[no-untyped-call]
    return np.asarray(canvas.buffer_rgba())[..., :3]  # type: ignore[no-untyped-call]
