"""Overrides: Hydra's `key=value` grammar, parsed once and applied to plain dictionaries."""

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, Quote, QuotedString, RangeSweep
from hydra.errors import HydraException

from bench_runner.config.keys import has_role, is_free_form
from bench_runner.config.roles import Role
from bench_runner.core import tree
from bench_runner.core.errors import UsageError, nearest
from bench_runner.core.limits import MAX_EXPERIMENTS, MAX_NESTING, MAX_OVERRIDE_CHARACTERS
from bench_runner.core.tree import Tree

# Hydra's grammar takes other characters than ASCII only in quotes, so they pass through it spelled as words.
_MARK = "zUnIcOdEz"
_SPELLED = re.compile(_MARK + "([0-9a-f]{6})")


@dataclass(frozen=True)
class Change:
    """One value for one key."""

    key: str
    value: Any
    prefix: str = ""  # Hydra's +, ++ or ~


@dataclass(frozen=True)
class Axis:
    """The values that one override gives its key."""

    key: str
    values: tuple[Any, ...]
    prefix: str = ""

    @property
    def is_swept(self) -> bool:
        return len(self.values) > 1

    def changes(self) -> list[Change]:
        return [Change(self.key, value, self.prefix) for value in self.values]

    def first_change(self) -> Change:
        return Change(self.key, self.values[0], self.prefix)


def split_prefix(key: str) -> tuple[str, str]:
    """Returns a key's +, ++ or ~, and the key without it."""
    bare = key.lstrip("+~")
    return key[: len(key) - len(bare)], bare


def quoted(text: str) -> str:
    """Returns text as one value of an override."""
    return QuotedString(text, Quote.single).with_quotes()


def parse_override(line: str, options_of: Callable[[str], list[str]]) -> Axis:
    """Returns the key and the values of one override. `options_of` lists a group's options, for `glob()`."""
    prefixed_key, has_value, text = line.partition("=")
    prefix, key = split_prefix(prefixed_key)
    if len(line) > MAX_OVERRIDE_CHARACTERS:
        raise UsageError(
            f"The override of {key[:80]} is longer than the limit of {MAX_OVERRIDE_CHARACTERS:,} characters. "
            "Use range(), or put the values into a preset."
        )
    check_depth(key)
    if not has_value and prefix != "~":
        raise UsageError(f"Cannot read '{line}': write it as key=value, with no spaces around the = sign.")
    is_bare_text = has_value and not text.startswith(("'", '"', "choice("))
    if has_role(key, Role.TEXT) and is_bare_text:
        return Axis(key, _text_values(text), prefix)
    if has_role(key, Role.WHOLE_TEXT) and is_bare_text:
        is_swept = key == "launcher.gres" and all(part.startswith("gpu") for part in text.split(","))
        if is_swept or text == "null":
            return Axis(key, _text_values(text), prefix)
        return Axis(key, (text,), prefix)
    if _bracket_depth(line) > MAX_NESTING:
        raise UsageError(f"The value of {key} nests deeper than the limit of {MAX_NESTING} levels.")
    try:
        override = OverridesParser.create().parse_overrides([_in_ascii(line)])[0]
    except (HydraException, ValueError) as error:
        raise UsageError(
            f"Cannot read '{line}': {_from_ascii(str(error)).splitlines()[0]}. "
            f"If the value is text, quote it for Hydra too: \"{prefixed_key}='{text}'\"."
        ) from None
    values = _values(override, line, options=lambda: options_of(key))
    return Axis(key, tuple(_from_ascii(value) for value in values), prefix)


def _bracket_depth(line: str) -> int:
    """Returns how deep the brackets of a line nest."""
    depth = 0
    deepest = 0
    for character in line:
        if character in "[{(":
            depth += 1
            deepest = max(deepest, depth)
        elif character in "]})":
            depth -= 1
    return deepest


def _in_ascii(text: str) -> str:
    return re.sub(r"[^\x00-\x7f]", lambda match: f"{_MARK}{ord(match[0]):06x}", text)


