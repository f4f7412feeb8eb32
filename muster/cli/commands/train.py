"""The default command: compose a config, then train it or show it."""

from __future__ import annotations

import argparse
import os
import re
import signal
from collections.abc import Mapping
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from omegaconf import OmegaConf

from muster.cli import arguments, console
from muster.cli.commands.list import print_groups
from muster.cli.main import COMMANDS, dispatch
from muster.config import multitask, overrides, unused
from muster.config.compose import Composer, SeveralFoldsError, translate_hydra_errors
from muster.config.run_config import RunConfig
from muster.contracts import ConfigError
from muster.runs import environment

_INFO = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


def command(argv: list[str]) -> int:
    if len(argv) == 2 and argv[0] in ("-sc", "--shell-completion") and _complete(argv[1]):
        return 0
    parser = _make_parser()
    args = parser.read(argv)
    if args.overrides and (word := args.overrides[0]) in COMMANDS:  # after a flag
        index = argv.index(word)
        return dispatch([word, *argv[:index], *argv[index + 1 :]])
    if args.version:
        print(_describe_versions())
        return 0
    composer = arguments.make_composer(args)
    modes = [args.multirun, args.cfg, args.info, args.shell_completion]
    if args.multirun and args.cfg:
        raise ConfigError("--cfg shows one trial. Drop --multirun, and give each key one value.")
    if sum(map(bool, modes)) > 1:
        raise ConfigError("Give only one of --multirun, --cfg, --info and --shell-completion.")
    if (args.resolve or args.package) and not args.cfg:
        raise ConfigError("--resolve and --package go with --cfg.")
    searches = any(line.startswith("search=") for line in args.overrides)
    if args.help:
        parser.print_help()
        print()
        print_groups(composer)
    elif any(modes[1:]):
        _show_config(composer, args)
    else:
        if not (args.multirun or searches):
            with suppress(SeveralFoldsError):
                return exit_status(_train(composer, args, argv))
        from muster.cli.commands import sweep

        return sweep.start(composer, args, argv)
    return 0


def from_python(argv: list[str]) -> dict[str, Any]:
    """Implements `muster.train`."""
    args = _parse_python_arguments(argv, "train")
    result = _train(arguments.make_composer(args), args, argv)
    if "signal" in result:  # The checkpoint is written, so the signal now takes its usual course.
        signal.raise_signal(signal.Signals[result["signal"]])
    return result


def sweep_from_python(argv: list[str]) -> Path:
    """Implements `muster.run_sweep`, and returns the sweep's folder."""
    from muster.cli.commands import sweep

    args = _parse_python_arguments(argv, "run_sweep")
    state, number = sweep.launch(arguments.make_composer(args), args, ["--multirun", *argv])
    if number:
        signal.raise_signal(number)
    return state.path


def _parse_python_arguments(argv: list[str], function: str) -> argparse.Namespace:
    if invalid := [argument for argument in argv if not isinstance(argument, str)]:
        raise ConfigError(
            f'muster.{function} takes strings such as "optimizer=adam", not {invalid[0]!r}.'
        )
    if argv and re.fullmatch(r"([\w.+]+=\S+ +)+[\w.+]+=\S+", argv[0]):
        raise ConfigError(
            f'Give each override as its own argument: {function}("task=detection", '
            '"optimizer=adam").'
        )
    return arguments.parse_run_arguments(argv, f"muster.{function}", with_force=True)


def train(config: RunConfig, origin: Mapping[str, Any], *, force: bool = False) -> dict[str, Any]:
    from muster.cli.progress import ProgressDisplay, show_result
    from muster.engine.distribute import tpu_setup
    from muster.engine.train import train as run_training

    tpu_setup.load_tensorflow(config.strategy)  # Reading the data may import TensorFlow too.
    with console.outliving_readers():
        with ProgressDisplay() as display:
            result = run_training(config, origin, [display], force=force)
        if result["run_dir"] and config.run_dir:
            result["run_dir"] = config.run_dir  # A URL keeps the user's spelling, such as ram://.
        show_result(result)
    return result


