"""How the texts that two sides generated differ: from each other, and from the true ones."""

from collections.abc import Sequence
from dataclasses import dataclass

END = -1  # stands for any token that ends a text
Ties = frozenset[frozenset[int]]


@dataclass(frozen=True)
class GeneratedText:
    tokens: tuple[int, ...]  # without the prompt, the end and the padding
    text: str
    reference: str | None = None  # the true text
    ties: Ties = frozenset()  # the pairs of tokens that had the same score somewhere in its call

    @property
    def words(self) -> str:
        return " ".join(self.text.split())

    def allows(self, other: "GeneratedText") -> bool:
        """Whether another text is the same, or parts from this one at an exact tie."""
        for pair in zip((*self.tokens, END), (*other.tokens, END), strict=False):
            if pair[0] != pair[1]:
                return frozenset(pair) in self.ties
        return True


def word_error(candidate: Sequence[GeneratedText], original: Sequence[GeneratedText]) -> float:
    """Returns the words that were changed, added or dropped, over the original's. Case and punctuation count."""
    hypotheses = [(own if own.allows(text) else text).words for text, own in zip(candidate, original, strict=True)]
    return _error_rate([text.words for text in original], hypotheses)


def word_columns(candidate: Sequence[GeneratedText], original: Sequence[GeneratedText]) -> dict[str, float]:
    if len(candidate) != len(original):
        return {"text_agreement": 0.0, "word_error": 1.0, "verified_texts": len(original)}
    changed = [(own, text) for text, own in zip(candidate, original, strict=True) if not own.allows(text)]
    for own, text in changed:  # for the log
        print(f"The original wrote {own.text!r},\nand this setting {text.text!r}.")
    columns = {
        "text_agreement": 1 - len(changed) / len(original),
        "word_error": word_error(candidate, original),
        "verified_texts": len(original),
        "verified_words": sum(len(text.text.split()) for text in original),
    }
    known = [index for index, text in enumerate(original) if text.reference]
    if known:
        references = [_spoken(str(original[index].reference)) for index in known]
        before = _error_rate(references, [_spoken(original[index].text) for index in known])
        after = _error_rate(references, [_spoken(candidate[index].text) for index in known])
        columns |= {"true_word_error": after, "true_word_error_change": after - before}
    return columns


def _error_rate(references: list[str], hypotheses: list[str]) -> float:
    import jiwer

    return float(jiwer.wer(references, hypotheses))


def _spoken(text: str) -> str:
    """Returns the words in lower case and without punctuation, in which a true text seldom agrees with a model's."""
    import jiwer

    return " ".join(jiwer.RemovePunctuation()(text.casefold()).split())
