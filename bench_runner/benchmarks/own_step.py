"""The user's own training step, or a LightningModule's, in a benchmark's setting."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from bench_runner.backends.workload import Call, Inputs, Workload
from bench_runner.benchmarks.benchmark import Benchmark
from bench_runner.benchmarks.gradient_exchange import GradientExchange
from bench_runner.benchmarks.spec import TrainSpec
from bench_runner.benchmarks.step_settings import apply_step_settings
from bench_runner.benchmarks.step_watch import StepWatch
from bench_runner.benchmarks.training_step import Marks
from bench_runner.core.columns import Figures
from bench_runner.devices import ranks
from bench_runner.models.model import Model, describe_weights
from bench_runner.models.precision import DTYPES, prove_precision
from bench_runner.models.state import random_state_kept, state_kept
from bench_runner.models.training.updater import make_optimizer
from bench_runner.models.training.user_step import BatchForm, find_step, set_up_step
from bench_runner.portable.arguments import Arguments
from bench_runner.portable.entry_points import Unchanged, called_from_outside, redirect
from bench_runner.portable.fp16 import make_scaler
from bench_runner.portable.outputs import map_tensors
from bench_runner.status import Unsupported
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs

# The attribute in which an exported model carries its step, so that its file keeps all that the step's code uses.
SAVED_STEP = "_saved_step"


class OwnStep:
    """Its batch has the form that the user's loader or example gives, and its loss is the sum of the step's losses.

    The step's calls of the model, its backward passes and its optimizers' updates are stages. All else is `other`.
    """

    stages: Sequence[str] = ("forward", "backward", "optimizer", "other")

    def __init__(
        self, benchmark: Benchmark, model: Model, options: TrainSpec, example: Call, is_for_export: bool
    ) -> None:
        """`start` must follow."""
        precision = benchmark.precision
        if precision.weights == "fp16":
            raise Unsupported("fp16 weights need fp32 copies, which your own step does not keep. Use amp_fp16.")
        self._benchmark = benchmark
        self._options = options
        self._module = module = model.bare_module
        self.name = str(model.step)
        self.form = BatchForm.of(model, example.form)
        self.parts: list[str] = []  # the names of the modules that have a program each
        self.example_calls: list[Callable[[], Any]] = []  # of the modules that the step calls, when verifying
        self._scaler = make_scaler(benchmark.device_type, options.fixed_loss_scale, precision.autocast == "fp16")
        self._has_our_optimizer = False
        found = find_step(self.name)
        if is_for_export:
            vars(model.module)[SAVED_STEP] = {"step": found, "form": vars(self.form), "is_bare": module is model.module}
        step = set_up_step(
            found,
            module,
            benchmark.device.torch_device,
            make_optimizer=self._make_optimizer,
            scaler=self._scaler,
            convert=partial(benchmark.convert, model.module),
        )
        apply_step_settings(benchmark, model, options)
        if options.fused and not self._has_our_optimizer:
            raise Unsupported(
                f"The step brings its own optimizers, so suite.{benchmark.name}.fused cannot apply. Fuse them there."
            )
        autocast = DTYPES[precision.autocast] if precision.autocast else None
        self._watch = StepWatch(step, model.module, benchmark.device, self._scaler, autocast, options.accumulate or 1)
        self._exchange = None
        if ranks.count() > 1:
            self._exchange = self._watch.exchanging = GradientExchange(module)
            benchmark.no_exchange = self._exchange.paused

    def _make_optimizer(self) -> Optimizer:
        if self._options.optimizer == "none":
            raise Unsupported(f"The step takes an optimizer, and suite.{self._benchmark.name}.optimizer is none.")
        self._has_our_optimizer = True
        return make_optimizer([weight for weight in self._module.parameters() if weight.requires_grad], self._options)

    def start(self, batch: Any) -> None:
        """Builds a program for each module that the step calls, which one eager step on this batch shows."""
        benchmark = self._benchmark
        is_eager = benchmark.config.optimize.is_eager
        undo = self._watch.undoing() if benchmark.verifying else None
        calls = self._first_step(copy.deepcopy(batch))
        if undo or not is_eager:
            calls = {part: map_tensors(lambda x: x.detach().clone(), arguments) for part, arguments in calls.items()}
        if undo:
            undo()
            self.example_calls = [partial(part, *args, **kwargs) for part, (args, kwargs) in calls.items()]
        if benchmark.mode.changes_module:
            benchmark.build_program(self._module, Workload.of_tensors((), is_whole_step=False))
        elif not is_eager:
            self._redirect_to_programs(calls)
        self._watch.time_forward_of(calls)
        benchmark.facts |= describe_weights(self._module)
        benchmark.facts["own_step"] = benchmark.config.pins.get("model.step", self.name)

    def _first_step(self, batch: Any) -> dict[nn.Module, Arguments]:
        """Takes one step in every setting, which also proves the precision. Returns the modules that it calls."""
        calls: dict[nn.Module, Arguments] = {}

        def step() -> None:
            calls.update(called_from_outside(self._module, partial(self._watch.losses_of, batch, [])))

        with random_state_kept():
            if not self._benchmark.verifying:  # Half a step may leave weights frozen, so it is not cut.
                prove_precision(self._module, step, self._benchmark.precision, may_cut=False)
            if not self._watch.steps:
                step()
        return calls

    def _redirect_to_programs(self, calls: dict[nn.Module, Arguments]) -> None:
        mode = self._benchmark.mode
        taken = {part: args for part, (args, kwargs) in calls.items() if mode.takes_call(part, args, kwargs)}
        if not taken:
            raise Unsupported(f"The step calls no module of the model in a way that {mode.spec.mode} can take.")
        for part, args in taken.items():
            with state_kept(part):
                program = self._benchmark.build_program(Unchanged(part), Workload.of_tensors(args, is_whole_step=False))
            redirect(part, program.forward)
        self.parts = [name for name, part in self._module.named_modules() if part in taken]

    def batch_of(self, tensors: Inputs) -> Any:
        return self.form.batch_of(tensors)

    def train_on(self, batch: Any, marks: Marks) -> Tensor:
        first, *others = self._watch.losses_of(batch, marks) or [torch.zeros_like(self._watch.scale)]
        self._watch.require_training(self.name)
        return sum(others, first)

    def record(self, call: int, batch: Callable[[], Any], record: RecordedOutputs, reseed: Callable[[], None]) -> None:
        self._watch.record(batch, record, reseed, is_accumulated=bool(self._options.accumulate))
        self._watch.require_training(self.name)

    def after_first_step(self) -> None:
        self._benchmark.facts["optimizers"] = [type(used).__name__ for used in self._watch.optimizers.values()]

    def is_settled(self) -> bool:
        return int(self._watch.skipped_steps) < self._watch.steps

    def skipped_steps(self) -> int | None:
        if self._scaler.is_enabled():
            return int(self._watch.skipped_steps)
        return None

    def figures(self) -> Figures:
        return {"loss_scale": float(self._watch.scale) if self._scaler.is_enabled() else None}

    def problem(self) -> str | None:
        if self._exchange:
            return self._exchange.problem()
        return None
