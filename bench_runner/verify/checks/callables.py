"""Compares two callables within one process, by the same measures as a check across processes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from bench_runner.verify.checks.comparing import compare_outputs
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs

_ROUNDING = 1e-3  # the relative error up to which two results count as the same


def record_calls(
    forward: Callable[..., Any], samples: Iterable[Sequence[Tensor]], output_key: str | int | None = None
) -> RecordedOutputs:
    """Returns what `forward` gives for each sample. It is called on copies, since it may write to its inputs."""
    recorded = RecordedOutputs()
    for inputs in samples:
        copies = [x.clone() for x in inputs]
        recorded.add_output(forward(*copies), output_key, inputs)
    return recorded


def are_close(candidate: RecordedOutputs, reference: RecordedOutputs) -> bool:
    """Whether all outputs are the same but for rounding. Raises ValueError if the reference has NaN or no numbers."""
    findings = compare_outputs(candidate, reference, "generic")["findings"]
    return all(finding["error"] <= _ROUNDING for finding in findings.values())


def agree(candidate: Callable[..., Any], reference: Callable[..., Any], inputs: Sequence[Tensor]) -> bool:
    """Whether two callables give close outputs for one input and one seed."""
    recorded = []
    for forward in (candidate, reference):
        torch.manual_seed(0)
        recorded.append(record_calls(forward, [inputs]))
    return are_close(*recorded)
