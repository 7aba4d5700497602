"""Standard output and error, whatever their encoding, and when they are full or closed."""

import codecs
import io
import os
import sys
from typing import TextIO

_IN_ASCII = str.maketrans({"µ": "u", "±": "+-", "…": "~"})


def _spell_out(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    text = error.object[error.start : error.end].translate(_IN_ASCII)
    return text.encode("ascii", "backslashreplace").decode(), error.end


def prepare() -> None:
    codecs.register_error("bench_runner.spell_out", _spell_out)
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is None:
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: SIM115, PTH123
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="bench_runner.spell_out")


def flush_or_drop(stream: TextIO) -> None:
    """Python would try again when it exits, and print a traceback of its own."""
    try:
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
