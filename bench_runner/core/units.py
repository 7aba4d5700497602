"""Numbers with units, as people read and write them."""

import math
import re
from collections.abc import Mapping
from fractions import Fraction


def _three_digits(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def seconds(value: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if value >= 0.9995 * scale:
            return f"{_three_digits(value / scale)} {unit}"
    return f"{_three_digits(value * 1e6)} µs"


def size(count: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(count) >= scale:
            return f"{_three_digits(count / scale)} {unit}"
    return f"{count:.0f} B"


def rate(value: float) -> str:
    return _three_digits(value)


def flop(count: float) -> str:
    prefix, scale = next(
        ((p, s) for p, s in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)) if count >= s), ("", 1.0)
    )
    return f"{_three_digits(count / scale)} {prefix}FLOP"


def clock(value_s: float) -> str:
    minutes, secs = divmod(round(value_s), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{secs:02}" if hours else f"{minutes}:{secs:02}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


_SIZES = {"b": 1} | {
    f"{letter}{suffix}": base**power
    for power, letter in enumerate("kmgt", 1)
    for suffix, base in (("ib", 1024), ("", 1024), ("b", 1000))
}
_MICRO = Fraction(1, 10**6)
_DURATIONS = {"h": Fraction(3600), "min": Fraction(60), "s": Fraction(1), "ms": 1000 * _MICRO}
_DURATIONS |= {"us": _MICRO, "µs".casefold(): _MICRO}


def _parse(text: str, scales: Mapping[str, int | Fraction], example: str) -> float:
    match = re.fullmatch(r"\s*(\d{1,18}(?:\.\d{0,18})?|\.\d{1,18})\s*(\S+)\s*", text.casefold())
    if not match or match[2] not in scales:
        raise ValueError(f"cannot read {text}: give a number with its unit, such as {example}")
    return float(Fraction(match[1]) * scales[match[2]])


def _above_zero(value: float, text: str) -> float:
    if value <= 0:
        raise ValueError(f"{text} must be more than zero")
    return value


def parse_size(text: str) -> int:
    """GiB and G count in 1024s, and GB in thousands."""
    return int(_above_zero(round(_parse(text, _SIZES, "8GiB")), text))


def parse_seconds(text: str) -> float:
    return _above_zero(_parse(text, _DURATIONS, "50ms"), text)


def parse_share(text: str) -> float:
    return _parse(text, {"%": Fraction(1, 100)}, "5%")


def parse_part(text: str) -> float:
    if not 0 < (share := _parse(text, {"%": Fraction(1, 100)}, "99%")) <= 1:
        raise ValueError(f"{text} must be more than 0% and at most 100%")
    return share


def parse_decibels(text: str) -> float:
    return _above_zero(_parse(text, {"db": 1}, "40dB"), text)


def parse_number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"cannot read {text}: give a number, such as 1e-3")
    return _above_zero(value, text)
