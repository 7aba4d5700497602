"""Decodes a batch in CTranslate2, and returns what transformers' own loop would."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.generation import GenerateEncoderDecoderOutput

from .in_ctranslate2_models import Hypothesis, Model, check_tokens
from .in_ctranslate2_rules import Rules, cannot_honour


def padding_of(mask: Tensor | None, rows: int) -> list[int]:
    """Returns how many tokens of padding each prompt starts with."""
    if mask is None:
        return [0] * rows
    masks = mask.tolist()
    if any(row != sorted(row) for row in masks):
        raise cannot_honour("an attention_mask with padding after the start of a prompt")
    return [row.count(0) for row in masks]


class Decoding:
    """One pass of transformers' decoding loop, over prompts that are padded on the left."""

    def __init__(self, model: Model, input_ids: Tensor, padding: list[int], rules: Rules, streamer: Any) -> None:
        self._model = model
        self._input_ids = input_ids
        self._rules = rules
        self._streamer = streamer
        self._padded_prompts = [row + rules.forced_first for row in input_ids.tolist()]
        self._prompts = [row[start:] for row, start in zip(self._padded_prompts, padding, strict=True)]
        self._watched_ids = input_ids
        self._is_stopped = False

        for prompt in self._prompts:
            check_tokens(prompt, model.layout.vocabulary_size)
        self._room = rules.most_tokens
        if model.layout.most_positions:
            self._room = min(self._room, model.layout.most_positions + 1 - max(map(len, self._prompts)))
        if self._room < min(1, rules.most_tokens):
            raise self._too_long()
        self._unpenalized = [self._unpenalized_tokens(prompt) for prompt in self._prompts]

    def run(self, source: Any, config: Any) -> Any:
        """Returns the output of `generate`. `source` is what the model's `search` takes."""
        rules = self._rules
        if self._streamer is not None or rules.criteria:
            return self._run_watched(source)

        chosen = []
        for row, hypotheses in enumerate(self._search(source)):
            best = self._ranked(hypotheses)[: config.num_return_sequences]
            for hypothesis in best:
                self._check(row, hypothesis.tokens)
            chosen += best

        width = self._input_ids.shape[1]
        rows = []
        for index, hypothesis in enumerate(chosen):
            prompt = self._padded_prompts[index // config.num_return_sequences][:width]
            rows.append(prompt + self._with_forced(hypothesis.tokens))
        length = max(map(len, rows))
        rows = [row + self._filling(config, length - len(row)) for row in rows]
        sequences = torch.tensor(rows, device=self._input_ids.device)
        if not rules.returns_scores:
            return sequences
        scores = pad_sequence([hypothesis.scores for hypothesis in chosen if hypothesis.scores is not None])
        return GenerateEncoderDecoderOutput(sequences=sequences, scores=scores.to(sequences.device).unbind())

    def _search(self, source: Any) -> list[list[Hypothesis]]:
        rules = self._rules
        if not rules.most_tokens:
            if rules.beams > 1:
                raise cannot_honour("num_beams where every token is forced")
            return [[Hypothesis([])] for _ in self._prompts]
        rules = replace(rules, most_tokens=self._room, least_tokens=min(rules.least_tokens, self._room))
        return self._model.search(source, self._prompts, rules, watch=None)

    def _ranked(self, hypotheses: list[Hypothesis]) -> list[Hypothesis]:
        """Sorts by transformers' score, whose length counts the end token and the forced ones, and no prompt."""
        if self._room < self._rules.most_tokens and not all(self._has_ended(found.tokens) for found in hypotheses):
            raise self._too_long()

        def score(hypothesis: Hypothesis) -> float:
            length = len(self._with_forced(hypothesis.tokens))
            return float(hypothesis.log_probability / length**self._rules.length_penalty)

        return sorted(hypotheses, key=score, reverse=True)

    def _check(self, row: int, tokens: list[int]) -> None:
        if tokens:
            self._rules.check(self._padded_prompts[row], tokens, self._unpenalized[row])

    def _unpenalized_tokens(self, prompt: list[int]) -> set[int]:
        """Returns the tokens of the prompt that only transformers' repetition penalty counts."""
        if self._rules.repetition_penalty == 1:
            return set()
        length = self._model.unseen_length(prompt)
        tokens = set(prompt[:length]) - set(prompt[length:])
        if tokens.intersection(self._rules.ends):  # Every text that ends would be refused afterwards.
            raise cannot_honour("repetition_penalty for a prompt that starts with the end token")
        return tokens

    def _with_forced(self, tokens: list[int]) -> list[int]:
        if self._has_ended(tokens):
            return self._rules.forced_first + tokens
        return self._rules.forced_first + tokens + self._rules.forced_last

    def _has_ended(self, tokens: Sequence[int]) -> bool:
        return bool(tokens) and tokens[-1] in self._rules.ends

    def _filling(self, config: Any, length: int) -> list[int]:
        if not length:
            return []
        token = int(config._pad_token_tensor)
        if self._rules.beams > 1:  # transformers' beam search takes a padding token of 0 for none.
            token = token or self._rules.ends[0]
        return [token] * length

    def _too_long(self) -> Exception:
        return cannot_honour(f"a text of more than {self._model.layout.most_positions} tokens in this model")

    def _run_watched(self, source: Any) -> Tensor:
        """Decodes one prompt for a streamer or the user's criteria. Once they have seen a token, nothing is refused."""
        rules = self._rules
        watcher = "a streamer"
        if rules.criteria:
            watcher = f"the stopping criterion {type(rules.criteria[0]).__name__}"
        if not self._model.can_be_watched or len(self._prompts) > 1 or rules.beams > 1:
            raise cannot_honour(f"{watcher} in Whisper, in a batch or with num_beams")
        for option in rules.options_that_look_back():
            raise cannot_honour(f"{watcher} with {option}")
        if self._room < rules.most_tokens:
            raise self._too_long()
        if rules.forced_first or not rules.most_tokens:
            raise cannot_honour(f"{watcher} with forced_bos_token_id, or where every token is forced")

        [[hypothesis]] = self._model.search(source, self._prompts, rules, watch=self._watch)
        if rules.forced_last and not (self._is_stopped or self._has_ended(hypothesis.tokens)):
            self._watch(rules.forced_last[0])
        if self._streamer is not None:
            self._streamer.end()
        return self._watched_ids

    def _watch(self, token: int) -> bool:
        if self._streamer is not None and self._watched_ids is self._input_ids:
            self._streamer.put(self._input_ids.cpu())
        new = torch.tensor([token])
        self._watched_ids = torch.cat([self._watched_ids, new[None].to(self._input_ids.device)], dim=1)
        verdicts = [bool(criterion(self._watched_ids, None)) for criterion in self._rules.criteria]
        if self._streamer is not None:
            self._streamer.put(new)
        self._is_stopped = any(verdicts)
        return self._is_stopped
