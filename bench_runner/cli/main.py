"""The entry point. Each command's module is imported only when it runs, so that --help is quick."""

import gc
import importlib
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack

from bench_runner.cli.parsers import COMMANDS, SWEEP, parse
from bench_runner.errors import BenchError, UsageError


def _surely_runs_here(arguments: Namespace) -> bool:
    """A login node is not to import torch, and a preset or a user's file may name SLURM."""
    keys = [line.lstrip("+~") for line in arguments.overrides]
    has_options = arguments.cfg or arguments.info or arguments.config_dir or arguments.config_name
    return not has_options and not any(key.startswith(("launcher", "hydra", "sweep", "dry_run")) for key in keys)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        name, arguments = parse(words)
        module, _, function = COMMANDS[name].handler.partition(":")
        with ExitStack() as stack:
            if argv is None and name == SWEEP and _surely_runs_here(arguments):
                from bench_runner.launch.head_start import head_start

                stack.enter_context(head_start())
            code: int = getattr(importlib.import_module(f"bench_runner.cli.{module}"), function)(arguments)
        sys.stdout.flush()
        if argv is None:
            gc.freeze()  # The process is about to exit, and need not collect pandas first.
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
