"""The options with which CTranslate2's beam search can end at other words than transformers'.

It bans tokens before it normalizes their scores, so a beam loses nothing by what was banned in it. And it stops at a
count of finished hypotheses, which is transformers' rule only with `early_stopping`.
"""

from .in_ctranslate2_rules import Rules

_TIMESTAMPS = "num_beams with timestamps"
_NGRAMS = "num_beams with no_repeat_ngram_size"
_LEAST_LENGTH = "num_beams with a least length"
_BANS = "num_beams with suppressed tokens or bad words"
_LATE_STOP = "num_beams without early_stopping"
LOOSE_BEAMS = (_TIMESTAMPS, _NGRAMS, _LEAST_LENGTH, _BANS, _LATE_STOP)


def loose_beams_in(rules: Rules, renormalizes: bool) -> list[str]:
    """Returns those of `LOOSE_BEAMS` that a call has. With `renormalizes`, transformers scores bans alike."""
    if rules.beams == 1:
        return []
    used = {_TIMESTAMPS: bool(rules.timestamps)}
    if not renormalizes:
        used[_NGRAMS] = bool(rules.no_repeat_ngram_size)
        used[_LEAST_LENGTH] = bool(rules.least_tokens)
        used[_BANS] = bool(rules.banned or rules.banned_first or rules.banned_sequences)
    used[_LATE_STOP] = not rules.stops_early
    return [name for name, is_used in used.items() if is_used]
