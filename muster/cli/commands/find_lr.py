"""`muster find-lr`: plots the loss against the learning rate, and suggests a rate."""

from __future__ import annotations

import math
import os
from pathlib import Path

from muster.cli import arguments, console
from muster.contracts import ConfigError, MusterError
from muster.data.io.images import is_own_png, to_png
from muster.engine.distribute import tpu_setup
from muster.inspection import lr_range
from muster.runs import storage
from muster.runs.safety.outputs import check_output


def command(argv: list[str]) -> int:
    parser = arguments.Parser(
        "find-lr", "Trains briefly while the learning rate grows. Keeps no run."
    )
    parser.add_overrides()
    parser.add_argument("--low", type=float, default=1e-6, help="the first rate (default 1e-6)")
    parser.add_argument("--high", type=float, default=10.0, help="the last rate (default 10)")
    parser.add_argument("--steps", type=int, default=100, help="how many to try (default 100)")
    parser.add_argument(
        "--plot", default="muster-lr.png", metavar="FILE.png", help="default muster-lr.png"
    )
    parser.add_argument("--json", action="store_true", help="print the losses too, as JSON")
    parser.add_force()
    parser.add_config_sources()
    args = parser.read(argv)
    if not 0 < args.low < args.high < math.inf or args.steps < 20:
        raise ConfigError("Expected 0 < --low < --high, and --steps of 20 or more.")
    if "://" in args.plot or not args.plot.lower().endswith(".png"):
        raise ConfigError(f"--plot {args.plot}: name a local .png file.")
    fixed = lr_range.list_overrides(args.low, args.steps)
    taken = {"run_dir", "reuse", "trainer.epochs", *(line.partition("=")[0] for line in fixed)}
    for line in args.overrides:
        key = line.partition("=")[0].lstrip("+")
        if key in taken or (key.startswith("schedule") and key != "schedule.reference_batch_size"):
            raise ConfigError(f"{line}: the test sets this itself. See --low, --high and --steps.")
    check_output(path := Path(os.path.abspath(args.plot)), "--plot", is_own_png, force=args.force)
    config = arguments.make_composer(args).compose([*args.overrides, *fixed]).run
    if config.strategy.name == "multi_worker":
        raise ConfigError("strategy=multi_worker: run the test on one machine.")
    tpu_setup.load_tensorflow(config.strategy)
    test = lr_range.run(config, arguments.launch_record(["find-lr", *argv]), args.high)
    if not test.losses:
        raise MusterError(
            f"The loss is not finite even at {args.low:g}. Check the data and the loss."
        )
    try:
        storage.write_atomic(path, to_png(lr_range.plot(test)))
    except OSError as error:
        raise ConfigError(f"--plot {args.plot}: cannot write it: {error.strerror}.") from None
    suggestion, rates = test.suggest(), test.rates[: len(test.losses)].tolist()
    if args.json:
        result = {
            "suggestion": suggestion,
            "plot": str(path),
            "rates": rates,
            "losses": test.losses,
        }
        print(storage.to_json(result, indent=1).decode(), end="")
        return 0
    console.say(
        f"tried {len(rates)} rates, from {rates[0]:.2g} to {rates[-1]:.2g}\nplot saved in {path}"
    )
    if suggestion:
        console.say(f"The loss falls fastest at optimizer.learning_rate={suggestion:g}", "bold")
    else:
        console.say("The loss never clearly falls. Try more --steps, or a larger batch.", "bold")
    return 0
