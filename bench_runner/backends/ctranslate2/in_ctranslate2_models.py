"""CTranslate2's three kinds of model, behind one interface in token ids. A token's name is its id in decimal."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import ctranslate2
import numpy
import torch
from torch import Tensor

from .in_ctranslate2_rules import Rules, cannot_honour, ngrams

Watch = Callable[[int], bool]  # takes each new token, and says whether to stop
_SHORT_PROMPT = 32  # tokens, which cost little even one at a time
_NEXT_TO_NOTHING = 1e-12


@dataclass(frozen=True)
class Layout:
    """What the conversion has fixed, and calls must agree with."""

    kind: str  # the name of its class in this module
    vocabulary_size: int
    source_vocabulary_size: int = 0
    most_positions: int | None = None  # up to which CTranslate2 computes what transformers does
    unplaced_token: int | None = None  # one that takes no position in transformers
    # Whisper's
    frames: int = 0
    start: int = 0
    end: int = 0
    no_timestamps: int | None = None
    languages: Sequence[int] = ()
    banned_first: Sequence[int] = ()


@dataclass
class Hypothesis:
    tokens: list[int]  # the new ones, with the end token
    log_probability: float = 0.0  # in beam search
    scores: Tensor | None = None  # for each of the tokens, if the rules ask for them


class Model:
    """A loaded model. `source` is the encoder's input, by keyword."""

    runtime_class: ClassVar[Any]
    can_be_watched = True
    patience = 1.5  # the hypotheses that beam search waits for, as a multiple of the beams

    def __init__(self, runtime: Any, layout: Layout) -> None:
        self.runtime = runtime
        self.layout = layout

    def unseen_length(self, prompt: list[int]) -> int:
        """Returns how many of the prompt's first tokens CTranslate2's repetition penalty does not count."""
        return 1

    def search(
        self, source: Any, prompts: list[list[int]], rules: Rules, watch: Watch | None
    ) -> list[list[Hypothesis]]:
        """Returns the finished hypotheses of each prompt. It applies no forced token."""
        raise NotImplementedError

    def logits_along(self, source: Any, prompts: list[list[int]], tokens: list[list[int]]) -> Tensor:
        raise NotImplementedError

    def _logits(self, steps: Sequence[Any]) -> Tensor:
        """Returns the logits of some steps in fp32 on the CPU, without the padding that a GPU adds to them."""
        views = [step.to(ctranslate2.DataType.float32).to_device(ctranslate2.Device.cpu) for step in steps]
        logits = numpy.stack([numpy.asarray(view).reshape(-1) for view in views])
        return torch.from_numpy(logits[:, : self.layout.vocabulary_size])

    def _search_options(self, rules: Rules) -> dict[str, Any]:
        options: dict[str, Any] = {
            "beam_size": rules.beams,
            "repetition_penalty": rules.repetition_penalty,
            "no_repeat_ngram_size": rules.no_repeat_ngram_size,
        }
        if rules.beams == 1:
            return options
        # CTranslate2 stops at a count of finished hypotheses. With no length penalty, it also waits for the best beam.
        if rules.stops_early:
            count = rules.beams
            options["length_penalty"] = rules.length_penalty or _NEXT_TO_NOTHING
        else:  # transformers goes on while a running beam may still beat a finished one.
            count = math.ceil(rules.beams * self.patience)
            options["length_penalty"] = 0.0
        return options | {"num_hypotheses": count, "patience": count / rules.beams, "return_scores": True}

    def _text_options(self, rules: Rules) -> dict[str, Any]:
        """Returns the options that a generator and a translator share."""
        size = self.layout.vocabulary_size
        banned = [[token] for token in rules.banned if 0 <= token < size] + rules.banned_sequences
        if not all(token < size for sequence in banned for token in sequence):
            raise cannot_honour("bad_words_ids beyond the vocabulary")
        options = self._search_options(rules)
        options["suppress_sequences"] = [_names(sequence) for sequence in banned]
        options["end_token"] = [token for token in rules.ends if 0 <= token < size] or None
        options["return_end_token"] = True
        return options


