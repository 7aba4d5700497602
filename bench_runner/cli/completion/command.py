"""`--shell-completion`, with Hydra's words: `install=SHELL`, `uninstall=SHELL` and `query=SHELL`."""

import os
import re
import shlex
from argparse import Namespace

from bench_runner.cli.completion.candidates import candidates
from bench_runner.cli.completion.scripts import INSTALL, INSTALL_LINES, UNINSTALL
from bench_runner.core.errors import UsageError

_CURSOR = "\0"  # which no command line can hold
_NEEDS_ESCAPE = re.compile(r"[^\w=.,/@:+%-]")


def run(arguments: Namespace) -> int:
    action, _, shell = " ".join(arguments.overrides).partition("=")
    if action not in ("install", "uninstall", "query") or shell not in INSTALL:
        lines = "".join(f"\n  {name}: {line}" for name, line in INSTALL_LINES.items())
        raise UsageError(f"-sc takes install=SHELL or uninstall=SHELL, for bash, zsh or fish. To install:{lines}")
    if action == "install":
        print(INSTALL[shell].strip())
    elif action == "uninstall":
        print(UNINSTALL[shell])
    else:
        _answer(os.environ.get("COMP_LINE", ""), shell)
    return 0


def _answer(line: str, shell: str) -> None:
    """Prints each word that the line's last one may become, as the shell is to insert it."""
    words, is_quoted = _split(line)
    if len(words) < 2:
        return
    for candidate in candidates(words[1:-1], words[-1]):
        if not candidate.isprintable():  # Anyone who shares the store can name a sweep.
            continue
        if shell == "fish":  # which escapes by itself
            print(candidate)
        elif not is_quoted:
            print(_NEEDS_ESCAPE.sub(r"\\\g<0>", candidate))
        elif set(candidate).isdisjoint("'\"`$\\!"):
            print(candidate)


def _split(line: str) -> tuple[list[str], bool]:
    """Returns a line's words, of which the last is being typed and may be empty, and whether a quote is open."""
    for closing_quote in ("", "'", '"'):
        try:
            words = shlex.split(line + _CURSOR + closing_quote)
        except ValueError:
            continue
        return [word.removesuffix(_CURSOR) for word in words], bool(closing_quote)
    return [], False
