"""Proves that `apply` and the NumPy form give what `load()` does, which is itself compared with the original."""

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from bench_runner.backends.workload import Inputs
from bench_runner.exporting import layout
from bench_runner.exporting.alignment import restore_alignment
from bench_runner.exporting.isolation import without_bench_runner
from bench_runner.exporting.observations import WORST_ERROR
from bench_runner.models.state import seed_everything
from bench_runner.verify.checks.comparing import compare_outputs
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs

Code = Mapping[str, Any]  # the names of a folder's model.py
_IN_NUMPY = """
import pickle, runpy, sys
from pathlib import Path
sys.modules["bench_runner"] = None
model, file = sys.argv[1:]
net = runpy.run_path(model)["load"](framework="numpy")
outputs = [net(*args, **kwargs) for args, kwargs in pickle.loads(Path(file).read_bytes())]
assert "torch" not in sys.modules, "It imports torch."
Path(file).write_bytes(pickle.dumps(outputs))
"""


def on_flat_tensors(method: Any) -> Callable[..., Any]:
    """Returns what `load()` gave, or a method of it, as a function of a saved call's tensors."""
    form = getattr(method, "form", None)

    def nested(*tensors: Tensor) -> Any:
        args, kwargs = form.filled(tensors) if form else (tensors, {})
        return method(*args, **kwargs)

    return nested


def applied_copy(code: Code, folder: Path) -> torch.nn.Module:
    """Returns a fresh copy of the saved module, with the export applied to the user's own object in it."""
    with without_bench_runner():
        saved: torch.nn.Module = code["storage"].read(folder / layout.ORIGINAL)
        restore_alignment(saved, folder / layout.ORIGINAL)
        code["apply"](saved)
    return saved


class OtherWays:
    """Runs a few calls in each way, and returns the largest relative error. Each raises if its way does not run."""

    def __init__(self, code: Code, folder: Path, members: Sequence[Any], calls: Sequence[Inputs]) -> None:
        """`members` are the models that `load()` gave: one, or those of a bag."""
        self._code = code
        self._folder = folder
        self._members = members
        self._calls = calls
        self._loaded_outputs: dict[tuple[int, int], tuple[RecordedOutputs, bool]] = {}

    def through_apply(self) -> float:
        saved = applied_copy(self._code, self._folder)
        errors = []
        fast_calls = 0
        for number, member in enumerate(self._members):
            for index, inputs in enumerate(self._calls):
                expected, is_fast = self._through_load(number, index)
                fast_calls += is_fast
                errors.append(_error(_recorded(saved.get_submodule(member.original.part), inputs), expected))
        counts = self._code["calls"](saved)
        if fast_calls and not counts["fast"]:
            raise RuntimeError(f"Each call went to the model's own code. {' '.join(counts['reasons'])}")
        return max(errors)

    def in_numpy(self) -> float:
        """That runs in a process without torch, and only on the calls that a program takes."""
        (member,) = self._members
        indices = [index for index in range(len(self._calls)) if self._through_load(0, index)[1]]
        calls = [_converted(member.form.filled(self._calls[index]), Tensor, Tensor.numpy) for index in indices]
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(pickle.dumps(calls))
            command = [sys.executable, "-BP", "-c", _IN_NUMPY, str(self._folder / layout.CODE["export"]), file.name]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
            if done.returncode:
                print(done.stderr)
                raise RuntimeError(done.stderr.strip().rpartition("\n")[2] or f"It exits with {done.returncode}.")
            outputs = pickle.loads(Path(file.name).read_bytes())
        errors = [0.0]
        for index, output in zip(indices, outputs, strict=True):
            recorded = RecordedOutputs()
            recorded.add_output(_converted(output, numpy.ndarray, torch.tensor), None)
            errors.append(_error(recorded, self._through_load(0, index)[0]))
        return max(errors)

    def _through_load(self, number: int, index: int) -> tuple[RecordedOutputs, bool]:
        """Returns what one member gives for one call, and whether a program computed that."""
        if (number, index) not in self._loaded_outputs:
            member = self._members[number]
            before = self._code["calls"](member)["fast"]
            recorded = _recorded(on_flat_tensors(member), self._calls[index])
            self._loaded_outputs[number, index] = (recorded, self._code["calls"](member)["fast"] > before)
        return self._loaded_outputs[number, index]


def _recorded(forward: Callable[..., Any], inputs: Inputs) -> RecordedOutputs:
    recorded = RecordedOutputs()
    seed_everything(0)
    with torch.no_grad(), without_bench_runner():
        output = forward(*(x.clone() for x in inputs))
    recorded.add_output(output, None)
    return recorded


def _error(candidate: RecordedOutputs, expected: RecordedOutputs) -> float:
    findings = compare_outputs(candidate, expected, "generic")["findings"]
    return min(WORST_ERROR, max(finding["error"] for finding in findings.values()))


def _converted(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """Returns the value as plain dicts and lists, with each array or tensor of that kind converted."""
    if isinstance(value, kind):
        return convert(value)
    if isinstance(value, dict):
        return {key: _converted(member, kind, convert) for key, member in value.items()}
    if isinstance(value, list):
        return [_converted(member, kind, convert) for member in value]
    if isinstance(value, tuple):
        return tuple(_converted(member, kind, convert) for member in value)
    return value
