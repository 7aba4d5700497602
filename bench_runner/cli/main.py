"""The entry point. Each command's module is imported only when it runs, so that --help is quick."""

import errno
import gc
import importlib
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress

from bench_runner.cli import streams
from bench_runner.cli.commands import COMMANDS, SWEEP
from bench_runner.cli.parsers import parse
from bench_runner.core.errors import BenchError, UsageError

_ALLOCATIONS_PER_COLLECTION = 50_000  # Importing and planning make many objects, and few cycles to look for.


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit code. Without `argv`, the process is the command's alone."""
    owns_process = argv is None
    if argv is None:
        argv = sys.argv[1:]
        streams.prepare()
    try:
        try:
            return _run(list(argv), owns_process)
        finally:
            sys.stdout.flush()
    except UsageError as error:
        return _fail(str(error), code=2)
    except BenchError as error:
        return _fail(str(error))
    except KeyboardInterrupt:
        return _fail("interrupted.")
    except BrokenPipeError:  # as in `bench-runner show | head`
        return 0
    except OSError as error:
        return _fail(_explain(error))
    except UnicodeError as error:
        return _fail(
            f"Some text or file name is not valid in this locale's encoding, {sys.getfilesystemencoding()}. "
            f"Set PYTHONUTF8=1, or rename it. ({error})"
        )
    finally:
        streams.flush_or_drop(sys.stdout)
        streams.flush_or_drop(sys.stderr)


def _run(words: list[str], owns_process: bool) -> int:
    name, arguments = parse(words)
    if owns_process:
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    module_name, _, function_name = _handler_of(name, arguments).partition(":")
    module = importlib.import_module(f"bench_runner.cli.{module_name}")
    code: int = getattr(module, function_name)(arguments)
    if owns_process:
        gc.freeze()  # The process is about to exit, and need not collect pandas first.
    return code


def _handler_of(name: str, arguments: Namespace) -> str:
    """Returns the command's handler, or that of a flag which stands for a command of its own."""
    if name == SWEEP and arguments.shell_completion:
        return "completion.command:run"
    if name == SWEEP and arguments.hydra_help:
        return "hydra_help:run"
    return COMMANDS[name].handler


def _explain(error: OSError) -> str:
    if error.filename:
        return f"Cannot use {error.filename}: {error.strerror}."
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"Cannot write the output or a temporary file: {error.strerror}. Finished rows are in the store."
    return f"The system refused: {error.strerror or error}."


def _fail(message: str, code: int = 1) -> int:
    """Prints the message to standard error, if that can be written, and returns the exit code."""
    from bench_runner.report.text import printable

    with suppress(OSError):
        print(f"bench-runner: {printable(message)}", file=sys.stderr)
    return code
