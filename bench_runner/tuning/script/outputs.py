"""Compares what a script wrote and printed under an export with what it does without one."""

import filecmp
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from bench_runner.core import units
from bench_runner.tuning.script.claim import Output

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

Files = Mapping[str, Path]  # by the name that the user knows, where the contents lie

GENERATED = "the output of generate"
_CHANGES_ANYWAY = "it also differs between two runs without the export"
_ROUNDING = 1e-3  # as a relative error
_LARGEST_TEXT_BYTES = 2**26
_LARGEST_ARRAY_BYTES = 2**30
_NUMBER = re.compile(r"((?<![\w.])-?\d+(?:\.\d*(?:[eE][-+]?\d+)?|[eE][-+]?\d+))")  # Whole numbers count as words.
_SOUNDS = (".wav", ".flac", ".ogg", ".mp3")
_PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp")
_SHOWN_CHARACTERS = 60


class _Difference(NamedTuple):
    is_same: bool | None
    relative_error: float | None = None
    detail: str = ""


def compare_outputs(plain: Files, plain_again: Files, fast: Files) -> list[Output]:
    """Returns how each output differs. `plain_again` shows which of them change from run to run anyway."""
    outputs = []
    for name in sorted(plain.keys() | fast.keys()):
        difference = _difference(plain.get(name), fast.get(name), name, plain_again.get(name))
        if difference.is_same is False and _changes_anyway(name, plain, plain_again):
            if not (name in plain and name in fast):  # Its name holds the time, as a log's does.
                continue
            difference = _Difference(None, detail=_CHANGES_ANYWAY)
        outputs.append(Output(name=name, **difference._asdict()))
    return outputs


def compare_generated(plain: Sequence[str], plain_again: Sequence[str], fast: Sequence[str]) -> list[Output]:
    """Returns how the tokens of the calls of `generate` differ, from their digests. Threads may make them in any order.

    A script's own output may not show that, as where each of its lines also holds a time.
    """
    if not plain:
        return []
    changed = (Counter(plain) - Counter(fast)).total()
    if not changed:
        return [Output(name=GENERATED, is_same=True, relative_error=0.0)]
    if Counter(plain) != Counter(plain_again):
        return [Output(name=GENERATED, is_same=None, detail=_CHANGES_ANYWAY)]
    return [Output(name=GENERATED, is_same=False, detail=f"{changed:,} of {len(plain):,} calls give other tokens")]


def _changes_anyway(name: str, plain: Files, plain_again: Files) -> bool:
    """Whether two runs without the export differ, in more than some lines of a text."""
    if name not in plain:
        return plain.keys() != plain_again.keys()
    again = plain_again.get(name)
    return not _difference(plain[name], again, name, again).is_same


def _difference(plain: Path | None, fast: Path | None, name: str, plain_again: Path | None = None) -> _Difference:
    if plain is None:
        return _Difference(False, detail="it is written only with the export")
    if fast is None:
        return _Difference(False, detail="it is not written with the export")
    if filecmp.cmp(plain, fast, shallow=False):
        return _Difference(True, relative_error=0.0)
    size_bytes = max(plain.stat().st_size, fast.stat().st_size)
    suffix = Path(name).suffix.lower()
    # Libraries raise errors of many kinds for a file that is not what its name says, and are extras.
    with suppress(Exception):
        if suffix in (".npy", ".npz", *_SOUNDS, *_PICTURES) and size_bytes <= _LARGEST_ARRAY_BYTES:
            return _array_difference(_arrays_in(plain, suffix), _arrays_in(fast, suffix))
        if size_bytes <= _LARGEST_TEXT_BYTES:
            lines, fast_lines, lines_again = (
                file.read_text("utf-8").splitlines() for file in (plain, fast, plain_again or plain)
            )
            return _text_difference(lines, fast_lines, _varying_lines(lines, lines_again))
    return _Difference(None, detail="its bytes differ, and its numbers cannot be read")


