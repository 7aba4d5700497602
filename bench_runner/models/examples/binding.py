"""Fits a model to its example, once the sizes are known."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from bench_runner.models.examples.passing import Passing, as_single_argument, passing_for
from bench_runner.models.examples.sampler import InputSampler
from bench_runner.models.examples.source import InputRequest
from bench_runner.models.model import Model
from bench_runner.portable.arguments import function_of


def with_example(model: Model, request: InputRequest, is_for_own_step: bool) -> Model:
    """The model with a sampler of its example, and wrapped so that it takes the example as flat tensors."""
    assert model.example is not None
    choose_passing: Callable[[Any], Passing] = _whole
    if not is_for_own_step:
        choose_passing = partial(passing_for, function_of(model.module, model.method))
    sampler = InputSampler(model.example, request, choose_passing)
    adapter = partial(model.caller_for(request.use), form=sampler.form, method=model.method)
    return replace(model, module=adapter(model.module), inputs=sampler.specs, sampler=sampler, adapter=adapter)


def _whole(example: Any) -> Passing:
    """The user's own training step takes the example as one argument, whatever it holds."""
    return as_single_argument
