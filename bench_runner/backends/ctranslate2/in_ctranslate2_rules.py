"""The rules of one call of `generate`, read from what transformers has resolved. Any other rule is refused."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
import transformers
from transformers.generation import logits_process, stopping_criteria

from bench_runner.status import NotFast

# The keys of a generation config that need no check of their own. transformers turns these into a processor, a
# criterion or an input, or they matter only in a way of decoding that is refused, or they change only the speed.
_HARMLESS_KEYS = re.compile(
    r"(max|min)_(length|new_tokens)|max_time|stop_strings|.*_token_id|(encoder_)?(repetition_penalty|no_repeat_ngram_size)"
    r"|bad_words_ids|(begin_)?suppress_tokens|sequence_bias|guidance_scale|watermarking_config|renormalize_logits"
    r"|remove_invalid_values|exponential_decay_length_penalty"
    r"|num_beams|early_stopping|length_penalty|num_return_sequences|output_.*|return_dict_in_generate"
    r"|temperature|top_[kph]|(min|typical)_p|(epsilon|eta)_cutoff|.*assistant_.*|target_lookbehind"
    r"|use_cache|cache_(implementation|config)|max_cache_len|compile_config|disable_compile|prefill_chunk_size"
    r"|_.*|transformers_version"
)
# The option behind each processor that CTranslate2 has no counterpart of
_OPTIONS = {
    "EncoderNoRepeatNGramLogitsProcessor": "encoder_no_repeat_ngram_size",
    "EncoderRepetitionPenaltyLogitsProcessor": "encoder_repetition_penalty",
    "ExponentialDecayLengthPenalty": "exponential_decay_length_penalty",
    "InfNanRemoveLogitsProcessor": "remove_invalid_values",
    "PrefixConstrainedLogitsProcessor": "prefix_allowed_tokens_fn",
    "SequenceBiasLogitsProcessor": "sequence_bias",
    "UnbatchedClassifierFreeGuidanceLogitsProcessor": "guidance_scale",
    "WatermarkLogitsProcessor": "watermarking_config",
}


def cannot_honour(option: str) -> NotFast:
    return NotFast(f"CTranslate2 cannot honour {option}")


def check_config(config: Any) -> None:
    """Raises NotFast if a resolved generation config asks for a way of decoding that CTranslate2 lacks."""
    if config.do_sample:
        raise cannot_honour("do_sample, since it would not draw from torch's seed")
    if config.cache_implementation == "quantized":
        raise cannot_honour("cache_implementation=quantized")
    for key, default in _checked_keys().items():
        value = getattr(config, key)
        if value and value != default:
            raise cannot_honour(key)


@cache
def _checked_keys() -> dict[str, Any]:
    """Returns the other keys of transformers' generation config, with their defaults."""
    config = transformers.GenerationConfig()
    defaults = config._get_default_generation_params()
    return {key: defaults.get(key) for key in vars(config) if not _HARMLESS_KEYS.fullmatch(key)}


@dataclass
class Rules:
    """What may follow a prompt. The counts of tokens leave out the forced ones."""

    most_tokens: int
    least_tokens: int = 0
    ends: list[int] = field(default_factory=list)
    forced_first: list[int] = field(default_factory=list)  # at most one
    forced_last: list[int] = field(default_factory=list)  # follows a text that has not ended by then
    banned: list[int] = field(default_factory=list)
    banned_first: list[int] = field(default_factory=list)
    banned_sequences: list[list[int]] = field(default_factory=list)
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    beams: int = 1
    length_penalty: float = 1.0
    stops_early: bool = False
    criteria: list[Any] = field(default_factory=list)  # besides the length and the end tokens
    timestamps: Any = None  # Whisper's processor
    no_speech: Any = None  # Whisper's processor, which is to be given each item's probability
    returns_scores: bool = False

    def options_that_look_back(self) -> list[str]:
        """Returns the options that depend on the prompt, which CTranslate2 may apply only in part."""
        used = {
            "repetition_penalty": self.repetition_penalty != 1,
            "no_repeat_ngram_size": self.no_repeat_ngram_size,
            "bad_words_ids": self.banned_sequences,
            "begin_suppress_tokens": self.banned_first,
        }
        return [option for option, is_used in used.items() if is_used]

    def check(self, prompt: list[int], tokens: list[int], unpenalized: set[int]) -> None:
        """Raises NotFast if CTranslate2 has picked a token that transformers would have banned or penalized.

        Its own rules see only a part of the prompt, so they ban and penalize some of the tokens that transformers'
        do. If it has picked none of the others, then each of its picks is transformers' too.
        """
        if tokens[0] in self.banned_first:
            raise cannot_honour("begin_suppress_tokens for this input")
        if tokens[-1] in self.ends and len(tokens) <= self.least_tokens:
            raise cannot_honour("min_length or min_new_tokens for this input")
        if unpenalized.intersection(tokens):
            raise cannot_honour("repetition_penalty for the start of this prompt")

        text = prompt + tokens
        size = self.no_repeat_ngram_size
        if size:
            old = ngrams(prompt, size)
            new = ngrams(text, size)[len(old) :]
            if len(set(new) - set(old)) < len(new):
                raise cannot_honour("no_repeat_ngram_size for this prompt")
        for sequence in self.banned_sequences:
            size = len(sequence)
            if tuple(sequence) in ngrams(text, size)[len(ngrams(prompt, size)) :]:
                raise cannot_honour("bad_words_ids for this prompt")