def exit_status(result: Mapping[str, Any]) -> int:
    if "signal" in result:
        return 128 + signal.Signals[result["signal"]]
    return 0 if result["status"] == "completed" else 1


def _complete(request: str) -> bool:
    """Prints a completion script, or candidates. Returns False for a request to Hydra."""
    from muster.cli import completion

    if request.startswith("query="):
        for candidate in completion.find_candidates(os.environ.get("COMP_LINE", "")):
            print(candidate)
    elif request in completion.SCRIPTS:
        print(completion.SCRIPTS[request])
    return request.startswith("query=") or request in completion.SCRIPTS


def _describe_versions() -> str:
    found = environment.versions()
    names = ("tf-muster", "tensorflow", "tf-keras", "python")
    return ", ".join(f"{x} {found.get(x, 'not installed')}" for x in names).removeprefix("tf-")


def _train(composer: Composer, args: argparse.Namespace, argv: list[str]) -> dict[str, Any]:
    composed = composer.compose(args.overrides)
    origin = arguments.launch_record(argv, choices=composed.choices)
    return train(composed.run, origin, force=args.force)


def _show_config(composer: Composer, args: argparse.Namespace) -> None:
    """Prints what `--cfg`, `--info` or `--shell-completion` asks for."""
    if args.shell_completion:
        with translate_hydra_errors(composer):
            composer.hydra.shell_completion(composer.name, args.overrides)
        return
    parsed = [overrides.parse_override(line) for line in args.overrides]
    if args.cfg == "job":  # Validated, resolved, and in the order of the signatures.
        composed = composer.compose(args.overrides, sweeping=True)
        config = composed.config
        chose_search = any(override.key_or_group == "search" for override in parsed)
        if chose_search or unused.changed_sweep_keys(composed.sweep, composed.hydra):
            config = config | composed.sweep.to_dict()
        selected = OmegaConf.select(OmegaConf.create(config), args.package or "", default=...)
        if selected is ...:
            raise ConfigError(f"--package {args.package}: the config has no such key.")
        print(OmegaConf.to_yaml(selected).rstrip() if OmegaConf.is_config(selected) else selected)
        return
    composer.load(parsed, RunMode.RUN)
    lines = list(filterfalse(multitask.is_subtask_override, overrides.to_hydra_lines(parsed)))
    with translate_hydra_errors(composer):
        if args.cfg:
            composer.hydra.show_cfg(composer.name, lines, args.cfg, args.package, args.resolve)
        else:
            composer.hydra.show_info(args.info, composer.name, lines)


def _make_parser() -> arguments.Parser:
    commands = [f"  {f'{name} {usage}':<34}{text}" for name, (usage, text) in COMMANDS.items()]
    parser = arguments.Parser(
        description="Trains what the overrides choose, as in: muster task=detection optimizer=adam"
        "\n\ncommands, each with its own --help:\n" + "\n".join(commands),
        usage="muster [KEY=VALUE ...] [options]\n       muster COMMAND ...",
        add_help=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_overrides()
    parser.add_argument("--help", "-h", action="store_true", help="show this help")
    parser.add_argument("--multirun", "-m", action="store_true", help="sweep over KEY=A,B")
    parser.add_argument("--version", action="store_true", help="show the version")
    parser.add_config_sources()
    parser.add_force()
    parser.add_argument("--cfg", "-c", choices=("job", "hydra", "all"), help="show the config")
    parser.add_argument("--package", "-p", metavar="KEY", help="with --cfg: only this part")
    parser.add_argument("--resolve", action="store_true", help="with --cfg: fill in ${...}")
    info_help = "show Hydra's debugging information"
    parser.add_argument("--info", "-i", nargs="?", const="all", choices=_INFO, help=info_help)
    parser.add_argument(
        "--shell-completion", "-sc", action="store_true", help='eval "$(muster -sc install=bash)"'
    )
    return parser
