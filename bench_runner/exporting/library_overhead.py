"""Times what a `pipeline` or `encode` does around a text model. Beside a quick call, that is a visible share."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from bench_runner.exporting import layout

_PIPELINES = {"ForSequenceClassification": "text-classification", "ForTokenClassification": "token-classification"}
_WARM_UP_CALLS = 2


class Program(NamedTuple):
    """A library's way to run the model on a request of texts."""

    name: str  # as a claim says it
    run: Callable[[list[str]], object]
    model: nn.Module  # that it calls, with the export applied


def program_around(saved: nn.Module, apply: Callable[[nn.Module], object], folder: Path, source: str) -> Program | None:
    """Returns the usual program of the saved module's kind, if it has one. `source` is the model's own folder."""
    if type(saved).__name__ == "Pooled" and find_spec("sentence_transformers"):
        from sentence_transformers import SentenceTransformer

        encoder = SentenceTransformer(source, device=str(next(saved.parameters()).device), local_files_only=True)
        apply(encoder)
        return Program("the rest of `encode`", encoder.encode, encoder)
    model: Any = getattr(saved, "inner", saved)
    task = next((task for ending, task in _PIPELINES.items() if type(model).__name__.endswith(ending)), None)
    if task is None:
        return None
    import transformers

    apply(model)
    make: Callable[..., Any] = transformers.pipeline
    pipe = make(task, model=model, tokenizer=str(folder / layout.PROCESSOR), device=model.device)
    if task == "text-classification":
        pipe = partial(pipe, truncation=True)
    return Program("the rest of a `pipeline`", lambda texts: pipe(texts, batch_size=len(texts)), model)


def overhead_of(program: Program, requests: list[list[str]], synchronize: Callable[[], None]) -> float:
    """Returns the program's time outside its model, over the time within it."""
    for texts in requests[:_WARM_UP_CALLS]:
        program.run(texts)
    clock: list[float] = []
    forward = program.model.forward

    def timed(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        output = forward(*args, **kwargs)
        synchronize()
        clock.append(time.perf_counter() - start)
        return output

    vars(program.model)["forward"] = timed  # Hooks would miss a library that calls `forward` itself.
    outside = []
    for texts in requests:
        calls_before = len(clock)
        start = time.perf_counter()
        program.run(texts)
        outside.append((time.perf_counter() - start - sum(clock[calls_before:]), len(texts)))
    return _typical_total(outside) / sum(clock)


def _typical_total(times: list[tuple[float, int]]) -> float:
    """Returns the sum of the times, each as the median of those with as many texts, so that a pause does not count."""
    return sum(statistics.median(time_s for time_s, other in times if other == count) for _, count in times)
