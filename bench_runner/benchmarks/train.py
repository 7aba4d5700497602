"""The `train` benchmark."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor

from bench_runner.backends.workload import Inputs, Workload
from bench_runner.benchmarks.benchmark import Benchmark, ProgramSource, Setup
from bench_runner.benchmarks.built_in_step import BuiltInStep
from bench_runner.benchmarks.input_guard import InputGuard
from bench_runner.benchmarks.own_step import OwnStep
from bench_runner.benchmarks.spec import TrainSpec
from bench_runner.benchmarks.step_settings import require_items_in_front
from bench_runner.benchmarks.training_step import Marks, TrainingStep
from bench_runner.core.columns import Figures
from bench_runner.devices import ranks
from bench_runner.models.model import Model
from bench_runner.protocol import Samples
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs


class Train(Benchmark):
    """Timed: one training step, ours or the user's, on a batch that is already on the device, and the wait for it.

    Stages are marked on the device's own timeline, so timing them adds no wait between them.
    """

    options: TrainSpec
    can_queue = True
    takes_own_step = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.model = self.load_model()
        self.workload = self.make_workload(self.model)
        if self.model.step:  # It finds its target in its batch, so another would only count in the peak.
            self.workload = Workload([replace(call, target=None) for call in self.workload.calls])
        self.inputs = self.workload.example.tensors
        self.training_step = self.make_step()
        self.guard = InputGuard(self.inputs)
        self._steps = 0
        self._first_bad_step: int | None = None

    def make_step(self) -> TrainingStep:
        """Converts the model, builds its programs, and returns the step that trains it."""
        require_items_in_front(self, self.model, self.options)
        if self.model.step:
            return self.start_own_step(lambda step: step.batch_of(self.inputs))
        return BuiltInStep(self, self.model, self.options, self.workload.example)

    def start_own_step(self, first_batch: Callable[[OwnStep], Any]) -> OwnStep:
        step = OwnStep(self, self.model, self.options, self.workload.example, self._setup.is_for_export)
        step.start(first_batch(step))
        self._example_calls += [(call, ()) for call in step.example_calls]  # The check sees what shows in these.
        if self._setup.is_for_export:  # Its programs all have one recipe. An eager step has built none.
            module = self.model.module
            program = self.programs[0] if self.programs else self.build_program(module, self.workload)
            self.program_sources.append(ProgramSource(program, module, module, self.workload, pads_as_eager=False))
        return step

    def passes_target_to(self, model: Model) -> bool:
        if model.step:  # Then a synthetic batch ends in a target, if there is a kind of target.
            return not model.sampler and bool(model.labels or self.config.model.task_name != "generic")
        return super().passes_target_to(model)

    def sample(self, count: int) -> Samples:
        ranks.barrier()
        return super().sample(count)

    def step(self) -> None:
        batch = self.training_step.batch_of(self.inputs)
        self._marks = marks = [("", self.device.mark())]
        self._loss = self.training_step.train_on(batch, marks)

    def learn(self, inputs: Inputs, target: Tensor | None = None) -> Tensor:
        """Takes an untimed step on these placed tensors, and returns its loss. The user's step takes no `target`."""
        if target is not None and isinstance(self.training_step, BuiltInStep):
            self.training_step.objective.target = target
        return self.training_step.train_on(self.training_step.batch_of(inputs), []).clone()

    def seconds_by_stage(self, marks: Marks) -> dict[str, float]:
        seconds = dict.fromkeys(self.training_step.stages, 0.0)
        for (_, start), (stage, end) in pairwise(marks):
            seconds[stage] = seconds.get(stage, 0.0) + self.device.between(start, end)
        return seconds

    def given_tensors(self) -> Iterable[object]:
        if isinstance(self.training_step, BuiltInStep):
            return (*self.inputs, self.training_step.objective.target)
        return self.inputs

    def note_loss(self, loss: float) -> None:
        self._steps += 1
        if self._first_bad_step is None and not math.isfinite(loss):
            self._first_bad_step = self._steps

    def after_step(self) -> dict[str, float]:
        self.note_loss(self._loss.item())
        seconds = self.seconds_by_stage(self._marks)
        return {stage: seconds[stage] for stage in self.training_step.stages}

    def is_settled(self) -> bool:
        return self.training_step.is_settled()

    def counters(self) -> dict[str, int]:
        counters = super().counters()
        skipped = self.training_step.skipped_steps()
        if skipped is not None:
            counters["skipped_steps"] = skipped
        return counters

    def figures(self) -> Figures:
        return super().figures() | self.training_step.figures()

    def after_first_step(self) -> None:
        super().after_first_step()
        self.training_step.after_first_step()

    def batch_of_call(self, call: int) -> Any:
        """Returns a fresh copy of the batch that a verified call trains on."""
        return self.training_step.batch_of(self.inputs_of_call(call))

    def record_call(self, call: int, record: RecordedOutputs, reseed: Callable[[], None]) -> None:
        self.training_step.record(call, partial(self.batch_of_call, call), record, reseed)

    def problem(self) -> str | None:
        problem = self.training_step.problem()
        if self._first_bad_step == 1:
            return "The loss is NaN or infinite from the first step."
        if self._first_bad_step:
            rate = "learning rate" if self.model.step else f"suite.{self.name}.lr"
            return f"The loss turned NaN or infinite at step {self._first_bad_step}. Try a lower {rate}."
        return problem