class Generator(Model):
    """A model with only a decoder."""

    runtime_class = ctranslate2.Generator

    def search(
        self, source: Any, prompts: list[list[int]], rules: Rules, watch: Watch | None
    ) -> list[list[Hypothesis]]:
        options = self._text_options(rules)
        if rules.repetition_penalty != 1 or rules.no_repeat_ngram_size or rules.banned_sequences:
            return [self._search_with_context(prompt, rules, options) for prompt in prompts]

        found = {}
        for rows in _rows_of_like_length(prompts, spread=rules.most_tokens):
            results = self.runtime.generate_batch(
                [_names(prompts[row]) for row in rows],
                include_prompt_in_result=False,
                max_length=rules.most_tokens,
                min_length=_least_length(rules, options, forced=0),
                callback=_callback(watch, forced=0),
                **options,
            )
            for row, result in zip(rows, results, strict=True):
                found[row] = _hypotheses(result.sequences_ids, result.scores, options, forced=0)
        return [found[row] for row in range(len(prompts))]

    def _search_with_context(self, prompt: list[int], rules: Rules, options: dict[str, Any]) -> list[Hypothesis]:
        """CTranslate2's rules see only what it has decoded, so the end of the prompt is forced a token at a time."""
        context = max([rules.no_repeat_ngram_size, *map(len, rules.banned_sequences)]) - 1
        if rules.repetition_penalty != 1:
            context = len(prompt)
        context = min(context, len(prompt) - 1)
        if context > max(rules.most_tokens, rules.no_repeat_ngram_size, _SHORT_PROMPT):
            raise cannot_honour("repetition_penalty quickly for a prompt that is longer than the answer")

        banned = options["suppress_sequences"]
        if rules.no_repeat_ngram_size:
            banned = banned + [_names(ngram) for ngram in set(ngrams(prompt, rules.no_repeat_ngram_size))]
        [result] = self.runtime.generate_batch(
            [_names(prompt[-context - 1 :])],
            static_prompt=_names(prompt[: -context - 1]),
            cache_static_prompt=False,
            max_length=context + rules.most_tokens,
            min_length=_least_length(rules, options, forced=context),
            **options | {"suppress_sequences": banned},
        )
        return _hypotheses([tokens[1:] for tokens in result.sequences_ids], result.scores, options, forced=context)

    def logits_along(self, source: Any, prompts: list[list[int]], tokens: list[list[int]]) -> Tensor:
        logits = []
        for prompt, forced in zip(prompts, tokens, strict=True):
            [result] = self.runtime.generate_batch(
                [_names(prompt[-1:] + forced[:-1])],
                static_prompt=_names(prompt[:-1]),
                cache_static_prompt=False,
                max_length=len(forced),
                return_logits_vocab=True,
            )
            logits.append(self._logits(result.logits[0]))
        return torch.stack(logits)


def _rows_of_like_length(prompts: list[list[int]], spread: int) -> Iterator[list[int]]:
    """Yields batches of rows. CTranslate2 reads what lies beyond a batch's shortest prompt a token at a time.

    A prompt of one token joins no longer ones, since CTranslate2 would then count their tokens as new.
    """
    rows: list[int] = []
    longest = 0
    for row in sorted(range(len(prompts)), key=lambda row: len(prompts[row])):
        length = len(prompts[row])
        if length > longest:
            if rows:
                yield rows
            rows = []
            longest = 1 if length == 1 else length + spread
        rows.append(row)
    yield rows


class Translator(Model):
    """An encoder-decoder of text."""

    runtime_class = ctranslate2.Translator

    def search(
        self, source: Any, prompts: list[list[int]], rules: Rules, watch: Watch | None
    ) -> list[list[Hypothesis]]:
        options = self._text_options(rules)
        forced = len(prompts[0]) - 1
        results = self.runtime.translate_batch(
            self._sources(source),
            [_names(prompt) for prompt in prompts],
            max_input_length=0,
            max_decoding_length=forced + rules.most_tokens,
            min_decoding_length=_least_length(rules, options, forced),
            callback=_callback(watch, forced),
            **options,
        )
        found = []
        for result in results:
            sequences = [list(map(int, names)) for names in result.hypotheses]
            found.append(_hypotheses(sequences, result.scores, options, forced))
        return found

    def logits_along(self, source: Any, prompts: list[list[int]], tokens: list[list[int]]) -> Tensor:
        results = self.runtime.translate_batch(
            self._sources(source),
            [_names(prompt + forced[:-1]) for prompt, forced in zip(prompts, tokens, strict=True)],
            beam_size=1,
            max_input_length=0,
            max_decoding_length=len(prompts[0]) - 1 + len(tokens[0]),
            min_decoding_length=0,
            return_logits_vocab=True,
        )
        return torch.stack([self._logits(result.logits[0][-len(tokens[0]) :]) for result in results])

    def _sources(self, source: Any) -> list[list[str]]:
        layout = self.layout
        if "input_ids" not in source:
            raise cannot_honour("inputs_embeds")
        rows = source["input_ids"].tolist()
        if source.get("attention_mask") is not None:
            masks = source["attention_mask"].tolist()
            if any(mask != sorted(mask, reverse=True) for mask in masks):
                raise cannot_honour("an attention_mask with padding before the end of the encoder's input")
            rows = [row[: mask.count(1)] for row, mask in zip(rows, masks, strict=True)]
        for row in rows:
            check_tokens(row, layout.source_vocabulary_size)
            if layout.most_positions and len(row) > layout.most_positions:
                raise cannot_honour(f"an input of more than {layout.most_positions} tokens")
            if layout.unplaced_token in row:
                raise cannot_honour("padding without an attention_mask")
        return [_names(row) for row in rows]


