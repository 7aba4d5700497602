"""The agent that times a script's training steps, takes their curves, and stops the script after a given one."""

import functools
import multiprocessing
import os
import resource
import sys
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from operator import methodcaller
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from bench_runner.portable import train_calls, train_loaders
from bench_runner.portable.allocator import has_glibc
from bench_runner.portable.optimizers import weights_of
from bench_runner.portable.outermost import ModuleCall, intercept, tensors_in
from bench_runner.portable.outputs import members_of
from bench_runner.portable.wrapping import hide_frame, replace, wholly_uncompiled
from bench_runner.scripts.agent import Agent, AgentContext
from bench_runner.tuning.training.facts import BATCHES, DRAWS, INPUTS
from bench_runner.tuning.training.inside.draws import OtherDraws, RecordedDraws, generator_digests
from bench_runner.tuning.training.inside.steps import StepHooks
from bench_runner.tuning.training.inside.survey import Survey, compilations
from bench_runner.verify.curves.log import CurveLog, digest_of, jitter_weights

_NAME = "_bench_runner_loader"  # of an iterator
_MOST_FURTHER_STEPS = 20_000
_VALUES_OF_AN_INPUT = 4096
_STEPS_WITH_DRAWS = 10  # between two looks at the generators. A difference lasts.


class TrainingAgent(Agent):
    """Its options:

    - `steps`: the step to stop after, once it has trained for `least_s`
    - `most_s`: the time of training after which it stops anyway, once it has `least_steps`
    - `jitter` and `seed`: how a replica's first weights are moved
    - `draws`: the folder of the baseline's draws, if the replica is to draw other numbers
    - `records_draws`: whether this is that baseline
    """

    def __init__(self, context: AgentContext) -> None:
        super().__init__(context)
        self._options = context.options
        self._log = CurveLog()
        self._survey = Survey()
        self._is_trained: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
        self._followed: set[Tensor] = set()
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._inputs: list[tuple[int, Tensor]] = []
        self._has_loader = False
        self._draws: RecordedDraws | OtherDraws | None = None
        self._own_s = 0.0
        self._ends_s: list[float] = []  # of the steps, from the launch, without our own work
        self._updates_s: list[float] = []  # likewise, of the optimizers alone
        self._gpu_ends: list[Any] = []
        self._first_page_faults = 0
        self._compilations = 0
        self._compiling_steps: list[int] = []
        self._undoing = ExitStack()
        self._export_run: Any = getattr(sys, "_export_run", None)
        self._undoing.callback(getattr(self._export_run, "intercept_first", intercept)(self._watch_call))
        self._steps = StepHooks(self, self._undoing)
        self._hook_loaders()

    def detach(self) -> None:
        self._undoing.close()

    def finish(self) -> dict[str, Any]:
        facts = self._survey.facts()
        facts.has_optimizer = self._steps.has_optimizer
        if has_glibc() and len(self._ends_s) > 1:
            facts.page_faults = (_page_faults() - self._first_page_faults) / (len(self._ends_s) - 1)
        facts.has_scaler = self._steps.has_scaler
        if isinstance(self._draws, RecordedDraws):
            facts.draws_random_numbers = self._draws.has_drawn
            self._draws.save(self.context.folder / _draws_file())
        run = self._log.run()
        if not self._has_loader:
            run.data[INPUTS] = [(step, digest_of([values])) for step, values in self._inputs]
        return {
            "rank": _rank(),
            "run": asdict(run),
            "ends_s": self._ends_on_device_s(),
            "updates_s": self._updates_s,
            "compiling_steps": self._compiling_steps,
            "peak_memory_bytes": _peak_memory_bytes(),
            "facts": asdict(facts),
            "left_out": getattr(self._export_run, "left_out", []),
        }

    # What the step's hooks call

    def on_loss(self, loss: Tensor) -> None:
        self.context.note_call()
        self._log.note_loss(loss)

    def on_optimizer(self, optimizer: Optimizer, has_gradients: bool) -> None:
        with self._as_our_time():
            weights = weights_of(optimizer)
            if optimizer not in self._optimizers:
                self._optimizers.add(optimizer)
                self._survey.note_optimizer(optimizer)
                self._follow(weights)
            if has_gradients:
                followed = (weight for weight in weights if weight in self._followed)
                self._log.note_gradients(followed, getattr(optimizer, "grad_scale", None))

    def on_step(self) -> None:
        self._ends_s.append(time.monotonic() - self.context.launched_s - self._own_s)
        self._updates_s.append(self._steps.update_s)
        if torch.cuda.is_initialized():
            self._gpu_ends.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))
        step = len(self._ends_s)
        with self._as_our_time():
            if step == 1:
                self._first_page_faults = _page_faults()
            if compilations() > self._compilations:
                self._compilations = compilations()
                self._compiling_steps.append(step)
            if step <= _STEPS_WITH_DRAWS or step % _STEPS_WITH_DRAWS == 0:
                for name, digest in generator_digests().items():
                    self._log.note_data(DRAWS.format(name), digest)
            self._log.end_step()
        if self._has_enough_steps() or self.context.is_due():
            self.context.stop()

    def _has_enough_steps(self) -> bool:
        options = self._options
        steps = len(self._ends_s)
        trained_s = self._ends_s[-1] - self._ends_s[0]
        if steps >= options["steps"]:
            return bool(trained_s >= options["least_s"] or steps >= _MOST_FURTHER_STEPS)
        return bool(steps >= options["least_steps"] and trained_s >= options["most_s"])

    # Calls

    def _watch_call(self, call: ModuleCall) -> Any:
        self.context.note_call()
        if not torch.is_grad_enabled():
            return call.proceed()
        if call.method != "forward" and call.look_inside:
            return call.look_inside()
        with self._as_our_time():
            self._note_input(call)
            is_trained = self._is_trained.get(call.module)
            if is_trained is None:
                is_trained = self._note_module(call)
            if is_trained:
                self._survey.note_call(call)
        if is_trained and self._draws:
            return self._draws.around(call.proceed)
        return call.proceed()

    def _note_module(self, call: ModuleCall) -> bool:
        is_trained = train_calls.has_trained_weights(call.module)
        self._is_trained[call.module] = is_trained
        if not is_trained:
            return False
        self._survey.note_module(call)
        self._follow(call.module.parameters())
        if self._draws is None and self._options["records_draws"]:
            self._draws = RecordedDraws()
        elif self._draws is None and self._options["draws"]:
            self._draws = OtherDraws(Path(self._options["draws"], _draws_file()), self._options["seed"])
        return True

    def _follow(self, weights: Iterable[Tensor]) -> None:
        new = [x for x in weights if x.requires_grad and not nn.parameter.is_lazy(x) and x not in self._followed]
        self._followed.update(new)
        if self._options["jitter"]:
            jitter_weights(new, self._options["jitter"], self._options["seed"] + len(self._followed))
        self._log.follow(new)

    def _note_input(self, call: ModuleCall) -> None:
        """Without a loader, a step's first input stands for its batch. It is read later, since that waits for a GPU."""
        step = self._log.steps + 1
        if self._has_loader or (self._inputs and self._inputs[-1][0] == step):
            return
        for x in tensors_in((call.args, call.kwargs))[:1]:
            if x.layout == torch.strided and not x.is_nested and x.grad_fn is None:
                self._inputs.append((step, x.detach().reshape(-1)[:: x.numel() // _VALUES_OF_AN_INPUT | 1].clone()))

    # Loaders

    def _hook_loaders(self) -> None:
        original_iter = DataLoader.__iter__
        original_next = _BaseDataLoaderIter.__next__

        @wholly_uncompiled
        @functools.wraps(original_iter)
        def start_epoch(loader: DataLoader[Any]) -> Any:
            name = train_loaders.name_of(loader)
            with self._as_our_time():
                self._has_loader = True
                self._survey.note_epoch(name, loader, self._log.steps + 1)
            start_s = time.monotonic()
            iterator = original_iter(loader)
            self._note_wait(name, start_s)
            setattr(iterator, _NAME, name)
            return iterator

        @wholly_uncompiled
        @functools.wraps(original_next)
        def fetch(iterator: _BaseDataLoaderIter) -> Any:
            start_s = time.monotonic()
            try:
                batch = original_next(iterator)
            except BaseException as error:
                hide_frame(error)
                raise
            name = vars(iterator).get(_NAME)
            if name:
                self._note_wait(name, start_s)
                with self._as_our_time():
                    self._survey.note_first_batch(name, iterator._dataset)
                    self._log.note_data(BATCHES.format(name), digest_of(_as_tensors(batch)))
            return batch

        replace(self._undoing, DataLoader, "__iter__", start_epoch)
        replace(self._undoing, _BaseDataLoaderIter, "__next__", fetch)

    def _note_wait(self, name: str, start_s: float) -> None:
        if self._ends_s:  # What comes before the first step is start-up.
            self._survey.note_wait(name, time.monotonic() - start_s)

    # Time

    @contextmanager
    def _as_our_time(self) -> Iterator[None]:
        start_s = time.monotonic()
        try:
            yield
        finally:
            self._own_s += time.monotonic() - start_s

    def _ends_on_device_s(self) -> list[float]:
        """A GPU lags behind the host, so its own marks tell when the later steps ended."""
        marks = self._gpu_ends
        if not marks or len(marks) != len(self._ends_s):
            return self._ends_s
        marks[-1].synchronize()
        return [self._ends_s[0] + marks[0].elapsed_time(mark) / 1000 for mark in marks]


def _as_tensors(batch: object, depth: int = 5) -> Iterator[Tensor]:
    """Yields a batch's tensors, and its arrays, numbers and texts as tensors."""
    if isinstance(batch, Tensor):
        yield batch
    elif isinstance(batch, str | bytes | int | float):
        yield torch.frombuffer(bytearray(repr(batch).encode()), dtype=torch.uint8)
    elif callable(getattr(batch, "tobytes", None)):  # an array or a picture
        yield torch.frombuffer(bytearray(b" " + methodcaller("tobytes")(batch)), dtype=torch.uint8)
    elif depth:
        for _, member in members_of(batch):
            yield from _as_tensors(member, depth - 1)


def _rank() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    return int(os.environ.get("RANK", "0"))


def _draws_file() -> str:
    return f"draws-{_rank()}.pt"


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _peak_memory_bytes() -> int:
    """Returns the GPU's peak, or else this process's together with what its loaders' workers hold of their own."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_reserved()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform == "darwin":
        return peak
    for worker in multiprocessing.active_children():
        with suppress(OSError):
            peak += int(Path(f"/proc/{worker.pid}/smaps_rollup").read_text().partition("Private_Dirty:")[2].split()[0])
    return 1024 * peak
