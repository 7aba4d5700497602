"""Numbers with units, as people read and write them."""

import math
import re
from collections.abc import Mapping
from fractions import Fraction


def _three_digits(value: float) -> str:
    """Returns a number with three significant digits, or with all those before the point."""
    if abs(value) >= 99.95:
        return f"{value:,.0f}"
    return f"{value:#.3g}"


def seconds(value: float) -> str:
    """Returns a time such as `12.3 ms`."""
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if value >= 0.9995 * scale:  # which rounds to 1.00
            return f"{_three_digits(value / scale)} {unit}"
    return f"{_three_digits(value * 1e6)} µs"


def hours(value: float) -> str:
    """Returns a number of hours, without its unit."""
    if 0 < value < 1e-4:  # which would get an exponent
        return "<0.0001"
    return _three_digits(value)


def size(count: float) -> str:
    """Returns a number of bytes as a size such as `1.50 GiB`."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(count) >= scale:
            return f"{_three_digits(count / scale)} {unit}"
    return f"{count:.0f} B"


def rate(value: float) -> str:
    """Returns a throughput, without its unit."""
    return _three_digits(value)


def flop(count: float) -> str:
    """Returns a number of operations such as `4.10 GFLOP`."""
    for prefix, scale in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= scale:
            return f"{_three_digits(count / scale)} {prefix}FLOP"
    return f"{_three_digits(count)} FLOP"


def clock(value_s: float) -> str:
    """Returns a duration such as `2:05` or `1:02:05`."""
    minutes, secs = divmod(round(value_s), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}:{minutes:02}:{secs:02}"
    return f"{minutes}:{secs:02}"


def counted(count: int, noun: str) -> str:
    """Returns a count with its noun, such as `1 row` or `1,200 rows`."""
    if count != 1:
        noun += "s"
    return f"{count:,} {noun}"


# Each table has the worth of its units, by their case-folded names.
_SIZES = {"b": 1} | {
    f"{letter}{suffix}": base**power
    for power, letter in enumerate("kmgt", 1)
    for suffix, base in (("ib", 1024), ("", 1024), ("b", 1000))
}
_DURATIONS = {
    "h": Fraction(3600),
    "min": Fraction(60),
    "s": Fraction(1),
    "ms": Fraction(1, 10**3),
    "us": Fraction(1, 10**6),
    "µs".casefold(): Fraction(1, 10**6),
}
_AGES = {"w": 7 * 86400, "d": 86400, "h": 3600, "min": 60, "s": 1}
_PERCENT = {"%": Fraction(1, 100)}


def _parse(text: str, scales: Mapping[str, int | Fraction], example: str) -> float:
    """Returns an amount times the worth of its unit. Raises ValueError, as all `parse_` functions do."""
    match = re.fullmatch(r"\s*(\d{1,18}(?:\.\d{0,18})?|\.\d{1,18})\s*(\S+)\s*", text.casefold())
    if not match or match[2] not in scales:
        raise ValueError(f"cannot read {text}: give a number with its unit, such as {example}")
    amount, unit = match.groups()
    return float(Fraction(amount) * scales[unit])


def _above_zero(value: float, text: str) -> float:
    if value <= 0:
        raise ValueError(f"{text} must be more than zero")
    return value


def parse_size(text: str) -> int:
    """Returns the bytes of a size. GiB and G count in 1024s, and GB in thousands."""
    count = round(_parse(text, _SIZES, example="8GiB"))
    return int(_above_zero(count, text))


def parse_seconds(text: str) -> float:
    return _above_zero(_parse(text, _DURATIONS, example="50ms"), text)


def parse_age(text: str) -> float:
    """Returns the seconds of an age in weeks, days, hours, minutes or seconds."""
    return _above_zero(_parse(text, _AGES, example="30d, 2w or 12h"), text)


def parse_run_time(text: str) -> float:
    """Returns the seconds of a time with its unit, or of a plain number."""
    has_unit = text[-1:].isalpha()
    try:
        return parse_seconds(text if has_unit else f"{text}s")
    except ValueError:
        raise ValueError(f"cannot use {text}: give seconds above zero, such as 30, or a time such as 2min") from None


def parse_share(text: str) -> float:
    """Returns any percentage as a share: 0.05 for `5%`."""
    return _parse(text, _PERCENT, example="5%")


def parse_part(text: str) -> float:
    """Returns a percentage of a whole as a share, which is above 0 and at most 1."""
    share = _parse(text, _PERCENT, example="99%")
    if not 0 < share <= 1:
        raise ValueError(f"{text} must be more than 0% and at most 100%")
    return share


def parse_decibels(text: str) -> float:
    return _above_zero(_parse(text, {"db": 1}, example="40dB"), text)


def parse_number(text: str) -> float:
    """Returns a finite number above zero, which has no unit."""
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"cannot read {text}: give a number, such as 1e-3")
    return _above_zero(value, text)
