"""Runs one side of an export's folder as a benchmark, so that it is verified and paired like any other."""

import runpy
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bench_runner.benchmarks.benchmark import Benchmark, Setup
from bench_runner.benchmarks.input_guard import InputGuard
from bench_runner.benchmarks.spec import TrainSpec
from bench_runner.benchmarks.step_settings import MicroBatch, joined, micro_batch_of
from bench_runner.exporting import layout
from bench_runner.exporting.isolation import without_bench_runner
from bench_runner.exporting.reading import SavedCall, read_calls
from bench_runner.models.dropout import disable_dropout
from bench_runner.models.examples.resizing import batch_size_of
from bench_runner.models.state import save_state, seed_everything
from bench_runner.models.training.objective import batch_positions
from bench_runner.models.training.updater import make_optimizer, widened
from bench_runner.portable.fp16 import MOST_SKIPPED_STEPS
from bench_runner.portable.outputs import dense
from bench_runner.protocol import ExportSide
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs, on_host


def open_side(setup: Setup, side: ExportSide) -> Benchmark:
    """Returns the benchmark that runs this side of a folder."""
    if setup.config.suite[setup.name].is_training:
        return ExportedTraining(setup, side)
    return ExportedInference(setup, side)


class ExportedWork(Benchmark):
    """Loads one side of a folder, and its saved calls.

    The config is out of the box on every side, so a switch that the export forgot would show.
    """

    def __init__(self, setup: Setup, side: ExportSide) -> None:
        super().__init__(setup)
        sys.dont_write_bytecode = True
        folder = Path(side["folder"])
        self.side = side["side"]
        file = folder / layout.CODE[self.side]
        if self.side == "baseline" and not file.exists():  # Only a track has a baseline of its own.
            file = folder / layout.CODE["reference"]
        with without_bench_runner():
            self.code = runpy.run_path(str(file))
            seed_everything(self.config.seed)
            self.loaded = self.code["load"]()
        read = self.code["storage"].read
        self.saved = read(Path(side["samples"] or folder / layout.SAMPLES))
        if side["input"]:
            self.saved["claim"] = read_calls(side["input"], self.saved, folder, partial(read, folder / layout.ORIGINAL))
            self.verified_items = sum(batch_size_of(inputs[:1]) for method, inputs in self.saved["claim"] if not method)
        self.calls: list[SavedCall] = self.saved[side["calls"]]
        self.inputs = self.inputs_of(0)
        self.guard = InputGuard([x for x in self.inputs if isinstance(x, Tensor)])

    def inputs_of(self, index: int) -> tuple[Any, ...]:
        """Returns a copy of a saved call's arguments."""
        _, arguments = self.calls[index]
        return tuple(x.clone() if isinstance(x, Tensor) else x for x in self._awkward or arguments)

    def is_track(self, index: int) -> bool:
        """Whether a saved call separates a track. The others call the model itself."""
        method, _ = self.calls[index]
        return bool(method)

    def awkward_inputs(self, is_rounded: bool) -> dict[str, tuple[Tensor, ...]]:
        if self.is_track(0):
            return {}
        return self.awkward_forms_of(self.inputs_of(0), is_rounded)

    def calls_to_verify(self) -> Iterable[int]:
        return range(1, len(self.calls) + 1)

    def problem(self) -> str | None:
        return None


class ExportedInference(ExportedWork):
    """Timed: one call, or one `separate`. The baseline's call is the bare module's."""

    def __init__(self, setup: Setup, side: ExportSide) -> None:
        super().__init__(setup, side)
        torch.set_grad_enabled(self.side == "export")
        members = [self.loaded]
        if hasattr(self.loaded, "separate"):
            members = [passes.run for passes in self.loaded.models]
        self._runners = [getattr(member, "runner", member) for member in members]
        self.may_refuse = True
        if self.verifying:
            with without_bench_runner():
                originals = nn.ModuleList(member.original.module for member in members)
            if self.side == "reference":
                self.verifying(originals)
                self.eager_module = originals
        is_bare = self.side == "baseline" and not self.is_track(0)
        self._forward = members[0].original.module if is_bare else self._method(0)

    def step(self) -> None:
        self._forward(*self.inputs)

    def problem(self) -> str | None:
        if any(getattr(runner, "unproven_calls", 0) for runner in self._runners):
            return "The export hands this input to the original model, so its speed-up cannot be measured on it."
        return None

    def record_call(self, call: int, record: RecordedOutputs, reseed: Callable[[], None]) -> None:
        index = 0 if self._awkward else call - 1
        method = self._method(index)
        inputs = self.inputs_of(index)
        with without_bench_runner():
            output = method(*inputs)
        if self.calls is not self.saved["claim"]:
            record.add_output({f"of call {index + 1}": output}, None)
        elif self.is_track(index):
            record.add_output(output[None], None)
        else:
            record.add_output(output, self.saved["output_key"])

    def _method(self, index: int) -> Callable[..., Any]:
        """Returns what takes a saved call's arguments."""
        name, _ = self.calls[index]
        method: Callable[..., Any] = getattr(self.loaded, name) if name else self.loaded
        form = getattr(method, "form", None)
        if not form:
            return method

        def nested(*tensors: Tensor) -> Any:  # The samples are flat.
            args, kwargs = form.filled(tensors)
            return method(*args, **kwargs)

        return nested


