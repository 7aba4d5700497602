"""The agent of `profile`: it follows the script's threads through their steps."""

import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from bench_runner.portable.outermost import ModuleCall, inner_calls, intercept, is_inside_call
from bench_runner.portable.wrapping import hide_frame, is_within_compiled_code, uncompiled, wholly_uncompiled
from bench_runner.profiling.inside.callers import Callers
from bench_runner.profiling.inside.compiled_functions import CompiledFunction
from bench_runner.profiling.inside.cuda_events import CudaEvents, is_capturing
from bench_runner.profiling.inside.hooks import Epoch, Hooks
from bench_runner.profiling.inside.loader_workers import read_worker_samples, sample_workers
from bench_runner.profiling.inside.modules import WatchedModule, is_compiled
from bench_runner.profiling.inside.observer import Observer, kind_of
from bench_runner.profiling.inside.observers import Observers
from bench_runner.profiling.inside.sampler import Sampler
from bench_runner.profiling.inside.sites import BACKWARD, LOADER, OPTIMIZER, OTHER, TRANSFER, Site
from bench_runner.profiling.inside.stacks import StackReader
from bench_runner.profiling.inside.steps import StepFinder
from bench_runner.profiling.inside.thread_log import Clock, Step, ThreadLog
from bench_runner.profiling.inside.totals import Totals
from bench_runner.scripts.agent import Agent, AgentContext
from bench_runner.scripts.place import is_our_file, nearest_place, user_place