def _from_ascii(value: Any) -> Any:
    """Undoes `_in_ascii` in each text of a parsed value."""
    if isinstance(value, dict):
        return {_from_ascii(key): _from_ascii(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_from_ascii(item) for item in value]
    if isinstance(value, str):
        return _SPELLED.sub(lambda match: chr(int(match[1], 16)), value)
    return value


def _text_values(text: str) -> tuple[str | None, ...]:
    """Splits text at its commas, unless it names a file that has one, or holds an interpolation."""
    if _names_a_file_with_comma(text) or "${" in text:
        return (text,)
    return tuple(None if part == "null" else part for part in text.split(","))


def _names_a_file_with_comma(text: str) -> bool:
    without_function = text.rpartition(":")[0]  # as in `file.py:name`
    return any(
        os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111 (pathlib raises for text that cannot be a path)
        for path in (text, without_function)
        if "," in path
    )


def _values(override: Override, line: str, options: Callable[[], list[str]]) -> tuple[Any, ...]:
    """Returns an override's one value, or all values of its sweep."""
    value = override.value()
    if not override.is_sweep_override():
        return (value,)
    if isinstance(value, Glob):
        values = value.filter([_in_ascii(option) for option in options()])
    elif not override.is_discrete_sweep():
        raise UsageError(f"'{line}' has no end of values. List them, or use range().")
    else:
        if isinstance(value, RangeSweep):
            _check_range(value, line)
        values = list(override.sweep_iterator(Override._convert_value))
    if not values:
        raise UsageError(f"'{line}' gives no values.")
    return tuple(values)


def _check_range(sweep: RangeSweep, line: str) -> None:
    """Raises for a range that is endless or too long, without listing it."""
    assert sweep.start is not None and sweep.stop is not None
    try:
        start, stop, step = (Fraction(str(number)) for number in (sweep.start, sweep.stop, sweep.step))
    except ValueError:
        raise UsageError(f"'{line}' has no end of values. Give range() finite numbers.") from None
    if step == 0:
        raise UsageError(f"'{line}' has a step of zero.")
    check_count(math.ceil((stop - start) / step))


def check_depth(key: str) -> None:
    """Raises for a key with too many parts."""
    if key.count(".") >= MAX_NESTING:
        raise UsageError(f"The key {key[:80]}... nests deeper than the limit of {MAX_NESTING} levels.")


def check_count(experiments: int) -> None:
    """Raises for a sweep with too many points."""
    if experiments > MAX_EXPERIMENTS:
        count = f"{experiments:,}" if experiments < 10**18 else "over 10^18"
        raise UsageError(
            f"This sweep has {count} points, and the limit is {MAX_EXPERIMENTS:,}. "
            "Sweep fewer values, or split it into several commands."
        )


def apply_change(plain: Tree, change: Change) -> None:
    """Applies a change that is no group choice. Validation catches unknown keys outside free-form sections."""
    key = change.key
    value = change.value
    if change.prefix == "~":
        if not tree.has(plain, key):
            raise UsageError(f"Cannot remove {key}: the config has no such key.")
        tree.remove(plain, key)
        return
    if not change.prefix and not tree.has(plain, key):
        _check_may_add(plain, key)
    current = tree.get(plain, key)
    if isinstance(value, dict) and isinstance(current, dict):
        tree.merge(current, value)
        return
    try:
        tree.put(plain, key, tree.copy(value))
    except KeyError as error:
        raise UsageError(f"Cannot set {key}: {error.args[0]} has no such part.") from None


def _check_may_add(plain: Tree, key: str) -> None:
    """Raises for a key that the config lacks, where adding it needs a `+`."""
    section, _, name = key.rpartition(".")
    if is_free_form(section):
        message = f"{section} has no key {name}. To add it, write +{key}=..."
        siblings = tree.get(plain, section)
        if isinstance(siblings, dict):
            message += f" {nearest(name, siblings)}"
        raise UsageError(message.strip())
    parts = key.split(".")
    if parts[0] == "suite" and len(parts) > 2 and tree.get(plain, f"suite.{parts[1]}") is None:
        # Otherwise a stray option would add a whole benchmark.
        raise NotInSuite(key, parts[1])


class NoEffect(UsageError):
    """An override changes no experiment. That is certain only once the whole sweep is planned."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class NotInSuite(NoEffect):
    """An override sets an option of a benchmark that the suite does not run."""

    def __init__(self, key: str, benchmark: str) -> None:
        super().__init__(
            key,
            f"{key} has no effect, because the suite does not run {benchmark}. "
            f"Choose a suite that does, or add the benchmark with +{key}=...",
        )
