"""Reads what `generate` returned as texts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from bench_runner.benchmarks.generation.forced import prompt_length
from bench_runner.portable.arguments import Arguments
from bench_runner.portable.generating import option_of
from bench_runner.verify.checks.words import END, GeneratedText, Ties

_TIE = 1e-5  # Two scores this near, as a share of the largest, are the same to fp32's rounding.


def _end_tokens(model: Any, call: Arguments) -> set[int]:
    """Returns the tokens that end a text, or pad it."""
    tokens: set[int] = set()
    for name in ("eos_token_id", "pad_token_id"):
        value = option_of(model, call, name)
        if isinstance(value, Tensor):
            value = value.tolist()
        if isinstance(value, int):
            value = [value]
        tokens.update(value or ())
    return tokens


def new_tokens_of(model: Any, call: Arguments, output: Any) -> list[list[int]]:
    """Returns each sequence of the output without its prompt, its end and its padding."""
    sequences = output if isinstance(output, Tensor) else output["sequences"]
    start = prompt_length(model, call)
    if model.config.model_type == "whisper":  # which leaves its start out by itself
        start = 0
    ends = _end_tokens(model, call)
    rows: list[list[int]] = sequences[:, start:].tolist()
    for row in rows:
        while row and row[-1] in ends:
            row.pop()
    return rows


def texts_of(
    rows: list[list[int]], tokenizer: Any, references: Sequence[str | None] = (), ties: Ties = frozenset()
) -> list[GeneratedText]:
    """Returns a call's texts. With no tokenizer, each token counts as a word."""
    texts = []
    for index, tokens in enumerate(rows):
        text = " ".join(map(str, tokens))
        reference = None
        if tokenizer is not None:
            text = tokenizer.decode(tokens, skip_special_tokens=True)
            if references:  # An item may have several sequences.
                reference = references[index * len(references) // len(rows)]
        texts.append(GeneratedText(tuple(tokens), text, reference, ties))
    return texts


@contextmanager
def noting_ties(model: Any, call: Arguments) -> Iterator[set[frozenset[int]]]:
    """Yields a set that gets each pair of tokens between which the model's own code could not decide."""
    ties: set[frozenset[int]] = set()
    ends = _end_tokens(model, call)

    def see(layer: nn.Module, inputs: Any, logits: Tensor) -> None:
        last = logits[:, -1]
        scores, tokens = last.topk(2)
        is_tie = scores[:, 0] - scores[:, 1] <= _TIE * last.abs().amax(1)
        for pair in tokens[is_tie].tolist():
            ties.add(frozenset(END if token in ends else token for token in pair))

    head = model.get_output_embeddings()
    if head is None:
        yield ties
        return
    with head.register_forward_hook(see):
        yield ties
