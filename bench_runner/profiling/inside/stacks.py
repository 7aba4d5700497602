"""Reads a sampled stack: the user's lines in it, and the phase that it shows where no hook can."""

import dis
import functools
import inspect
import re
from types import CodeType, FrameType
from typing import Any, NamedTuple

from bench_runner.profiling.inside.sites import BACKWARD, LOADER, TRANSFER
from bench_runner.scripts.place import absolute, is_our_file, is_users_file

IDLE = "idle"  # A pool's thread waits for work, which is part of no step.
_MOST_FRAMES = 8
_MOVES_DATA = re.compile(r"(to|cuda|pin_memory|.*(to|on)_device)$")
_WAITS_FOR_WORK = ("/concurrent/futures/thread.py", "/multiprocessing/pool.py", "/queue.py", "/threading.py")


class Stack(NamedTuple):
    frames: tuple[tuple[str, int, str], ...]  # the file, line and function of the user's, the innermost first
    callee: str | None  # the library function that the innermost one calls
    phase: str | None  # that a stack between two spans shows

    def to_json(self) -> dict[str, Any]:
        frames = [(absolute(file), line, function) for file, line, function in self.frames]
        return {"frames": frames, "callee": self.callee, "phase": self.phase}


class StackReader:
    def __init__(self) -> None:
        self._model_calls: dict[CodeType, frozenset[int]] = {}  # the instructions that lead to a model

    def note_model_call(self, frames: list[FrameType]) -> None:
        for frame in frames:
            self._model_calls[frame.f_code] = self._model_calls.get(frame.f_code, frozenset()) | {frame.f_lasti}

    def read(self, leaf: FrameType, is_in_gap: bool) -> Stack:
        frames: list[tuple[str, int, str]] = []
        callee = None
        phase = None
        inner: FrameType | None = None
        named: FrameType | None = None  # the same, without decorators' wrappers
        frame: FrameType | None = leaf
        while frame is not None:
            code = frame.f_code
            if is_users_file(code.co_filename):
                if not frames and named is not None and not _is_wrapper(named.f_code):
                    callee = _name_of(named)
                frames.append((code.co_filename, frame.f_lineno or code.co_firstlineno, code.co_name))
                if is_in_gap and self._fetches(frame, inner) and not _draws_progress(leaf, frame):
                    phase = LOADER
            if not is_our_file(code.co_filename):
                inner = frame
                if named is None or not _is_wrapper(code):
                    named = frame
                if is_in_gap and code.co_name == "backward" and "/torch/" in code.co_filename:
                    phase = BACKWARD
                if is_in_gap and _moves_data(code.co_name):
                    phase = TRANSFER
            frame = frame.f_back
        if is_in_gap and not frames and leaf.f_code.co_filename.endswith(_WAITS_FOR_WORK):
            phase = IDLE
        return Stack(tuple(frames[:_MOST_FRAMES]), callee, phase)

    def _fetches(self, frame: FrameType, inner: FrameType | None) -> bool:
        """Returns whether the frame asks an iterator for the next item, in a loop that calls a model."""
        calls = self._model_calls.get(frame.f_code)
        if calls is None or frame.f_lasti in calls:
            return False
        code = frame.f_code
        for start, end in _for_loops(code):
            if frame.f_lasti == start:
                return any(start < call < end for call in calls)
        return inner is not None and _is_iterator(inner.f_code) and frame.f_lineno in _lines_with_next(code)


@functools.lru_cache(maxsize=256)
def _for_loops(code: CodeType) -> list[tuple[int, int]]:
    """Returns the offsets of each loop's fetch, and of its end."""
    return [(entry.offset, entry.argval) for entry in dis.get_instructions(code) if entry.opname == "FOR_ITER"]


@functools.lru_cache(maxsize=256)
def _lines_with_next(code: CodeType) -> set[int | None]:
    loads = [entry for entry in dis.get_instructions(code) if entry.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    offsets = [entry.offset for entry in loads if entry.argval == "next"]
    return {line for start, end, line in code.co_lines() if any(start <= offset < end for offset in offsets)}


def _is_iterator(code: CodeType) -> bool:
    return code.co_name == "__next__" or bool(code.co_flags & inspect.CO_GENERATOR)


def _draws_progress(leaf: FrameType, loop: FrameType) -> bool:
    frame: FrameType | None = leaf
    while frame is not None and frame is not loop:
        if "/tqdm/" in frame.f_code.co_filename and frame.f_code.co_name != "__iter__":
            return True
        frame = frame.f_back
    return False


@functools.lru_cache(maxsize=4096)
def _moves_data(function: str) -> bool:
    return _MOVES_DATA.match(function) is not None


def _is_wrapper(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_NESTED)


def _name_of(frame: FrameType) -> str:
    function = getattr(frame.f_code, "co_qualname", frame.f_code.co_name)  # from Python 3.11
    return f"{frame.f_globals.get('__name__', '?')}.{function}"
