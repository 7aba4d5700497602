"""The `inference` benchmark."""

from collections.abc import Callable
from typing import Any

from bench_runner.benchmarks.benchmark import Benchmark, Setup
from bench_runner.benchmarks.input_guard import InputGuard
from bench_runner.core.columns import Figures
from bench_runner.portable.outputs import holds_no_numbers, is_finite, tensors_in
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs


class Inference(Benchmark):
    """Timed: one forward pass in eval mode with gradients off, on inputs that are already on the device.

    That includes entering autocast, freeing the previous output and waiting for the device.
    """

    can_queue = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        model = self.load_model()
        self.workload = self.make_workload(model)
        self.inputs = self.workload.example.tensors
        self.convert(model.module)
        self.forward = self.optimize(model.module, self.workload).forward
        self.guard = InputGuard(self.inputs)
        self.output_key = model.output_key
        self.output: Any = None

    def step(self) -> None:
        self.output = None  # first, so that two outputs never count towards the peak
        self.output = self.forward(*self.inputs)

    def release(self) -> None:
        self.output = None

    def figures(self) -> Figures:
        shapes = [None if tensor.is_nested else list(tensor.shape) for tensor in tensors_in(self.output)]
        return super().figures() | {
            "output_shape": shapes[0] if len(shapes) == 1 else shapes,
            "output_has_infinity": not is_finite(self.output) and not self.problem(),
        }

    def record_call(self, call: int, record: RecordedOutputs, reseed: Callable[[], None]) -> None:
        inputs = self.inputs_of_call(call)
        record.add_output(self.forward(*inputs), self.output_key, inputs)

    def problem(self) -> str | None:
        if holds_no_numbers(self.output):
            return "The output holds NaN or infinity."
        return None
