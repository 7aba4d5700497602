"""The entry point. Each command's module is imported only when it runs, so that --help is quick."""

import importlib
import os
import sys
from collections.abc import Sequence

from bench_runner.cli.parsers import COMMANDS, parse
from bench_runner.errors import BenchError, UsageError


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        name, arguments = parse(words)
        module, _, function = COMMANDS[name].handler.partition(":")
        code: int = getattr(importlib.import_module(f"bench_runner.cli.{module}"), function)(arguments)
        sys.stdout.flush()
        return code
    except BenchError as error:
        from bench_runner.report.text import printable

        print(f"bench-runner: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("bench-runner: interrupted.", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as in `bench-runner show | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
