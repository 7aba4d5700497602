"""The options with which CTranslate2's beam search often ends at other words than transformers'.

It bans tokens before it normalizes their scores, so a beam loses nothing by what was banned in it. And it stops at a
count of finished hypotheses, which is transformers' rule only with `early_stopping`. Whisper's own bans are of unlikely
tokens and its beams end close together, so neither rule changes much there.
"""

from .in_ctranslate2_models import Layout, Whisper
from .in_ctranslate2_rules import Rules

_TIMESTAMPS = "num_beams with timestamps"
_NGRAMS = "num_beams with no_repeat_ngram_size"
_LEAST_LENGTH = "num_beams with a least length"
_BANS = "num_beams with suppressed tokens or bad words"
_LATE_STOP = "num_beams without early_stopping"
LOOSE_BEAMS = (_TIMESTAMPS, _NGRAMS, _LEAST_LENGTH, _BANS, _LATE_STOP)


def loose_beams_in(rules: Rules, layout: Layout, renormalizes: bool) -> list[str]:
    """Returns those of `LOOSE_BEAMS` that a call has. With `renormalizes`, transformers scores bans alike."""
    if rules.beams == 1:
        return []
    ends_together = layout.kind == Whisper.__name__ and rules.length_penalty == 1
    used = {_TIMESTAMPS: bool(rules.timestamps), _LATE_STOP: not (rules.stops_early or ends_together)}
    if not renormalizes:
        other_bans = set(rules.banned) - set(layout.banned) or set(rules.banned_first) - set(layout.banned_first)
        used[_NGRAMS] = bool(rules.no_repeat_ngram_size)
        used[_LEAST_LENGTH] = bool(rules.least_tokens)
        used[_BANS] = bool(other_bans or rules.banned_sequences)
    return [name for name, is_used in used.items() if is_used]