def ngrams(tokens: Sequence[int], size: int) -> list[tuple[int, ...]]:
    return [tuple(tokens[start : start + size]) for start in range(len(tokens) - size + 1)]


def read_rules(
    config: Any, processors: Iterable[Any], criteria: Iterable[Any], width: int, padding: list[int]
) -> Rules:
    """Returns the rules for prompts of `width` tokens, of which each starts with so much padding."""
    rules = Rules(
        most_tokens=config.max_length - width,
        beams=config.num_beams,
        length_penalty=config.length_penalty,
        stops_early=config.early_stopping is True,
    )
    for criterion in criteria:
        if type(criterion) is stopping_criteria.MaxLengthCriteria:
            rules.most_tokens = max(1, criterion.max_length - width)
        elif type(criterion) is stopping_criteria.EosTokenCriteria:
            rules.ends = criterion.eos_token_id.reshape(-1).tolist()
        else:
            rules.criteria.append(criterion)

    reader = _ProcessorReader(rules, width, padding)
    for processor in processors:
        reader.read(processor)
    reader.finish()
    return rules


class _ProcessorReader:
    """Adds logits processors to the rules, in the order in which transformers applies them."""

    def __init__(self, rules: Rules, width: int, padding: list[int]) -> None:
        self._rules = rules
        self._width = width
        self._padding = padding
        self._first_ban_at: int | None = None
        self._readers = {
            logits_process.MinLengthLogitsProcessor: self._min_length,
            logits_process.MinNewTokensLengthLogitsProcessor: self._min_new_tokens,
            logits_process.RepetitionPenaltyLogitsProcessor: self._repetition_penalty,
            logits_process.NoRepeatNGramLogitsProcessor: self._no_repeat_ngram,
            logits_process.NoBadWordsLogitsProcessor: self._bad_words,
            logits_process.SuppressTokensLogitsProcessor: self._suppress_tokens,
            logits_process.SuppressTokensAtBeginLogitsProcessor: self._begin_suppress_tokens,
            logits_process.ForcedBOSTokenLogitsProcessor: self._forced_bos,
            logits_process.ForcedEOSTokenLogitsProcessor: self._forced_eos,
            logits_process.WhisperTimeStampLogitsProcessor: self._timestamps,
            logits_process.WhisperNoSpeechDetection: self._no_speech,
        }

    def read(self, processor: Any) -> None:
        kind = type(processor)
        if kind is logits_process.LogitNormalization:  # It changes no greedy pick, and CTranslate2's beams do it too.
            return
        if kind not in self._readers:
            raise cannot_honour(_OPTIONS.get(kind.__name__, f"the logits processor {kind.__name__}"))
        if self._rules.timestamps:
            raise cannot_honour(f"{kind.__name__} after the rules of timestamps")
        self._readers[kind](processor)

    def finish(self) -> None:
        rules = self._rules
        if rules.most_tokens == 1 and rules.forced_last:
            rules.forced_first = []
        rules.most_tokens -= len(rules.forced_first) + len(rules.forced_last)
        rules.least_tokens = min(max(0, rules.least_tokens - len(rules.forced_first)), rules.most_tokens)
        if rules.banned_first and self._first_ban_at != self._width + len(rules.forced_first):
            raise cannot_honour("begin_suppress_tokens at another position than the first")
        if set(rules.forced_first) & set(rules.ends):
            raise cannot_honour("a forced_bos_token_id that ends the text")

    def _min_length(self, processor: Any) -> None:
        self._end_no_sooner(processor, processor.min_length)

    def _min_new_tokens(self, processor: Any) -> None:
        self._end_no_sooner(processor, processor.prompt_length_to_skip + processor.min_new_tokens)

    def _end_no_sooner(self, processor: Any, length: int) -> None:
        rules = self._rules
        if set(processor.eos_token_id.reshape(-1).tolist()) != set(rules.ends):
            raise cannot_honour("a least length for other tokens than eos_token_id")
        self._leave_forced_tokens(rules.ends)
        rules.least_tokens = max(rules.least_tokens, length - self._width)

    def _repetition_penalty(self, processor: Any) -> None:
        rules = self._rules
        if rules.beams > 1:  # transformers then penalizes log-probabilities, and CTranslate2 logits.
            raise cannot_honour("repetition_penalty with num_beams")
        if processor.penalty < 1 or rules.repetition_penalty != 1:
            raise cannot_honour("a repetition_penalty below 1, or a second one")
        ignored = processor.prompt_ignore_length  # a number, or one for each prompt
        if ignored is None:
            ignored = 0
        if torch.as_tensor(ignored).expand(len(self._padding)).tolist() != self._padding:
            raise cannot_honour("a repetition_penalty that ignores a part of the prompt, or counts its padding")
        rules.repetition_penalty = processor.penalty

    def _no_repeat_ngram(self, processor: Any) -> None:
        rules = self._rules
        if rules.forced_first or rules.forced_last:
            raise cannot_honour("a ban on n-grams that follows forced tokens")
        # No longer n-gram can repeat where no shorter one does.
        rules.no_repeat_ngram_size = min(processor.ngram_size, rules.no_repeat_ngram_size or processor.ngram_size)

    def _bad_words(self, processor: Any) -> None:
        for sequence in processor.sequence_bias:
            self._leave_forced_tokens(sequence[-1:])
            if len(sequence) == 1:
                self._rules.banned.append(int(sequence[0]))
            else:
                self._rules.banned_sequences.append(list(map(int, sequence)))

    def _suppress_tokens(self, processor: Any) -> None:
        tokens = processor.suppress_tokens.tolist()
        self._leave_forced_tokens(tokens)
        self._rules.banned += tokens

    def _begin_suppress_tokens(self, processor: Any) -> None:
        if self._first_ban_at not in (None, processor.begin_index):
            raise cannot_honour("begin_suppress_tokens at two positions")
        tokens = processor.begin_suppress_tokens.tolist()
        self._leave_forced_tokens(tokens)
        self._first_ban_at = processor.begin_index
        self._rules.banned_first += tokens

    def _leave_forced_tokens(self, banned: Sequence[int]) -> None:
        """Refuses a ban on a token that an earlier processor forces, which would leave no token at all."""
        if set(self._rules.forced_first + self._rules.forced_last).intersection(banned):
            raise cannot_honour("a ban on a forced token")

    def _forced_bos(self, processor: Any) -> None:
        if self._width == 1:
            self._rules.forced_first = [int(processor.bos_token_id)]

    def _forced_eos(self, processor: Any) -> None:
        tokens = processor.eos_token_id.reshape(-1).tolist()
        if processor.max_length != self._width + self._rules.most_tokens:
            raise cannot_honour("forced_eos_token_id at another position than the last")
        self._rules.forced_last = [min(tokens)]  # Of equal scores, the first wins.

    def _timestamps(self, processor: Any) -> None:
        if processor.begin_index != self._width or not processor._detect_timestamp_from_logprob:
            raise cannot_honour("rules of timestamps that are not Whisper's own")
        self._rules.timestamps = processor

    def _no_speech(self, processor: Any) -> None:
        self._rules.no_speech = processor
