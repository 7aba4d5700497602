"""What a word may become: a command, a flag, a flag's value, a signature, a sweep or an override.

All but the overrides follow from the table of commands and their parsers.
"""

import argparse
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from bench_runner.cli.commands import COMMANDS, SWEEP, Command
from bench_runner.cli.completion.overrides import override_candidates
from bench_runner.cli.parsers import command_name, is_override, parser_for
from bench_runner.config.output_dir import output_dir_of, with_home
from bench_runner.core.errors import UsageError

_MOST_NAMED_SWEEPS = 500  # the latest, since each name takes reading a file
_FOLDER_FLAGS = ("config_path", "config_dir")  # in the order in which they are searched


def candidates(before: Sequence[str], word: str) -> list[str]:
    """Returns the words that `word` may become, after the words `before`. With none, the shell offers files."""
    if "--" in before:
        return []
    return sorted({candidate for candidate in _candidates(list(before), word) if candidate.startswith(word)})


def _candidates(before: list[str], word: str) -> Iterator[str]:
    name = command_name(before)
    command = COMMANDS[name]
    flags = {flag: action for action in parser_for(name)._actions for flag in action.option_strings}
    values, others = _split_off_flags(before, flags)
    if name != SWEEP:
        others.remove(name)

    if word.startswith("-"):
        flag, has_value, _ = word.partition("=")
        if not has_value:
            yield from (flag for flag in flags if flag.startswith("--") or len(word) > 1)
        elif flag in flags:
            yield from (f"{flag}={choice}" for choice in flags[flag].choices or ())
        return
    if before and _takes_value(flags.get(before[-1])):
        yield from map(str, flags[before[-1]].choices or ())
        return
    if "shell_completion" in values:
        yield from (f"{action}={shell}" for action in ("install", "uninstall") for shell in ("bash", "zsh", "fish"))
        return

    overrides = [other for other in others if is_override(other)]
    if name == SWEEP and before == overrides:
        yield from filter(None, COMMANDS)
    takes_reference = len(others) - len(overrides) < command.most_references
    if takes_reference and "=" not in word:
        with suppress(UsageError):
            yield from _references(command, with_home("output_dir", output_dir_of(overrides)))
        if not word:  # The reference comes first, and may be a file.
            return
    if command.takes_overrides:
        folders = [folder for dest in _FOLDER_FLAGS for folder in values.get(dest, ())]
        yield from override_candidates(word, overrides, folders, config_name=values.get("config_name", ["config"])[-1])
    else:
        yield "output_dir="


def _takes_value(action: argparse.Action | None) -> bool:
    return action is not None and action.nargs != 0


def _split_off_flags(words: list[str], flags: dict[str, argparse.Action]) -> tuple[dict[str, list[str]], list[str]]:
    """Returns each flag's values by its `dest`, and the other words. argparse would refuse an unfinished line."""
    values: dict[str, list[str]] = {}
    others = []
    remaining = iter(words)
    for word in remaining:
        flag, has_value, value = word.partition("=")
        if flag in flags:
            if _takes_value(flags[flag]) and not has_value:
                value = next(remaining, "")
            values.setdefault(flags[flag].dest, []).append(value)
        elif not word.startswith("-"):
            others.append(word)
    return values, others


def _references(command: Command, store: Path) -> Iterator[str]:
    """Yields the store's signatures and sweeps, as far as the command's usage names them. `A B` may be either."""
    takes_either = command.usage == "A B"
    if takes_either or "SIGNATURE" in command.usage:
        yield from _names_in(store / "xps")
    if takes_either or "SWEEP" in command.usage:
        sweep_ids = _names_in(store / "sweeps")
        yield from sweep_ids
        for sweep_id in sweep_ids[-_MOST_NAMED_SWEEPS:]:
            with suppress(OSError, ValueError, LookupError, TypeError):
                name = json.loads((store / "sweeps" / sweep_id / "sweep.json").read_bytes())["name"]
                if isinstance(name, str):
                    yield name


def _names_in(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))  # noqa: PTH208
    except OSError:
        return []