class Whisper(Model):
    """Whisper. Its `source` holds what `encode` returned."""

    runtime_class = ctranslate2.models.Whisper
    can_be_watched = False
    patience = 2.0  # Its beams end within a few tokens of each other, so waiting costs little.

    def encode(self, features: Tensor) -> Any:
        frames = self.layout.frames
        if features.shape[1:] != (self.runtime.n_mels, frames):
            raise cannot_honour(f"input_features of the shape {tuple(features.shape)}")
        array = features.detach().to("cpu", torch.float32).contiguous().numpy()
        return self.runtime.encode(ctranslate2.StorageView.from_array(array))

    def detect_language(self, encoded: Any, languages: set[int]) -> list[int]:
        if not languages or not languages.issubset(self.layout.languages):
            raise cannot_honour("a lang_to_id with other tokens than those that it was converted with")
        rankings = [[int(name) for name, _ in ranking] for ranking in self.runtime.detect_language(encoded)]
        return [next(token for token in ranking if token in languages) for ranking in rankings]

    def unseen_length(self, prompt: list[int]) -> int:
        """Returns the length up to the last task token. CTranslate2 forces any text after that."""
        layout = self.layout
        if layout.no_timestamps is None:
            if prompt[0] != layout.start or layout.end in prompt[1:]:
                raise cannot_honour("prompt_ids for a Whisper whose generation config has no no_timestamps_token_id")
            return 1
        if layout.start not in prompt:
            raise cannot_honour("decoder_input_ids without the start of a transcript")
        length = prompt.index(layout.start)
        while length < len(prompt) and layout.start <= prompt[length] <= layout.no_timestamps:
            length += 1
        return length

    def search(
        self, source: Any, prompts: list[list[int]], rules: Rules, watch: Watch | None
    ) -> list[list[Hypothesis]]:
        layout = self.layout
        self._check(prompts, rules)
        banned = [token for token in rules.banned if 0 <= token < layout.vocabulary_size]
        if rules.least_tokens == rules.most_tokens:
            banned.append(layout.end)
        options = self._search_options(rules)
        first_timestamp = rules.timestamps and rules.timestamps.max_initial_timestamp_index
        results = self._generate(
            source,
            prompts,
            rules.most_tokens,
            suppress_tokens=banned,
            suppress_blank=set(rules.banned_first).issuperset(layout.banned_first),
            max_initial_timestamp_index=layout.vocabulary_size if first_timestamp is None else first_timestamp,
            return_no_speech_prob=bool(rules.no_speech),
            return_logits_vocab=rules.returns_scores,
            **options,
        )
        if rules.no_speech:
            rules.no_speech._no_speech_prob = torch.tensor([result.no_speech_prob for result in results])

        forced = len(prompts[0]) - self.unseen_length(prompts[0])
        found = [_hypotheses(result.sequences_ids, result.scores, options, forced) for result in results]
        for result, hypotheses in zip(results, found, strict=True):
            for hypothesis in hypotheses:
                if len(hypothesis.tokens) < rules.most_tokens:
                    hypothesis.tokens.append(layout.end)
            if rules.returns_scores:
                scores = self._logits(result.logits[0][forced:])
                hypotheses[0].scores = scores.masked_fill_(scores == torch.finfo().min, -torch.inf)
        return found

    def _check(self, prompts: list[list[int]], rules: Rules) -> None:
        layout = self.layout
        if rules.ends != [layout.end]:
            raise cannot_honour("another eos_token_id than the one that Whisper was converted with")
        if rules.banned_sequences:
            raise cannot_honour("bad_words_ids of several tokens in Whisper")
        if rules.returns_scores and not self._gives_same_scores(rules):
            raise cannot_honour(
                "logprob_threshold with num_beams, a least length, or rules that Whisper's config lacks"
            )
        if rules.no_speech and layout.no_timestamps is None:
            raise cannot_honour("no_speech_threshold for a Whisper that was converted without no_timestamps_token_id")
        if layout.no_timestamps is None and not rules.timestamps:
            return
        for prompt in prompts:
            length = self.unseen_length(prompt)
            # CTranslate2 applies the rules of timestamps unless the last task token says not to.
            has_timestamps = layout.no_timestamps not in (None, prompt[length - 1])
            if has_timestamps != bool(rules.timestamps) or (has_timestamps and length < len(prompt)):
                raise cannot_honour("these decoder_input_ids with this return_timestamps")
            if not rules.timestamps:
                continue
            if rules.timestamps.no_timestamps_token_id != layout.no_timestamps:
                raise cannot_honour("another no_timestamps_token_id than the one that Whisper was converted with")
            repeats = rules.repetition_penalty != 1 or rules.no_repeat_ngram_size
            if repeats and max(prompt) >= rules.timestamps.timestamp_begin:
                raise cannot_honour("repetition_penalty or no_repeat_ngram_size after a prompt with timestamps")

    def _gives_same_scores(self, rules: Rules) -> bool:
        """Whether it applies all of these rules itself, and does not leave some to the check of its picks."""
        if rules.beams > 1 or rules.least_tokens or rules.forced_first or rules.forced_last:
            return False
        if rules.repetition_penalty != 1 or rules.no_repeat_ngram_size:
            return False
        return not rules.banned_first or set(rules.banned_first) == set(self.layout.banned_first)

    def logits_along(self, source: Any, prompts: list[list[int]], tokens: list[list[int]]) -> Tensor:
        results = self._generate(
            source,
            [prompt + forced[:-1] for prompt, forced in zip(prompts, tokens, strict=True)],
            most_tokens=1,
            beam_size=1,
            suppress_tokens=[],
            suppress_blank=False,
            return_logits_vocab=True,
        )
        return torch.stack([self._logits(result.logits[0]) for result in results])

    def _generate(self, encoded: Any, prompts: list[list[int]], most_tokens: int, **options: Any) -> Any:
        layout = self.layout
        lengths = {self.unseen_length(prompt) for prompt in prompts}
        if len(lengths) > 1 or len({prompt.index(layout.start) for prompt in prompts}) > 1:
            raise cannot_honour("a batch of decoder_input_ids whose task tokens lie at different positions")
        read_at_once = lengths.pop() - 1
        steps = len(prompts[0]) - 1 - read_at_once + most_tokens
        if layout.no_timestamps is None:  # The conversion has given the end token the start's embedding.
            prompts = [[layout.end, *prompt[1:]] for prompt in prompts]
        # CTranslate2 takes at most half of `max_length` in steps.
        return self.runtime.generate(encoded, prompts, max_length=steps + max(steps, read_at_once), **options)


