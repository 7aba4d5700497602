"""Numbers with as many digits as their intervals support."""

import math

from bench_runner.timing.verdict import says_nothing

_USUAL_DIGITS = 3
_MOST_DIGITS = 4
_MOST_WITH_TWO_DIGITS = 2.9  # times a power of ten
_LOPSIDED = 1.5  # the ratio of an interval's two sides, from which ± would mislead
_LEAST_PLAIN = 1e-4  # below which a number gets an exponent


def _place_of(value: float, digits: int) -> int:
    """The decimal place of the last of that many significant digits. It is negative before the point."""
    exponent = int(f"{value:.{digits - 1}e}".partition("e")[2])
    return digits - 1 - exponent


def _at_place(value: float, place: int) -> str:
    return f"{round(value, place):,.{max(0, place)}f}"


def plain_number(value: float) -> str:
    """A number that has no interval: a whole one in full, and another with three digits or all before the point."""
    if isinstance(value, int):
        return f"{value:,}"
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    if abs(value) < _LEAST_PLAIN:
        return f"{value:.1e}"
    return _at_place(value, max(0, _place_of(value, _USUAL_DIGITS)))


def with_interval(value: float, low: float, high: float) -> tuple[str, str]:
    """The value and its interval, such as `12.3` and `± 0.4`, or `12` and `[8, 19]`.

    The interval has one digit, or two if the first is a 1 or a 2. It is rounded outwards, and the value ends with it.
    """
    shorter, longer = sorted((value - low, high - value))
    if value == 0 or longer <= 0:
        return plain_number(value), ""
    if says_nothing(low, high):
        return _at_place(value, _place_of(value, 2)), "(too noisy)"
    digits = 2 if float(f"{longer:e}".partition("e")[0]) <= _MOST_WITH_TWO_DIGITS else 1
    place = min(_place_of(longer, digits), _place_of(value, _MOST_DIGITS))
    place = max(place, _place_of(value, 2))
    step = 10.0**-place

    def rounded_up(number: float) -> float:
        return math.ceil(round(number / step, 6)) * step

    if longer > _LOPSIDED * shorter + step:
        return _at_place(value, place), f"[{_at_place(-rounded_up(-low), place)}, {_at_place(rounded_up(high), place)}]"
    return _at_place(value, place), f"± {_at_place(max(step, rounded_up(longer)), place)}"
