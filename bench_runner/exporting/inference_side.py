"""One side of an exported model for inference, as a benchmark."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bench_runner.backends.workload import Inputs
from bench_runner.benchmarks.benchmark import Setup
from bench_runner.benchmarks.timed_calls import TimedCalls
from bench_runner.exporting import layout
from bench_runner.exporting.alignment import restore_alignment
from bench_runner.exporting.isolation import without_bench_runner
from bench_runner.exporting.library_overhead import overhead_of, program_around
from bench_runner.exporting.observations import APPLY, NUMPY, OTHER_SIZE, SYNTHETIC, WORST_ERROR, Library, Observations
from bench_runner.exporting.other_ways import OtherWays, applied_copy, on_flat_tensors
from bench_runner.exporting.range_calls import try_ranges
from bench_runner.exporting.ranges import read_ranges
from bench_runner.exporting.reading import SavedCall
from bench_runner.exporting.replay_samples import MIX, ranked_by_size, size_of_call, some_of
from bench_runner.exporting.side import ExportedWork
from bench_runner.exporting.synthetic_samples import drawn
from bench_runner.models.state import seed_everything
from bench_runner.protocol import ExportSide
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs

_GLANCED_CALLS = 6
_QUICK_CALL_S = 0.04  # on average. Beside longer calls, a library's own Python is within the claim's noise.


class ExportedInference(ExportedWork):
    """Timed: one call, or one `separate`. The baseline's call is the bare module's.

    Verified: the claim's calls, and then calls of other sizes, at the edges of each range and beyond them.
    """

    def __init__(self, setup: Setup, side: ExportSide) -> None:
        super().__init__(setup, side)
        self.load()
        torch.set_grad_enabled(self.side == "export")
        self._members = [self.loaded]
        if hasattr(self.loaded, "separate"):
            self._members = [passes.run for passes in self.loaded.models]
        self._request = side
        self._observations = Observations()
        self._report = setup.report
        self.may_refuse = True
        if self.verifying:
            with without_bench_runner():
                originals = nn.ModuleList(member.original.module for member in self._members)
            self._observations.library = _library_of(originals[0])
            if self.side == "reference":
                self.verifying(originals)
                self.eager_module = originals
        method, _ = self.claim[0]
        self._forward = self._method(method)
        if self.side == "baseline" and not method:
            self._forward = self._members[0].original.module

    def step(self) -> None:
        self._forward(*self.inputs)

    def awkward_inputs(self, is_rounded: bool) -> dict[str, tuple[Tensor, ...]]:
        for method, arguments in (*self.claim, *self.saved["other sizes"]):
            if not method:
                return self.awkward_forms_of(self.copied(arguments), is_rounded)
        return {}

    def record_call(self, call: int, record: RecordedOutputs, reseed: Callable[[], None]) -> None:
        index = 0 if self._awkward else call - 1
        method = None if self._awkward else self.claim[index][0]
        with without_bench_runner():
            output = self._method(method)(*self.inputs_of(index))
        if method:
            record.add_output(output[None], None)
        else:
            record.add_output(output, self.saved["output_key"], self.inputs_of(index))
        if call == 1:
            runners = [getattr(member, "runner", member) for member in self._members]
            self._observations.takes_input = not any(getattr(runner, "unproven_calls", 0) for runner in runners)

    def record(self, seed: int) -> RecordedOutputs:
        """Also makes the further calls. Each is compared by itself, as an awkward input is."""
        record = super().record(seed)
        calls = [inputs for method, inputs in self.claim if not method]
        further = {f"{OTHER_SIZE}, {_shapes_of(call[1])}": call for call in self.saved["other sizes"]}
        if self._request.get("adds_own_samples"):
            further |= {f"{SYNTHETIC} {index + 1}": call for index, call in enumerate(self.read_samples(None)["claim"])}
        for name, call in further.items():
            self._record_further(name, call, record)
        if self.side == "export":
            few = [*map(self.copied, self._typical_calls(calls)), *self._try_ranges(calls)]
            self._try_other_ways(few)
            if self.saved.get("texts") and APPLY in self._observations.errors and self._has_quick_calls():
                self._time_library(**self.saved["texts"])
            self._observations.save(Path(self._request["notes"]))
        return record

    def _try_ranges(self, calls: list[Inputs]) -> list[Inputs]:
        """Notes the errors at the edges of each range and beyond them. Returns the quickest of those calls."""
        ranges = read_ranges(self.folder)
        if not ranges:
            return []
        with without_bench_runner():
            original = self.code["storage"].read(self.folder / layout.ORIGINAL)

        def export(*inputs: Tensor) -> Any:
            with without_bench_runner():
                return self._method(None)(*inputs)

        trials = list(try_ranges(export, original, list(map(self.copied, calls)), ranges, self._report))
        for trial in trials:
            self._observations.range_errors[trial.name] = min(trial.error, WORST_ERROR)
            if trial.failure:
                self._observations.failures[trial.name] = _first_line(trial.failure)
        return [trial.inputs for trial in trials if trial.is_smallest]

    def _record_further(self, name: str, call: SavedCall, record: RecordedOutputs) -> None:
        """Adds one call. If the export raises, its outputs are missing. If the reference does, it is not compared."""
        method, arguments = call
        recorded = RecordedOutputs()
        self._report(name)
        seed_everything(self.config.seed)
        try:
            with without_bench_runner():
                output = self._method(method)(*self.copied(arguments))
            recorded.add_output(output, None)
        except (MemoryError, torch.OutOfMemoryError, ImportError):
            raise
        except Exception as error:
            print(f"On {name}: {error!r}")
            self._observations.failures[name] = _first_line(error)
        if self.side == "export" or (recorded.outputs and not recorded.has_nan()):
            record.awkward[name] = recorded

    def _typical_calls(self, calls: list[Inputs]) -> list[Inputs]:
        """Returns the first call, and the smallest with several items if that is another, since those are padded."""
        if not calls:
            return list(self.saved.get("chunks", ()))
        batches = [inputs for inputs in calls if inputs[0].dim() and len(inputs[0]) > 1]
        if batches and batches[0] is not calls[0]:
            return [calls[0], min(batches, key=size_of_call)]
        return calls[:1]

    def _try_other_ways(self, calls: list[Inputs]) -> None:
        if "apply" not in self.code:  # as in an export of an earlier release
            return
        ways = OtherWays(self.code, self.folder, self._members, calls)
        trials = {APPLY: ways.through_apply}
        if (self.folder / layout.NUMPY_REQUIREMENTS).exists():
            trials[NUMPY] = ways.in_numpy
        for way, trial in trials.items():
            self._report(way)
            try:
                self._observations.errors[way] = trial()
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                traceback.print_exc()
                self._observations.obstacles[way] = _first_line(error)

    def _has_quick_calls(self) -> bool:
        calls = list(map(self.copied, some_of(ranked_by_size(self.saved[MIX]), _GLANCED_CALLS)))
        start = self.device.clock()
        with without_bench_runner():
            for inputs in calls:
                self._method(None)(*inputs)
        self.device.synchronize()
        return self.device.clock() - start < len(calls) * _QUICK_CALL_S

    def _time_library(self, requests: list[list[str]], source: str) -> None:
        """Notes what the model's usual program adds to its calls. If that does not run, only the tokenizer counts."""
        self._report("the model's usual program")
        try:
            saved = self.code["storage"].read(self.folder / layout.ORIGINAL)
            program = program_around(saved, self.code["apply"], self.folder, source)
            if program:
                self._observations.overhead = overhead_of(program, requests, self.device.synchronize)
                self._observations.overhead_of = program.name
        except Exception:
            traceback.print_exc()

    def _method(self, name: str | None) -> Callable[..., Any]:
        """Returns what takes a saved call's arguments."""
        return on_flat_tensors(getattr(self.loaded, name) if name else self.loaded)