class Watcher(Agent):
    def __init__(self, context: AgentContext, observers: dict[str, Observer], clock: Clock = time.monotonic) -> None:
        super().__init__(context)
        self._clock = clock
        self._observers = Observers(observers)
        self._totals = Totals()
        self._was_start_up = False
        self._stacks = StackReader()
        self._sampler = Sampler(self._take_sample)
        self._local = threading.local()
        self._logs: dict[int, ThreadLog] = {}
        self._callers = Callers(self._stacks)
        self._lock = threading.RLock()  # for the totals
        self._has_begun = False
        self._has_noted_call = False
        self._has_model = False
        self._has_optimizer = False
        self._is_detached = False
        self._compiled_frames = 0
        self._fault: Exception | None = None
        self._undoing = ExitStack()
        self._undoing.callback(self._sampler.stop)
        self._undoing.callback(intercept(self._watch_call, self._wrap_compiled))
        self._hooks = Hooks(self, self._undoing)
        sample_workers(self._undoing, context.folder)

    def detach(self) -> None:
        self._is_detached = True
        self._observers.tell("detach")
        self._undoing.close()

    def finish(self) -> Any:
        self._sampler.stop()
        self._is_detached = True
        end_s = self._clock()
        with self._lock, inner_calls():
            cut_off = [self._add_last_step(thread, log) for thread, log in list(self._logs.items())]
            self._observers.end_inspection()
            for log in list(self._logs.values()):
                log.repeats.catch_up(self._observers.tell)
            if self._sampler.fault is not None:
                raise self._sampler.fault
            if self._fault is not None:
                raise self._fault
            if not self._totals.has_steps():
                return None
            return self._totals.to_json(self.context.launched_s) | {
                "rank": _rank(),
                "cut_off": [step for step in cut_off if step is not None],
                "ending_s": end_s - self._totals.last_end_s,
                "modules": [module.to_json() for module in self._callers.modules.all if module.was_called()],
                "worker_samples": read_worker_samples(self.context.folder),
                "observed": self._observers.results(),
                "faults": self._observers.faults,
            }

    # What the hooks call

    @wholly_uncompiled
    def log(self) -> ThreadLog:
        try:
            return self._local.log
        except AttributeError:
            return self._new_log()

    @wholly_uncompiled
    def note_batch(self, log: ThreadLog, iterator: object, epoch: Epoch | None, wait_s: float, cpu_s: float) -> None:
        log.finder.note_batch()
        if epoch is None or self._is_detached:
            return
        loader = epoch.loader()
        is_first = epoch.place is None
        if epoch.place is None:
            epoch.place = nearest_place()
            wait_s += epoch.starting_s + log.leftover_wait_s
            log.leftover_wait_s = 0.0
        if loader is not None:
            self._observers.tell("on_batch", loader, iterator, epoch.place, wait_s, cpu_s, is_first, log.is_timed)
        log.skip()

    @wholly_uncompiled
    def note_backward(self, log: ThreadLog) -> None:
        if log.finder.note_backward() and log.steps > 1:
            self._was_start_up = True
        self._note_phase(log, BACKWARD)
        log.skip()

    @wholly_uncompiled
    def note_update(self, log: ThreadLog) -> None:
        self._has_optimizer = True
        log.finder.note_update()
        self._note_phase(log, OPTIMIZER)

    def note_optimizer(self) -> None:
        self._has_optimizer = True

    def _note_phase(self, log: ThreadLog, phase: str) -> None:
        if log.repeats.is_quiet:
            log.repeats.phases.add(phase)
        else:
            self._observers.tell("on_phase", phase)

    # Calls

    def _watch_call(self, call: ModuleCall, is_compiled_function: bool = False) -> Any:
        log = self.log()
        if self._is_detached or log.site.phase not in (OTHER, OPTIMIZER):
            return call.proceed()
        observers = self._observers
        now_s = log.account()
        try:
            caller = self._callers.of(call.module, sys._getframe(3))  # The frames between are ours.
            module = caller.module
            if not self._has_model:
                self._note_early_call(log, call, module, is_compiled_function)
            if module.is_model or not self._has_model:
                is_training = torch.is_grad_enabled() and getattr(call.module, "training", False)
                if log.finder.begins_step(caller, is_training, self._has_optimizer) or log.step is None:
                    self._next_step(log, module, now_s)
            module.note_call(call, caller.place)
            kind = kind_of(call, caller.place)
            is_repeat = log.repeats.is_repeat(kind)
        except Exception as error:
            self._fault = error
            self._is_detached = True
            return call.proceed()
        if not is_repeat:
            log.repeats.catch_up(observers.tell)
            observers.tell("on_call", call, module.name, caller.place)
        start_s = log.enter_after_skipping(caller.site) - log.skipped_s
        try:
            if observers.inspector is None or is_repeat:
                result = call.proceed()
            else:
                result = self._inspect_call(observers.inspector, log, call, module.name)
        finally:
            duration_s = log.leave() - log.skipped_s - start_s
            module.time_s += duration_s
            if not self._has_noted_call:
                self._note_call()
        if is_repeat:
            log.repeats.add(kind, duration_s if log.is_timed else 0.0)
        else:
            observers.tell("on_return", call, module.name, caller.place, result, duration_s, log.is_timed)
        if observers.inspected_log is log and not self._will_surely_return(log):
            with self._paused(log):
                observers.end_inspection()
        log.skip()
        return result

    def _note_early_call(self, log: ThreadLog, call: ModuleCall, module: WatchedModule, is_function: bool) -> None:
        """Notes the calls up to the first of a model."""
        if not self._has_begun:
            self._has_begun = True
            self._sampler.start()
            # Compiling may take longer than the stated time, which then begins after this call.
            if not is_function and not is_compiled(call.module):
                self._note_call()
        if module.is_model:
            self._has_model = True
            self._callers.note_first_model()
            if self._totals.steps > 1:  # They ran only such modules as transforms.
                self._was_start_up = True
                log.finder = StepFinder()

    def _note_call(self) -> None:
        self._has_noted_call = True
        self.context.note_call()

    def _inspect_call(self, inspector: Observer, log: ThreadLog, call: ModuleCall, name: str) -> Any:
        def proceed() -> Any:
            """What the inspector does before and after is not the script's time."""
            log.restart()
            try:
                return call.proceed()
            finally:
                log.account()

        try:
            return inspector.inspect_call(call, name, proceed)
        finally:
            log.restart()

    def _wrap_compiled(self, function: Callable[..., Any], compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Counts the call of a compiled function as a call of the module that it runs."""
        source = CompiledFunction(function)
        as_update = self._hooks.timed(compiled, Site(OPTIMIZER, source.name, extends_body=True), self.note_update)

        @uncompiled
        @functools.wraps(compiled)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return compiled(*args, **kwargs)
            try:
                if is_within_compiled_code() or is_inside_call() or torch.compiler.is_compiling():
                    return compiled(*args, **kwargs)
                subject = source.subject(args, kwargs)
                if isinstance(subject, Optimizer):
                    return as_update(*args, **kwargs)
                call = ModuleCall(subject, source.name, args, kwargs, functools.partial(compiled, *args, **kwargs))
                with inner_calls():
                    result = self._watch_call(call, is_compiled_function=True)
                if source.updates_weights():
                    self.note_update(self.log())
                return result
            except BaseException as error:
                hide_frame(error)
                raise

        return watched

    # Steps

    def _start_over(self) -> None:
        """Counts the steps so far as start-up."""
        with self._lock:
            self._was_start_up = False
            self._totals = Totals()
            for log in self._logs.values():
                log.step = None
                log.quiet_steps.clear()

    def _next_step(self, log: ThreadLog, module: WatchedModule, now_s: float) -> None:
        observers = self._observers
        may_be_quiet = log.is_timed and observers.inspector is None and not self._was_start_up
        if may_be_quiet and log.repeats.begins_quiet_step(now_s):
            self._next_quiet_step(log)
            return
        follows_inspection = not log.is_timed
        if log.step is not None:
            self._add_step(log, has_tail=True)
        if observers.inspected_log is log:
            with self._paused(log):
                observers.end_inspection()
        if self.context.is_due() and self._totals.steps:
            self.context.stop()
        if self._was_start_up:
            self._start_over()
        if log.record_event is None and module.device is not None and module.device.type == "cuda":
            log.record_event = CudaEvents(module.device)
            log.restart()
        with self._lock:
            totals = self._totals
            number = totals.steps
            totals.steps += 1
            if number == 0:
                totals.first_call_s = now_s
                totals.lead_in = log.lead_in
            is_inspected = False
            if log.record_event is None or not is_capturing():
                totals.read_events()
                timed_s = totals.timed.total_s()
                log.repeats.begin_observed_step(now_s, totals.timed.count, timed_s, follows_inspection)
                is_inspected = observers.offer_step(log, totals.timed.count, timed_s)
        if is_inspected:
            with self._paused(log):
                observers.begin_inspection()
        is_timed = number > 0 and observers.inspector is None
        log.step = Step(number, log.thread.name, self._clock(), is_timed, observers.inspections)
        log.steps += 1

    def _next_quiet_step(self, log: ThreadLog) -> None:
        """Quiet steps are added to the totals together, so that they share the cost of cold caches."""
        step = log.step
        assert step is not None
        with self._lock:
            number = self._totals.steps
            self._totals.steps += 1
        step.is_timed = step.inspections == self._observers.inspections
        log.quiet_steps.append(step)
        log.step = Step(number, step.thread, self._clock(), True, self._observers.inspections)
        log.steps += 1

    def _add_quiet_steps(self, log: ThreadLog) -> None:
        while log.quiet_steps:
            self._totals.add(log.quiet_steps.popleft(), has_tail=True, is_warm_up=False)

    def _add_step(self, log: ThreadLog, has_tail: bool) -> None:
        with self._lock:
            self._add_quiet_steps(log)
            step = log.step
            if step is None:
                return
            log.step = None
            if step.inspections != self._observers.inspections:  # Another thread was inspected meanwhile.
                step.is_timed = False
            self._totals.add(step, has_tail, is_warm_up=self._is_warm_up(step))

    def _add_last_step(self, thread: int, log: ThreadLog) -> dict[str, Any] | None:
        """A step that was cut off counts only if there is no other. Returns how far such a step had come."""
        self._add_quiet_steps(log)
        step = log.step
        if step is None:
            return None
        frame = sys._current_frames().get(thread)
        if frame is None or (log.site.phase == OTHER and not self.context.is_due()):
            self._add_step(log, has_tail=False)
            return None
        is_counted = not self._totals.has_steps()
        is_in_span = log.site.extends_body
        now_s = log.account()
        if is_counted:
            if is_in_span:
                step.end_body(now_s)
            self._add_step(log, has_tail=not is_in_span)
        place = user_place(frame)
        if place is None:  # A pool's thread waits for work.
            return None
        return {"duration_s": now_s - step.start_s, "place": str(place), "is_counted": is_counted}

    def _is_warm_up(self, step: Step) -> bool:
        """The first step warms up, and so does the second if it compiles, as it does for a second shape."""
        if step.number > 1:
            return False
        counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
        before = self._compiled_frames
        self._compiled_frames = counters.get("frames", {}).get("total", 0)
        return step.number == 0 or self._compiled_frames > before

    def _will_surely_return(self, log: ThreadLog) -> bool:
        """An inspection must end in its own thread, and one that serves requests may never take another step."""
        return log.thread is threading.main_thread() or self._has_optimizer

    @contextmanager
    def _paused(self, log: ThreadLog) -> Iterator[None]:
        """Keeps our own work out of the phases."""
        log.is_paused = True
        try:
            yield
        finally:
            log.is_paused = False
            log.restart()

    # Threads

    def _new_log(self) -> ThreadLog:
        log = ThreadLog(self._clock)
        self._local.log = log
        if self._is_detached:
            return log
        with self._lock:
            for thread, other in list(self._logs.items()):
                if thread == threading.get_ident() or not other.thread.is_alive():
                    self._add_step(other, has_tail=False)
                    other.repeats.catch_up(self._observers.tell)
                    del self._logs[thread]
            self._logs[threading.get_ident()] = log
        return log

    def _take_sample(self, frames: dict[int, FrameType], seconds: float) -> bool:
        shows_phase = False
        # The sites are noted first, since the threads run on while their stacks are read.
        moments = [(thread, log.step, log.site) for thread, log in list(self._logs.items()) if not log.is_paused]
        for thread, step, site in moments:
            if step is not None and thread in frames and not self._is_our_work(frames[thread]):
                stack = self._stacks.read(frames[thread], is_in_gap=site.phase == OTHER)
                step.samples.append((site, stack, seconds))
                shows_phase = shows_phase or stack.phase in (LOADER, TRANSFER)
        return shows_phase

    def _is_our_work(self, leaf: FrameType) -> bool:
        """A wrapper is the innermost frame also while torch's compiled function runs within it."""
        return is_our_file(leaf.f_code.co_filename) and leaf.f_code.co_name not in ("timed_function", "call")


def _rank() -> int | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    rank = os.environ.get("RANK", os.environ.get("LOCAL_RANK", ""))
    return int(rank) if rank.isdigit() else None