def _arrays_in(file: Path, suffix: str) -> list["ArrayLike"]:
    import numpy

    if suffix in _SOUNDS:
        import soundfile

        return [soundfile.read(file, dtype="float32")[0]]
    if suffix in _PICTURES:
        from PIL import Image

        with Image.open(file) as picture:
            return [numpy.asarray(picture)]
    if suffix == ".npy":
        return [numpy.load(file)]
    with numpy.load(file) as arrays:
        return list(arrays.values())


def _array_difference(plain: Sequence["ArrayLike"], fast: Sequence["ArrayLike"]) -> _Difference:
    import numpy

    if list(map(numpy.shape, plain)) != list(map(numpy.shape, fast)):
        return _Difference(False, detail="it has another shape")
    error = max(map(_relative_error, plain, fast), default=0.0)
    return _Difference(error <= _ROUNDING, error)


def _relative_error(plain: "ArrayLike", fast: "ArrayLike") -> float:
    import numpy

    expected = numpy.asarray(plain, dtype=complex if numpy.iscomplexobj(plain) else float)
    actual = numpy.asarray(fast, dtype=expected.dtype)
    is_finite = numpy.isfinite(expected) & numpy.isfinite(actual)
    if not numpy.array_equal(expected[~is_finite], actual[~is_finite], equal_nan=True):
        return 1.0
    distance = float(numpy.linalg.norm(expected[is_finite] - actual[is_finite]))
    if not distance:
        return 0.0
    return distance / max(float(numpy.linalg.norm(values[is_finite])) for values in (expected, actual))


def _varying_lines(plain: Sequence[str], plain_again: Sequence[str]) -> set[int]:
    """Returns the numbers of the lines that change from run to run, such as one with a time, unless all do."""
    if len(plain) != len(plain_again):
        return set()
    varying = {number for number, lines in enumerate(zip(plain, plain_again, strict=True), 1) if lines[0] != lines[1]}
    if len(varying) == len(plain):
        return set()
    return varying


def _text_difference(plain: Sequence[str], fast: Sequence[str], skipped: set[int]) -> _Difference:
    """Words and whole numbers must be equal. Each decimal may be off by rounding, or by one in its last digit."""
    plain_numbers: list[float] = []
    fast_numbers: list[float] = []
    if len(plain) != len(fast):
        return _Difference(False, detail="it has another number of lines")
    for number, (plain_line, fast_line) in enumerate(zip(plain, fast, strict=True), 1):
        if number in skipped:
            continue
        plain_pieces = _NUMBER.split(plain_line)
        fast_pieces = _NUMBER.split(fast_line)
        has_same_words = [piece.split() for piece in plain_pieces[::2]] == [piece.split() for piece in fast_pieces[::2]]
        if not (has_same_words and _are_close(plain_pieces[1::2], fast_pieces[1::2])):
            shown = [repr(line[:_SHOWN_CHARACTERS]) for line in (fast_line, plain_line)]
            return _Difference(False, detail=f"its line {number} is {shown[0]}, and was {shown[1]}")
        plain_numbers += map(float, plain_pieces[1::2])
        fast_numbers += map(float, fast_pieces[1::2])
    detail = ""
    if skipped:
        detail = f"but for {units.counted(len(skipped), 'line')} that no two runs share"
    return _Difference(True, _relative_error(plain_numbers, fast_numbers), detail)


def _are_close(plain: Sequence[str], fast: Sequence[str]) -> bool:
    """Whether a line's decimals agree. A value near zero is judged against the others, as within a vector."""
    scale = max((min(1.0, abs(float(text))) for text in plain), default=0.0)
    for plain_text, fast_text in zip(plain, fast, strict=True):
        last_digit = 10.0 ** min(int(Decimal(text).as_tuple().exponent) for text in (plain_text, fast_text))
        allowed = max(_ROUNDING * max(scale, abs(float(plain_text))), 1.5 * last_digit)
        if abs(float(plain_text) - float(fast_text)) > allowed:
            return False
    return True