KINDS = {kind.__name__: kind for kind in (Generator, Translator, Whisper)}


def check_tokens(tokens: list[int], vocabulary_size: int) -> None:
    """Refuses what transformers raises an error for. CTranslate2 would read an unknown token in its place."""
    if not tokens or min(tokens) < 0 or max(tokens) >= vocabulary_size:
        raise cannot_honour("an empty input, or a token beyond the vocabulary")


def _hypotheses(
    sequences: list[list[int]], scores: list[float], options: dict[str, Any], forced: int
) -> list[Hypothesis]:
    """Returns what follows the forced tokens, and undoes CTranslate2's length penalty, which counts those."""
    if not options.get("return_scores"):
        return [Hypothesis(sequences[0][forced:])]
    return [
        Hypothesis(tokens[forced:], score * max(1, len(tokens)) ** options["length_penalty"])
        for tokens, score in zip(sequences, scores, strict=True)
    ]


def _least_length(rules: Rules, options: dict[str, Any], forced: int) -> int:
    if not options["end_token"]:  # CTranslate2 would ban a token beyond its logits.
        return 0
    return forced + rules.least_tokens


def _callback(watch: Watch | None, forced: int) -> Callable[[Any], bool] | None:
    if watch is None:
        return None
    return lambda step: step.step >= forced and watch(step.token_id)


def _names(tokens: Sequence[int]) -> list[str]:
    return list(map(str, tokens))
