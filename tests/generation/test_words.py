"""Word errors with known answers, and what follows from them."""

from collections import defaultdict

import pytest

from bench_runner.protocol import Generated
from bench_runner.timing.generation import token_columns
from bench_runner.verify.checks.words import END, GeneratedText, word_columns
from bench_runner.verify.loss import objection_to
from bench_runner.verify.texts import max_wer_for
from tests.harness import needs

pytestmark = [pytest.mark.quick, needs("jiwer")]


def text(words, reference=None, ties=()):
    tokens = tuple(sum(map(ord, word)) for word in words.split())
    return GeneratedText(tokens, words, reference, frozenset(map(frozenset, ties)))


def test_the_error_is_over_all_the_originals_words():
    original = [text("a b c d"), text("e f"), text("g h i j")]
    candidate = [text("a x c d"), text("e f"), text("g h i j j j")]
    columns = word_columns(candidate, original)
    assert columns == {
        "text_agreement": pytest.approx(1 / 3),
        "word_error": pytest.approx(3 / 10),
        "verified_texts": 3,
        "verified_words": 10,
    }


def test_case_and_punctuation_count_only_against_the_original():
    original = [text("Hello, old world.", reference="HELLO NEW WORLD"), text("No transcript")]
    candidate = [text("hello old word"), text("No transcript")]
    columns = word_columns(candidate, original)
    assert columns["word_error"] == pytest.approx(2 / 5)
    assert (columns["true_word_error"], columns["true_word_error_change"]) == pytest.approx((2 / 3, 1 / 3))


def test_words_from_silence_are_errors():
    assert word_columns([text("a b"), text("c d")], [text(""), text("c d")])["word_error"] == 1


@pytest.mark.parametrize(
    ("written", "tie", "is_same"),
    [("a x y", "bx", True), ("a x y", "by", False), ("a", "b", True), ("a b c d", "bx", False)],
)
def test_only_a_parting_at_an_exact_tie_is_forgiven(written, tie, is_same):
    pair = [*map(ord, tie), END][:2]
    columns = word_columns([text(written)], [text("a b c", ties=[pair])])
    assert (columns["text_agreement"], columns["word_error"] == 0) == (is_same, is_same)


def checked_row(verify=(), quantize=None, **columns):
    row = defaultdict(lambda: None, verification="passed", device="cpu", verified_on="real input and weights")
    row["config"] = {"verify": dict(verify), "precision": {"quantize": quantize}, "model": {}}
    return row | {"text_agreement": 1.0, "word_error": 0.0, "verified_texts": 24, "verified_words": 400} | columns


def test_the_same_texts_are_not_enough_where_the_logits_are_rounded():
    assert objection_to(checked_row(relative_error=2e-6)) is None
    assert objection_to(checked_row(relative_error=2e-2, quantize="int8")).as_flags() == "--max-wer 1%"
    assert objection_to(checked_row({"max_wer": 0.02}, "int8", relative_error=2e-2)) is None


def test_a_limit_needs_enough_words():
    row = checked_row({"max_wer": 0.02}, "int8", relative_error=2e-2, verification="partial", verified_words=30)
    assert "too few" in objection_to(row).reason


@pytest.mark.parametrize("error", [0.004, 0.05, 0.31, 0.99])
def test_a_suggested_limit_takes_the_setting(error):
    assert error < max_wer_for(checked_row(word_error=error, text_agreement=0.5)) <= 1


def test_rates_are_of_the_calls_that_were_timed():
    generated = [
        Generated(call=0, tokens=10, steps=10, refusal=None),
        Generated(call=2, tokens=30, steps=20, refusal="Sampling"),
        Generated(call=0, tokens=10, steps=10, refusal=None),
    ]
    assert token_columns(generated, [1.0, 99.0, 3.0], first_token_s=0.6) == {
        "tokens_per_s": 10,
        "next_token_s": pytest.approx(0.1),
        "fast_call_share": 0.5,
        "fallback_reasons": ["Sampling"],
    }
