"""Tab completion: the scripts for bash and zsh, and the candidates for a command line."""

from __future__ import annotations

import argparse
import io
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress

from hydra.core.override_parser.types import Override
from hydra.types import RunMode

from muster.cli import arguments
from muster.cli.main import COMMANDS, import_command
from muster.cli.project import find_project
from muster.config import loader, overrides
from muster.config.compose import Composer
from muster.registry import entries, keys, parts, plugins, values
from muster.registry.schema import Param
from muster.runs.folder import RunFolder

# Neither script expands a candidate, so a folder's name stays text. Without any, files complete.
SCRIPTS = {
    "install=bash": r"""_muster_complete() {
    local line=${COMP_LINE:0:COMP_POINT} candidate
    local word=${line##*[[:space:]]} head=
    [[ $COMP_WORDBREAKS == *=* && $word == *=* ]] && head=${word%=*}=
    COMPREPLY=()
    while IFS= read -r candidate; do
        candidate=${candidate#"$head"}
        [[ $candidate =~ ^[][:alnum:]_./=,[-]*$ ]] || printf -v candidate %q "$candidate"
        [[ $candidate == *[=./] || $candidate == \[* ]] || candidate+=" "
        COMPREPLY+=("$candidate")
    done < <(COMP_LINE=$line "$1" -sc query=bash 2>/dev/null)
}
complete -o nospace -o default -F _muster_complete muster""",
    "uninstall=bash": "complete -r muster; unset -f _muster_complete",
    "install=zsh": r"""_muster_complete() {
    local line="${words[1,CURRENT-1]} $PREFIX"
    local -a found=(${(f)"$(COMP_LINE=$line ${words[1]} -sc query=zsh 2>/dev/null)"})
    if (( $#found )); then
        compadd -S '' -- ${(M)found:#(*[=./]|*\[*)}
        compadd -- ${found:#(*[=./]|*\[*)}
    else
        compset -P '*='
        _files
    fi
}
(( $+functions[compdef] )) || { autoload -Uz compinit && compinit }
compdef _muster_complete muster""",
    "uninstall=zsh": "compdef -d muster; unfunction _muster_complete",
}

_TAKE_RUNS = (
    "resume",
    "evaluate",
    "analyze",
    "predict",
    "export",
    "runs",
    "report",
    "compare",
    "reproduce",
)


def find_candidates(line: str) -> list[str]:
    """Returns what the last word of a command line may become, and never prints or fails."""
    *before, word = re.split(r"(?<!\\)\s+", line.lstrip())
    before = [_unquote(each) for each in before[2 if re.match(r"\S*python", line) else 1 :]]
    found: list[str] = []
    with suppress(Exception), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        found.extend(_complete(before, word := _unquote(word)))
    return sorted({x for x in found if x.startswith(word) and x.isprintable()})


def _unquote(word: str) -> str:
    return re.sub(r"""\\(.)|['"]""", lambda match: match[1] or "", word)


def _complete(before: list[str], word: str) -> Iterator[str]:
    command = next((each for each in before if each in COMMANDS), "train")
    flags = _find_parser(command).flags()
    if before and (action := flags.get(before[-1])) and action.nargs != 0:
        if before[-1] == "--format" and command == "export":
            _load_sources(before)
            yield from entries.of_kind("export_format")
        yield from action.choices or ()
        return
    if word.startswith("-"):
        yield from flags
        return
    valued = {i + 1 for i, each in enumerate(before) if each in flags and flags[each].nargs != 0}
    words = [x for i, x in enumerate(before) if i not in valued and x[:1] != "-" and x != command]
    if command == "train" and not words:
        yield from COMMANDS
    if command in _TAKE_RUNS and (not words or command in ("runs", "report", "compare")):
        yield from _complete_run(word)
    elif command == "list":
        composer = Composer(_load_sources(before))
        kinds = (*keys.CHOICES, *entries.PARTS)
        yield from kinds if not words else () if words[1:] else _options(composer, words[0])
    elif command != "init" and (command != "predict" or re.match(r"\w+\.", word)):
        config_dir = _load_sources(before)
        recorded = RunFolder.open(words[0]).config() if command in _TAKE_RUNS else None
        yield from _complete_setting(Composer(config_dir, recorded=recorded), words, word)


def _find_parser(command: str) -> arguments.Parser:
    try:
        import_command(command).command([arguments.DESCRIBE])
    except arguments.ParserFound as found:
        return found.parser
    raise AssertionError(command)


def _load_sources(words: Sequence[str]) -> str | None:
    """Loads the plug-ins of the project and of the line, and returns their config folder."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--plugin", action="append", nargs="?", default=[])
    parser.add_argument("--config-dir", "-cd", nargs="?")
    given, project = parser.parse_known_args(words)[0], find_project()
    plugins.load()
    for plugin in (*project.plugins, *filter(None, given.plugin)):
        with suppress(Exception):  # The built-in entries can still be offered.
            plugins.load([plugin])
    return given.config_dir or project.config_dir


def _options(composer: Composer, kind: str) -> Iterable[str]:
    return composer.options(kind) if kind in keys.CHOICES else entries.of_kind(kind)


def _complete_run(word: str) -> Iterator[str]:
    """Yields the folders that begin like the word. One that is no run's ends in a slash."""
    parent = word[: word.rfind("/") + 1]
    for entry in os.scandir(os.path.expanduser(parent) or "."):
        if entry.is_dir() and not entry.name.startswith("."):
            is_run = os.path.isfile(os.path.join(entry, "environment.json"))
            yield parent + entry.name + ("" if is_run else "/")


def _complete_setting(composer: Composer, words: Sequence[str], word: str) -> Iterator[str]:
    key, equals, value = word.partition("=")
    if equals and key in keys.CHOICES:
        yield from _complete_value(key, value, composer.options(key))
        return
    if not equals:
        yield from (f"{group}=" for group in keys.CHOICES)
    params = _list_params(composer, words)
    if not equals:
        # Like a path, a key is completed up to its next dot.
        start = len(key)
        yield from (x[:start] + re.sub(r"(?<=\.).*", "", f"{x}="[start:]) for x in params)
    elif param := params.get(key):
        choice = parts.find_choice(param.hint)
        names = entries.of_kind(choice.kind) if choice else ()
        yield from _complete_value(key, value, [*values.list_keywords(param.hint), *names])


def _complete_value(key: str, value: str, names: Iterable[str]) -> Iterator[str]:
    """Completes a single name, or the last of a list or a sweep."""
    earlier = re.sub(r"[^\[,]*$", "", value)
    return (f"{key}={earlier}{name}" for name in names)


def _list_params(composer: Composer, words: Sequence[str]) -> dict[str, Param]:
    """Returns the settings under the valid overrides. Of a sweep, the first value counts."""
    parsed: list[Override] = []
    config = composer.load([], RunMode.RUN)
    for word in words:
        with suppress(Exception):
            override = overrides.parse_override(word if "[" in word else word.partition(",")[0])
            if override.key_or_group in keys.CHOICES or keys.is_nested(override.key_or_group):
                config = composer.load([*parsed, override], RunMode.RUN)
                parsed.append(override)
    plain = loader.to_plain_dict(config, resolve=False)
    params, flat = dict(keys.TOP_LEVEL), keys.flatten(plain)
    for group, entry in keys.chosen_entries(plain).items():
        params |= keys.walk_params(entry, f"{group}.", flat)
    return params
