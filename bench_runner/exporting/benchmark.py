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
from bench_runner.benchmarks.step_settings import Piece, joined, piece_of
from bench_runner.exporting.isolation import without_bench_runner
from bench_runner.exporting.reading import read_calls
from bench_runner.exporting.writer import CODE, SAMPLES
from bench_runner.models.examples.resizing import items_of
from bench_runner.models.model import disable_dropout
from bench_runner.models.objective import numbered
from bench_runner.models.state import save_state, seed_everything
from bench_runner.models.updater import make_optimizer
from bench_runner.portable.outputs import dense
from bench_runner.protocol import ExportSide
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs, on_host

_MOST_SKIPPED = 40  # steps, while fp16's loss scale comes down


def open_side(setup: Setup, side: ExportSide) -> Benchmark:
    is_training = setup.config.suite[setup.name].is_training
    return ExportedTraining(setup, side) if is_training else ExportedInference(setup, side)


class ExportedWork(Benchmark):
    """The config is out of the box on every side, so a switch that the export forgot would show."""

    def __init__(self, setup: Setup, side: ExportSide) -> None:
        super().__init__(setup)
        sys.dont_write_bytecode = True
        folder, self.side = Path(side["folder"]), side["side"]
        own = folder / CODE[self.side]
        with without_bench_runner():
            self.code = runpy.run_path(
                str(own if own.exists() or self.side != "baseline" else folder / CODE["reference"])
            )
            seed_everything(self.config.seed)
            self.loaded = self.code["load"]()
        self.saved = self.code["storage"].read(Path(side["samples"] or folder / SAMPLES))
        if side["input"]:
            original = partial(self.code["storage"].read, folder / "original.pt")
            self.saved["claim"] = read_calls(side["input"], self.saved, folder, original)
            self.verified_items = sum(items_of(inputs[:1]) for method, inputs in self.saved["claim"] if not method)
        self.calls = self.saved[side["calls"]]
        self.inputs = self.inputs_of(0)
        self.guard = InputGuard([x for x in self.inputs if isinstance(x, Tensor)])

    def inputs_of(self, call: int) -> tuple[Any, ...]:
        return tuple(x.clone() if isinstance(x, Tensor) else x for x in self._awkward or self.calls[call][1])

    def awkward_inputs(self, is_rounded: bool) -> dict[str, tuple[Tensor, ...]]:
        return {} if self.calls[0][0] else self.awkward_forms_of(self.inputs_of(0), is_rounded)

    def calls_to_verify(self) -> Iterable[int]:
        return range(1, len(self.calls) + 1)

    def problem(self) -> str | None:
        return None


class ExportedInference(ExportedWork):
    """Timed: one call, or one `separate`. The baseline's call is the bare module's."""

    def __init__(self, setup: Setup, side: ExportSide) -> None:
        super().__init__(setup, side)
        torch.set_grad_enabled(self.side == "export")
        runners = [one.run for one in self.loaded.models] if hasattr(self.loaded, "separate") else [self.loaded]
        self._runners = [getattr(one, "runner", one) for one in runners]
        self.may_refuse = True
        if self.verifying:
            with without_bench_runner():
                originals = nn.ModuleList(one.original.module for one in runners)
            if self.side == "reference":
                self.verifying(originals)
                self.eager_module = originals
        is_bare = self.side == "baseline" and not self.calls[0][0]
        self._forward = runners[0].original.module if is_bare else self._method(0)

    def step(self) -> None:
        self._forward(*self.inputs)

    def problem(self) -> str | None:
        if any(getattr(one, "unproven_calls", 0) for one in self._runners):
            return "The export hands this input to the original model, so its speed-up cannot be measured on it."
        return None

    def record_call(self, call: int, record: RecordedOutputs, reseed: Callable[[], None]) -> None:
        place = 0 if self._awkward else call - 1
        method, inputs, is_track = self._method(place), self.inputs_of(place), self.calls[place][0]
        with without_bench_runner():
            output = method(*inputs)
        if self.calls is self.saved["claim"]:
            record.add_output(output[None] if is_track else output, None if is_track else self.saved["output_key"])
        else:
            record.add_output({f"of call {place + 1}": output}, None)

    def _method(self, call: int) -> Callable[..., Any]:
        name = self.calls[call][0]
        method: Callable[..., Any] = getattr(self.loaded, name) if name else self.loaded
        if form := getattr(method, "form", None):  # The samples are flat.

            def nested(*tensors: Tensor) -> Any:
                given, named = form.filled(tensors)
                return method(*given, **named)

            return nested
        return method


class _Keeping(torch.optim.Optimizer):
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
        module, self._outputs = self.loaded, list[Piece]()
        self._items = numbered(len(self.inputs[0]) if self.inputs[0].dim() else 1)
        if self.verifying:
            disable_dropout(module)
            self.verifying(module)
        self._names, weights = zip(
            *((name, p) for name, p in module.named_parameters() if p.requires_grad), strict=True
        )
        if self.verifying:
            self._optimizer: Any = _Keeping(weights, {"fused": None})
        elif self.options.optimizer == "none":
            self._optimizer = _Idle(weights, {})
        else:
            self._optimizer = make_optimizer(list(weights), self.options, self.saved.get("optimizer"))
        self._step = self.code["wrap"](module, self._optimizer, self._loss) if self.side == "export" else self._bare

    def _loss(self, forward: Callable[..., Any], *inputs: Tensor, items: Tensor | None = None) -> Tensor:
        def noting(*own: Tensor) -> Any:
            output = forward(*own)
            self._outputs.append(piece_of(own, output))
            return output

        piece = () if items is None or len(items) == len(self._items) else (items,)
        loss: Tensor = self.saved["objective"](noting if self.verifying else forward, inputs, *piece)
        return loss

    def _bare(self, *inputs: Tensor, items: Tensor) -> Tensor:
        (loss := self._loss(self.loaded, *inputs)).backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()

    def step(self) -> None:
        self._step(*self.inputs, items=self._items)

    def record_call(self, call: int, record: RecordedOutputs, reseed: Callable[[], None]) -> None:
        """The first step, which traces or compiles, is taken back. So is one that fp16's scaler skips."""
        restore = save_state(self.loaded)
        if call == 1:
            self._step(*self.inputs_of(-1), items=self._items)
        self._optimizer.gradients = None
        for _ in range(_MOST_SKIPPED):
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
        record.add_gradients({name: x if x.is_complex() else x.float() for name, x in pairs if x is not None})
        record.buffers = {name: on_host(buffer) for name, buffer in self.loaded.named_buffers()}
        record.is_fp16 = self.side == "export" and self._step.scaler.is_enabled()  # type: ignore[union-attr]


class _Idle(torch.optim.Optimizer):
    def step(self, closure: Any = None) -> Any:
        return None
