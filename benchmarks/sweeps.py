"""What warm workers and pruning save, and whether a long sweep's memory stays flat.

python benchmarks/sweeps.py [speed] [memory] [pruning]
"""

from __future__ import annotations

import contextlib
import sys
import tempfile
import time
from pathlib import Path

import psutil
from common import read, run, start, verdict

SHORT = ["task=detection", "trainer.steps=10", "trainer.eval_every=10", "schedule.warmup_steps=2"]
SHORT += ["data=scenes", "data.validation=32"]
RATE = "optimizer.learning_rate"


def speed(folder: Path) -> bool:
    """Eight launches, with one sweep over the same eight rates in the middle of them."""
    rates = [str(n / 1000) for n in range(1, 9)]

    def alone(numbers: range) -> float:
        return sum(
            run(*SHORT, f"{RATE}={rates[n]}", f"run_dir={folder}/{n}").seconds for n in numbers
        )

    apart = alone(range(4))
    together = run(*SHORT, "-m", f"{RATE}={','.join(rates)}", f"sweep_dir={folder}/sweep").seconds
    apart += alone(range(4, 8))
    same = all(
        len(
            {
                read(f / "result.json")["weights_sha256"]
                for f in (folder / f"{n}", folder / f"sweep/00{n}")
            }
        )
        == 1
        for n in range(8)
    )
    text = f"8 trials: {together:.1f} s, against {apart:.1f} s alone: {together / apart:.2f}"
    return verdict(text, together <= apart / 3) & verdict("each has the weights it has alone", same)


def memory(folder: Path) -> bool:
    """The peak of the sweep's processes together, in each of 30 trials."""
    rates = ",".join(str(n / 10_000) for n in range(1, 31))
    process = start(*SHORT, "-m", f"{RATE}={rates}", f"sweep_dir={folder}")
    parent, peaks = psutil.Process(process.pid), [0.0] * 31
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            size = sum(p.memory_info().rss for p in (parent, *parent.children())) / 2**30
            trial = len(list(folder.glob("[0-9]*")))
            peaks[trial] = max(peaks[trial], size)
        time.sleep(0.05)
    workers = {read(path)["pid"] for path in folder.glob("*/environment.json")}
    text = (
        f"{peaks[3]:.2f} GiB in trial 3, {peaks[30]:.2f} in trial 30, on {len(workers)} worker(s)"
    )
    return verdict(text, process.returncode == 0 and abs(peaks[30] / peaks[3] - 1) <= 0.1)


def pruning(folder: Path) -> bool:
    """The same 24 random learning rates, with and without median pruning."""
    search = ["task=detection", "data=scenes", "data.validation=48", "data.image_size=96"]
    search += ["trainer.steps=240", "trainer.batch_size=8", "trainer.eval_every=30"]
    search += [
        "schedule.warmup_steps=15",
        "trainer.pictures=0",
        "search=random",
        "search.trials=24",
    ]
    steps, best = {}, {}
    for prune in ("none", "median"):
        space = f"{RATE}=tag(log,interval(1e-5,1e-1))"
        run(*search, space, f"search.prune={prune}", f"sweep_dir={folder}/{prune}")
        record = read(folder / prune / "sweep.json")
        steps[prune] = sum(trial["step"] for trial in record["trials"])
        best[prune] = record["best"]["score"]
    text = (
        f"pruned: {steps['median']} steps and AP {best['median']:.4f}; "
        f"unpruned: {steps['none']} steps and AP {best['none']:.4f}"
    )
    return verdict(
        text, steps["median"] <= steps["none"] / 2 and best["none"] - best["median"] <= 0.02
    )


def main() -> int:
    parts = {part.__name__: part for part in (speed, memory, pruning)}
    met = []
    for name in sys.argv[1:] or parts:
        if name not in parts:
            sys.exit(__doc__)
        with tempfile.TemporaryDirectory() as folder:
            met.append(parts[name](Path(folder)))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