class _GradientRecorder(torch.optim.Optimizer):
    """Keeps the gradients, and leaves the weights."""

    gradients: list[Tensor | None] | None = None

    def step(self, closure: Any = None) -> Any:
        weights = self.param_groups[0]["params"]
        if getattr(self, "found_inf", 0):  # A fused optimizer is left to skip and to unscale by itself.
            return
        scale = float(getattr(self, "grad_scale", None) or 1)
        self.gradients = [None if weight.grad is None else on_host(dense(weight.grad)) / scale for weight in weights]


class ExportedTraining(ExportedWork):
    """Timed: one step through `wrap`. The other sides take a bare one."""

    options: TrainSpec

    def __init__(self, setup: Setup, side: ExportSide) -> None:
        super().__init__(setup, side)
        torch.set_grad_enabled(True)
        module = self.loaded
        self._outputs: list[MicroBatch] = []
        self._items = batch_positions(len(self.inputs[0]) if self.inputs[0].dim() else 1)
        if self.verifying:
            disable_dropout(module)
            self.verifying(module)
        trained = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
        self._names = list(trained)
        self._optimizer: Any = self._optimizer_for(list(trained.values()))
        self._step: Any = self._bare
        if self.side == "export":
            self._step = self.code["wrap"](module, self._optimizer, self._loss)

    def _optimizer_for(self, weights: list[Tensor]) -> torch.optim.Optimizer:
        if self.verifying:
            return _GradientRecorder(weights, {"fused": None})
        if self.options.optimizer == "none":
            return _NoUpdate(weights, {})
        return make_optimizer(weights, self.options, self.saved.get("optimizer"))

    def _loss(self, forward: Callable[..., Any], *inputs: Tensor, items: Tensor | None = None) -> Tensor:
        """Returns the loss of a batch, or of the micro-batch that holds these `items`."""

        def recording(*tensors: Tensor) -> Any:
            output = forward(*tensors)
            self._outputs.append(micro_batch_of(tensors, output))
            return output

        is_whole_batch = items is None or len(items) == len(self._items)
        selection = () if is_whole_batch else (items,)
        loss: Tensor = self.saved["objective"](recording if self.verifying else forward, inputs, *selection)
        return loss

    def _bare(self, *inputs: Tensor, items: Tensor) -> Tensor:
        loss = self._loss(self.loaded, *inputs)
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()

    def step(self) -> None:
        self._step(*self.inputs, items=self._items)

    def record_call(self, call: int, record: RecordedOutputs, reseed: Callable[[], None]) -> None:
        # The first step, which traces or compiles, is taken back. So is one that fp16's scaler skips.
        restore = save_state(self.loaded)
        if call == 1:
            self._step(*self.inputs_of(-1), items=self._items)
        self._optimizer.gradients = None
        for _ in range(MOST_SKIPPED_STEPS):
            restore()
            reseed()
            self._outputs.clear()
            with without_bench_runner():
                loss = self._step(*self.inputs_of(call - 1), items=self._items)
            if self._optimizer.gradients:
                break
        pairs = zip(self._names, self._optimizer.gradients or (), strict=False)
        record.add_output(joined(self._outputs), None)
        record.is_accumulated = len(self._outputs) > 1
        record.losses.append(on_host(loss))
        record.add_gradients({name: widened(x) for name, x in pairs if x is not None})
        record.buffers = {name: on_host(buffer) for name, buffer in self.loaded.named_buffers()}
        record.is_fp16 = self.side == "export" and self._step.scaler.is_enabled()


class _NoUpdate(torch.optim.Optimizer):
    """Stands for `optimizer=none`."""

    def step(self, closure: Any = None) -> Any:
        return None