class ExportedReplay(TimedCalls, ExportedWork):
    """Timed: each call of the mix, on the user's own module. On the export's side, that is after `apply`.

    So a call that goes to the user's own code counts as it does in their program.
    """

    def __init__(self, setup: Setup, side: ExportSide) -> None:
        ExportedWork.__init__(self, setup, side)
        torch.set_grad_enabled(False)
        if self.side == "export" and APPLY in Observations.load(Path(side["notes"])).errors:
            self.forward = applied_copy(self.code, self.folder)
        elif self.side == "export":
            self.load()
            self.forward = on_flat_tensors(self.loaded)
        else:
            self.load()
            with without_bench_runner():
                module = self.loaded.original.module
            restore_alignment(module, self.loaded.original.file)
            self.forward = module
        self.set_calls([drawn(call) for call in self.saved[MIX]])


def _library_of(saved: nn.Module) -> Library | None:
    if type(saved).__name__ == "Pooled":
        return "sentence-transformers"
    if type(getattr(saved, "inner", saved)).__module__.startswith("transformers."):
        return "transformers"
    return None


def _shapes_of(arguments: tuple[Any, ...]) -> str:
    return " and ".join(dict.fromkeys(str(list(x.shape)) for x in arguments if isinstance(x, Tensor)))


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
