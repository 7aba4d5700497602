"""Standard output and error, whatever their encoding, and when they are full or closed."""

import codecs
import io
import os
import sys
from typing import TextIO

_IN_ASCII = str.maketrans({"µ": "u", "±": "+-", "…": "~"})


def _spell_out(error: UnicodeError) -> tuple[str, int]:
    """A codec error handler that writes what the encoding lacks in ASCII."""
    assert isinstance(error, UnicodeEncodeError)
    text = error.object[error.start : error.end].translate(_IN_ASCII)
    return text.encode("ascii", "backslashreplace").decode(), error.end


def prepare() -> None:
    """Makes both streams take any text, also where one is closed."""
    codecs.register_error("bench_runner.spell_out", _spell_out)
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: SIM115, PTH123
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="bench_runner.spell_out")


def flush_or_drop(stream: TextIO) -> None:
    """Flushes the stream, or drops what cannot be written. Python would try again at exit, and print a traceback."""
    try:
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
