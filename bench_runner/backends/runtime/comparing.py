"""Compares a model that a runtime has loaded with eager PyTorch, and finds the calls that make it differ."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress

from bench_runner.backends.graph.cached import CachedGraph
from bench_runner.backends.graph.cutting import Cut
from bench_runner.backends.program import Forward
from bench_runner.backends.routing.trials import error_between, outputs_if_taken, outputs_of
from bench_runner.backends.runtime.runtime import Runtime
from bench_runner.backends.runtime.wrong_calls import NO_VERDICT, WrongCalls
from bench_runner.backends.workload import Call
from bench_runner.models.state import random_state_kept, state_kept
from bench_runner.verify.checks.awkward_inputs import awkward_inputs
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs

# Half of what the check allows, since that has other inputs.
_LIMIT = 5e-5
_LIMIT_IN_TF32 = 2.5e-3
_SMALL_CALL = 2**14  # values. Up to that size, a few more calls cost less than the export did.
_LOUDNESS = 100.0
_MOST_ROUNDS = 4


def find_wrong_calls(
    runtime: Runtime, export: CachedGraph, cut: Callable[[list[str]], Cut], load: Callable[[list[str]], Forward]
) -> list[str]:
    """Returns the names of the calls that must stay in torch for the results to be right.

    `cut` and `load` take such names. `load` returns the forward pass in the runtime, in the model's first state.
    If all is right, this costs one call of each side, and a few more for a small input.
    """
    limit = _LIMIT_IN_TF32 if runtime.allows_tf32 else _LIMIT
    example = Call(export.inputs)
    calls = [example]
    if example.size <= _SMALL_CALL:
        calls += map(Call, awkward_inputs(example.tensors, _LOUDNESS).values())

    wrong: list[str] = []
    usual = None
    for call in calls:
        with state_kept(export.module):
            expected = outputs_if_taken(export.module, call)
        if expected is None:
            continue
        usual = usual or expected
        suspects = list(wrong)
        errors = [_error_of(load(suspects), call, expected, usual)]
        while errors[-1] > limit and len(errors) <= _MOST_ROUNDS:
            found = _located(WrongCalls(runtime, limit), cut(suspects), call)
            if set(found) <= set(suspects):
                break
            suspects += found
            errors.append(_error_of(load(suspects), call, expected, usual))
        if errors[-1] < errors[0] / 2:
            wrong = suspects
        elif call is example and math.isinf(errors[0]):
            outputs_of(load(wrong), call)  # If the program refuses its own example, it is of no use.
    return wrong


def _error_of(forward: Forward, call: Call, expected: RecordedOutputs, usual: RecordedOutputs) -> float:
    try:
        return error_between(outputs_of(forward, call), expected, usual)
    except NO_VERDICT:
        raise
    except Exception:
        return math.inf


def _located(wrong_calls: WrongCalls, cut: Cut, call: Call) -> Sequence[str]:
    """Returns no calls if a guard refuses the input in torch too."""
    with random_state_kept(), suppress(RuntimeError, AssertionError, IndexError):
        return wrong_calls.locate(cut, call.tensors)
    return []
