"""What stands in the way of taking a module whole."""

from contextlib import suppress

import torch

from bench_runner.backends.partial.other_inputs import like_example, spread_calls
from bench_runner.backends.partial.part import WholeModel
from bench_runner.backends.program import Program
from bench_runner.core.machine_faults import OUT_OF_MEMORY, machine_fault
from bench_runner.status import DataDependentBranch, DataError, Unsupported

_OTHER_INPUTS = 8
_REAL_CALLS = 20
_MOST_OTHER_BRANCHES = 0.2  # of the calls of many sizes, which then run in eager PyTorch
_LEAST_COVERED = 0.2  # of those calls. Routing makes up for less with no more than a few further programs.


def lies_in_the_model(error: Exception) -> bool:
    """Whether a build failed for something in the module's code, so that a submodule may do without it.

    A mode that refuses the setting itself, such as a type that the device lacks, raises Unsupported from nothing.
    """
    if isinstance(error, MemoryError | torch.OutOfMemoryError | OSError | ImportError | DataError):
        return False
    text = f"{error} {error.__cause__}"
    if OUT_OF_MEMORY.search(text) or machine_fault(text):
        return False
    return isinstance(error, DataDependentBranch) or not isinstance(error, Unsupported) or bool(error.__cause__)


def describe(error: Exception) -> str:
    text = " ".join(str(error).strip().split("\n\n")[0].split())[:400].rstrip(".")
    if isinstance(error, Unsupported):
        return f"{text}."
    return f"{type(error).__name__}: {text}."


def too_few_sizes(model: WholeModel, program: Program) -> str | None:
    """Returns a sentence if the program holds for few of the calls, as where Python loops over a sequence."""
    shapes = program.shapes
    calls = model.workload.calls
    if shapes and sum(shapes.covers(call.shapes) for call in calls) < _LEAST_COVERED * len(calls):
        return f"Its graph holds only for the shapes {shapes.describe()}."
    return None


def other_branch(model: WholeModel, program: Program) -> str | None:
    """Returns a sentence if ordinary inputs take another branch than the program holds. It calls the program."""
    workload = model.workload
    shapes = program.shapes or workload.shapes
    inputs = [call.tensors for call in spread_calls(workload, _REAL_CALLS) if shapes.covers(call.shapes)]
    allowed = _MOST_OTHER_BRANCHES * len(inputs)
    if workload.shapes.is_fixed:  # Then the check refuses a program that any of its inputs leaves.
        inputs += like_example(workload.example.tensors, model.mode.context, _OTHER_INPUTS)
        allowed = 0
    count = 0
    with model.left_as_it_is():
        for tensors in inputs:
            with suppress(AssertionError, RuntimeError):  # The model or a guard refuses these values.
                try:
                    program(*(x.clone() for x in tensors))
                except DataDependentBranch as branch:
                    count += 1
                    if count > allowed:
                        return describe(branch)
    return None
