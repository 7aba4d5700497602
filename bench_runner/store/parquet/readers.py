"""Reads many portions on several cores.

The readers are plain child processes: `multiprocessing` would run the caller's script again, or fork its threads.
"""

import gc
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import SimpleQueue

import pyarrow

from bench_runner.core.columns import Column
from bench_runner.core.errors import BenchError
from bench_runner.store.parquet.arrow_tables import Table
from bench_runner.store.parquet.inventory import readers_at_once
from bench_runner.store.parquet.reading import Portion, Read, read_portion

_FOR_EACH = 4  # the portions that pay for starting a reader


def read_all(root: Path, portions: Sequence[Portion], added: list[Column]) -> Generator[Read, None, None]:
    """In their order."""
    if (count := min(readers_at_once(), len(portions) // _FOR_EACH)) < 2:
        yield from (read_portion(root, portion, added) for portion in portions)
        return
    idle: SimpleQueue[subprocess.Popen[bytes]] = SimpleQueue()

    def ask(portion: Portion) -> Read:
        reader = idle.get()
        assert reader.stdin and reader.stdout
        try:
            reader.stdin.write(pickle.dumps((root, portion, added)))
            reader.stdin.flush()
            read: Read = pickle.load(reader.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise BenchError("A process that read the records was ended. Run `bench-runner collect` again.") from None
        finally:
            idle.put(reader)
        read.tables = [pyarrow.ipc.open_stream(packed).read_all() for packed in read.tables]
        return read

    # Arrow would import pandas, which takes longer than a portion does.
    code = (
        f"import sys; sys.path[:] = {sys.path!r}; sys.modules['pandas'] = None; import {__name__} as own; own.serve()"
    )
    with ExitStack() as stack:
        readers = [
            stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-Pc", code],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    start_new_session=True,
                    pipesize=2**20,
                )
            )
            for _ in range(count)
        ]
        threads, asked = stack.enter_context(ThreadPoolExecutor(count)), deque[Future[Read]]()
        for reader in readers:
            stack.callback(reader.kill)
            idle.put(reader)
        for portion in portions:
            asked.append(threads.submit(ask, portion))
            if len(asked) > 2 * count:
                yield asked.popleft().result()
        yield from (future.result() for future in asked)


def _packed(table: Table) -> bytes:
    """Pickling it, array by array, would take several times as long."""
    stream = pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(stream, table.schema) as writer:
        writer.write_table(table.combine_chunks())
    return bytes(stream.getvalue().to_pybytes())


def serve() -> None:
    """Until its caller is gone."""
    gc.disable()
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            read = read_portion(*pickle.load(sys.stdin.buffer))
            read.tables = list(map(_packed, read.tables))
            pickle.dump(read, sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
            sys.stdout.buffer.flush()
