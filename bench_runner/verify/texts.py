"""Judges the words of free decoding. With no limit typed, every text must be the original's."""

import math
from collections.abc import Mapping
from typing import Any

from bench_runner.config.config import Config

# Fewer say little of the word error on other input.
LEAST_TEXTS = 8
LEAST_WORDS = 100
_ROOM = 1.3  # that a suggested limit leaves, since other input gives another error


def text_problem(columns: Mapping[str, Any], config: Config) -> str | None:
    """Returns how a comparison's texts miss the config's limit, if they do."""
    if columns.get("text_agreement") in (None, 1):
        return None
    limit = config.verify.max_wer
    error = columns["word_error"]
    if limit and error <= limit:
        return None
    found = f"{changed_texts(columns)} from the original's, with a word error of {error:.1%}"
    if limit:
        return f"{found}, and {limit:.1%} is allowed. The log has them."
    if error >= 1:
        return f"{found}. The log has them."
    return f"{found}. The log has them. To allow that, set verify.max_wer={max_wer_for(columns):g}."


def changed_texts(columns: Mapping[str, Any]) -> str:
    count = columns["verified_texts"]
    changed = round((1 - columns["text_agreement"]) * count)
    return f"{changed} of {count} texts {'differs' if changed == 1 else 'differ'}"


def max_wer_for(columns: Mapping[str, Any]) -> float:
    """Returns a limit that accepts this word error, in whole percent, with room for the luck of a few texts."""
    error = columns["word_error"]
    changed = max(1, (1 - columns["text_agreement"]) * columns["verified_texts"])
    return min(1.0, max(1, math.ceil(100 * error * (_ROOM + 1 / math.sqrt(changed)))) / 100)


def has_few_texts(columns: Mapping[str, Any]) -> bool:
    return bool(columns["verified_texts"] < LEAST_TEXTS or (columns.get("verified_words") or 0) < LEAST_WORDS)


def describe_texts(columns: Mapping[str, Any]) -> str:
    """Returns what became of the words, for a table or a page."""
    count = columns["verified_texts"]
    text = f"{round(columns['text_agreement'] * count)} of {count} texts the same"
    if columns["text_agreement"] < 1:
        text += f", word error {columns['word_error']:.1%}"
    return text


def describe_true_error(columns: Mapping[str, Any]) -> str | None:
    after = columns.get("true_word_error")
    if after is None:
        return None
    return f"true word error {after:.1%}, against the original's {after - columns['true_word_error_change']:.1%}"
