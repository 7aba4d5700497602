"""The entry point. Each command's module is imported only when it runs, so that --help is quick."""

import errno
import gc
import importlib
import sys
from collections.abc import Sequence
from contextlib import suppress

from bench_runner.cli import streams
from bench_runner.cli.parsers import COMMANDS, parse
from bench_runner.core.errors import BenchError, UsageError

_ALLOCATIONS_PER_COLLECTION = 50_000  # Importing and planning make many objects, and few cycles to look for.


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        streams.prepare()
    try:
        try:
            return _run(list(sys.argv[1:] if argv is None else argv), owns_process=argv is None)
        finally:
            sys.stdout.flush()
    except BenchError as error:
        return _fail(str(error), 2 if isinstance(error, UsageError) else 1)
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
    module, _, function = COMMANDS[name].handler.partition(":")
    if owns_process:
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    code: int = getattr(importlib.import_module(f"bench_runner.cli.{module}"), function)(arguments)
    if owns_process:
        gc.freeze()  # The process is about to exit, and need not collect pandas first.
    return code


def _explain(error: OSError) -> str:
    if error.filename:
        return f"Cannot use {error.filename}: {error.strerror}."
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"Cannot write the output or a temporary file: {error.strerror}. Finished rows are in the store."
    return f"The system refused: {error.strerror or error}."


def _fail(message: str, code: int = 1) -> int:
    from bench_runner.report.text import printable

    with suppress(OSError):
        print(f"bench-runner: {printable(message)}", file=sys.stderr)
    return code
