"""Fits a model to its example, once the sizes are known."""

from dataclasses import replace
from functools import partial

from bench_runner.models.examples.draws import InputSampler
from bench_runner.models.examples.passing import as_one, passing_for
from bench_runner.models.examples.source import InputRequest
from bench_runner.models.model import Model
from bench_runner.portable.arguments import function_of


def with_example(model: Model, asked: InputRequest, is_for_own_step: bool) -> Model:
    """The user's own step takes the example whole."""
    assert model.example is not None
    passing = (lambda _: as_one) if is_for_own_step else partial(passing_for, function_of(model.module, model.method))
    draws = InputSampler(model.example, asked, passing)
    adapter = partial(model.caller, form=draws.form, method=model.method)
    return replace(model, module=adapter(model.module), inputs=draws.specs, draws=draws, adapter=adapter)
