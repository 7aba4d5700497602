"""Records each outermost call, or goes down to the modules within it."""

import copy
import os
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from bench_runner.core.limits import MAX_READ_BYTES, MAX_READ_CALLS, MAX_RECORDED_CALLS, MAX_RECORDED_WEIGHT_BYTES
from bench_runner.models.examples.outline import outline_of
from bench_runner.models.pickled import is_users_module
from bench_runner.models.state import random_state_kept, state_kept
from bench_runner.portable.arguments import Arguments, CallForm, tensors_within
from bench_runner.portable.outermost import ModuleCall, intercept, outer_calls
from bench_runner.scripts.agent import AgentContext
from bench_runner.scripts.generated import is_generate, tokens_of
from bench_runner.scripts.place import nearest_place
from bench_runner.scripts.recording.candidate import FIRST_CALL, MODULE, TOKENIZER
from bench_runner.scripts.recording.first_call import FirstCall, RandomState, excerpt_of, host_copy
from bench_runner.scripts.recording.inside import generate_calls, suitability
from bench_runner.scripts.recording.inside.drawn_weights import DrawnWeights
from bench_runner.scripts.recording.inside.file_writes import FileWrites
from bench_runner.scripts.recording.inside.generate_calls import Options
from bench_runner.scripts.recording.inside.loaders import LoaderWatch
from bench_runner.scripts.recording.inside.saving import save_module
from bench_runner.scripts.recording.inside.setting import SettingReader, mode_of
from bench_runner.scripts.recording.inside.tracks import Form, Track

_MOST_FORMS = 4  # of one module. It is saved for each.
_MOST_TRACKS = 512
_MOST_WITHOUT_WEIGHTS = 4  # of one class, since a script may make such a module anew for each call
_MOST_SAVED_BYTES = 2 * MAX_RECORDED_WEIGHT_BYTES
_OPTIMIZERS = ("sgd", "adam", "adamw", "radam", "rmsprop")


class _ThreadState(threading.local):
    within: Track | None = None  # the outermost call that is being looked into
    overhead_s = 0.0


class _Before(NamedTuple):
    """What a call may change."""

    arguments: CallForm
    random_state: RandomState
    imported: set[str]


@dataclass(frozen=True, kw_only=True)
class _OpenCall:
    """A call that is about to run, and is recorded if it ends well."""

    form: Form
    arguments: Arguments  # without the options
    options: Options | None  # of a call of `generate`
    outline: Hashable
    tensors: list[Tensor]
    copies: list[Tensor]
    before: _Before | None  # if it is the first of its form


class Recorder:
    def __init__(self, context: AgentContext) -> None:
        self._context = context
        self._lock = threading.RLock()
        self._thread = _ThreadState()
        self._tracks: list[Track] = []
        self._track_by_module: dict[tuple[int, str], Track] = {}
        self._without_weights: Counter[type] = Counter()
        self._saved_bytes = 0
        self._first_call_s: float | None = None
        self._first_backward_s: float | None = None
        self._overhead_s = 0.0
        self._is_stopping = False

        self._undoing = ExitStack()
        self._drawn = DrawnWeights(context.options["seed"], self._undoing)
        self._settings = SettingReader(context.options["thread_variables"], self._undoing)
        self._writes = FileWrites()
        self._writes.install(self._undoing)
        self._loaders = None
        if context.options["records_loaders"]:
            self._loaders = LoaderWatch(context.folder, self._as_overhead)
            self._loaders.install(self._undoing, is_wanted=lambda: not _is_another_rank())
        self._undoing.callback(register_optimizer_step_pre_hook(self._note_optimizer).remove)
        self._undoing.callback(intercept(self._handle))

    def detach(self) -> None:
        self._undoing.close()

    def report(self) -> dict[str, Any]:
        with self._lock:
            was_stopped = self._is_stopping or self._context.is_due()
            tracks = [track for track in self._tracks if track.places]
            return {
                "candidates": [asdict(track.report(was_stopped, self._loaders)) for track in tracks],
                "startup_s": (self._first_call_s or time.monotonic()) - self._context.launched_s,
                "overhead_s": self._overhead_s,
            }

    def _handle(self, call: ModuleCall) -> Any:
        self._context.note_call()
        if _is_another_rank():
            return call.proceed()
        if self._context.is_due() or self._has_seen_enough():
            self._is_stopping = True
            self._context.stop()
        assert call.look_inside is not None
        module, compiler = suitability.unwrapped(call.module)
        with self._as_overhead():
            self._first_call_s = self._first_call_s or time.monotonic()
            track = self._track_of(module, call.method)
        if track is None:
            return call.look_inside()

        open_call = None
        with self._as_overhead(track):
            track.places[nearest_place()] += 1
            if not track.obstacle:
                open_call = self._open(track, call, module, compiler)
        started_s = self._clock()
        written: list[str] = []
        if track.is_looked_into:
            with self._looking_into(track):
                output = call.look_inside()
        else:
            with self._writes.noted() as written:
                output = call.proceed()
        time_s = self._clock() - started_s
        with self._as_overhead(track):
            track.calls += 1
            track.time_s += time_s
            if open_call and not track.obstacle:
                open_call.form.time_s += time_s
                self._close(track, call, open_call, output, written)
        return output

    def _has_seen_enough(self) -> bool:
        if self._first_backward_s and time.monotonic() > self._first_backward_s + self._context.options["training_s"]:
            return True
        return self._is_stopping

    def _clock(self) -> float:
        """Returns this thread's time without our own work, once the GPU is idle."""
        if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()
        return time.perf_counter() - self._thread.overhead_s

    @contextmanager
    def _as_overhead(self, track: Track | None = None) -> Iterator[None]:
        """Holds our own work. If that fails, the track is given up, and the script goes on."""
        started_s = self._clock()
        with self._lock:
            locked_s = self._clock()
            try:
                yield
            except Exception as error:
                if track is None:
                    raise
                track.refuse(f"could not be recorded: {type(error).__name__}: {error}")
            finally:
                self._overhead_s += self._clock() - locked_s
                self._thread.overhead_s += self._clock() - started_s

    @contextmanager
    def _looking_into(self, track: Track) -> Iterator[None]:
        outer = self._thread.within
        self._thread.within = outer or track
        try:
            yield
        finally:
            self._thread.within = outer

    def _track_of(self, module: nn.Module, method: str) -> Track | None:
        """Returns None for a module that is not worth recording."""
        track = self._track_by_module.get((id(module), method))
        if track and track.module() is module:
            return track
        if len(self._tracks) >= _MOST_TRACKS or not suitability.is_a_model(module):
            return None
        outer = self._thread.within
        within = None
        if outer and outer.module() is not module:  # and not just another of its methods
            within = f"{outer.class_name}.{outer.method}"
        if within and not suitability.has_matrix_products(module):
            return None
        if not suitability.has_weights(module):
            self._without_weights[type(module)] += 1
            if self._without_weights[type(module)] > _MOST_WITHOUT_WEIGHTS:
                return None
        generates = self._context.options["records_generate"] and is_generate(module, method)
        track = Track(module, method, within, generates)
        if method != "forward" and not generates:
            track.give_way("is no single pass through a module")
        self._tracks.append(track)
        self._track_by_module[id(module), method] = track
        return track

    def _open(self, track: Track, call: ModuleCall, module: nn.Module, compiler: object) -> _OpenCall | None:
        """Copies a call's input, and saves the module if the call's form is new. None if it is not to be recorded."""
        arguments: Arguments = (call.args, call.kwargs)
        options = None
        if track.generates:
            obstacle = generate_calls.call_obstacle(module, call.kwargs)
            if obstacle:
                track.give_way(obstacle)
                return None
            arguments, values = generate_calls.split(arguments)
            options = Options.of(values)
        tensors = tensors_within(arguments)
        obstacle = suitability.input_obstacle(tensors)
        if obstacle:
            track.give_way(obstacle)
            return None
        obstacle = suitability.size_obstacle(tensors)
        if obstacle:
            track.refuse(obstacle)
            return None

        outline = outline_of(arguments)
        key: Hashable = (outline, mode_of(module))
        if track.generates:  # The module is saved with its generation config, which a script may edit.
            key = (key, outline_of(module.generation_config))
        track.forget_warm_up(key, module)
        if key not in track.forms:
            if not self._admits_form(track, module):
                return None
            folder = Path(tempfile.mkdtemp(dir=self._context.folder))
            form = Form(folder=folder, setting=self._settings.read(module, compiler, tensors))
            track.forms[key] = form
            if not _has_lazy_layers(module):
                self._save(track, form, module, CallForm.of(arguments))
        if track.obstacle:
            return None
        form = track.forms[key]
        before = None
        if not form.calls:
            before = _Before(_copied_form(arguments), RandomState.read(form.setting.device), set(sys.modules))
        copies = list(map(host_copy, tensors))
        return _OpenCall(
            form=form,
            arguments=arguments,
            options=options,
            outline=outline,
            tensors=tensors,
            copies=copies,
            before=before,
        )

    def _admits_form(self, track: Track, module: nn.Module) -> bool:
        if len(track.forms) >= _MOST_FORMS:
            if 2 * sum(form.calls for form in track.forms.values()) < track.calls:
                track.give_way("is given other arguments in most calls, beside its tensors")
            return False
        obstacle = suitability.weights_obstacle(module)
        if obstacle:
            track.refuse(obstacle)
        elif self._saved_bytes > _MOST_SAVED_BYTES and not track.forms:
            track.refuse(f"was called once {_MOST_SAVED_BYTES // 2**30} GiB of other modules had been saved")
        return not track.obstacle and self._saved_bytes <= _MOST_SAVED_BYTES

    def _save(self, track: Track, form: Form, module: nn.Module, arguments: CallForm) -> None:
        try:
            form.read_names = save_module(module, arguments, form.folder / MODULE)
        except (OSError, MemoryError):
            raise
        except Exception as error:
            track.give_way(f"cannot be pickled ({error})")
            return
        self._saved_bytes += (form.folder / MODULE).stat().st_size
        form.has_unseeded_weights = self._drawn.are_in(module)
        if track.generates:
            generate_calls.keep_tokenizer(module, form.folder / TOKENIZER)

    def _close(self, track: Track, call: ModuleCall, open_call: _OpenCall, output: Any, written: list[str]) -> None:
        """Keeps a call that has run, unless it turns out that it cannot be replayed."""
        form = open_call.form
        before = open_call.before
        module = track.module()
        assert module is not None
        if track.generates:
            output = tokens_of(output)
        obstacle = _change_obstacle(call, open_call) or suitability.output_obstacle(output)
        if track.generates and output is None:
            obstacle = "returns no tokens"
        if written and not form.setting.compiled:
            obstacle = f"writes the file {written[0]} when it is called"
        if obstacle:
            track.give_way(obstacle)
        elif before and not form.calls:
            torch.save(FirstCall(open_call.copies, before.random_state, excerpt_of(output)), form.folder / FIRST_CALL)
            if not (form.folder / MODULE).exists() or _has_imported_users_code(before.imported):
                self._save(track, form, module, before.arguments)
        if track.obstacle:
            if before:
                _repeat(call, before.arguments, open_call)
            return

        form.add(open_call.copies, open_call.options)
        if track.generates:
            form.silenced.update(generate_calls.listeners_in(call.kwargs))
        if self._loaders:
            form.batch_use.note(open_call.copies, self._loaders)
        self._trim_pools(form)
        form.watch_for_backward(output)
        if form.calls.bit_count() == 1:
            form.compare_weights(module)
        if form.has_backward:
            self._first_backward_s = self._first_backward_s or time.monotonic()
        self._is_stopping |= form.calls >= MAX_RECORDED_CALLS

    def _trim_pools(self, form: Form) -> None:
        if len(form.pool.calls.kept) > MAX_READ_CALLS:
            form.pool.drop_one()
        pools = [form.pool for track in self._tracks for form in track.forms.values()]
        while sum(pool.nbytes for pool in pools) > MAX_READ_BYTES:
            largest = max(pools, key=lambda pool: pool.nbytes)
            if not largest.drop_one():
                pools.remove(largest)

    def _note_optimizer(self, optimizer: torch.optim.Optimizer, *arguments: object) -> None:
        name = type(optimizer).__name__.lower()
        if torch.compiler.is_compiling() or name not in _OPTIMIZERS:
            return
        keys = {"optimizer": name}
        if name in ("sgd", "rmsprop"):
            keys["momentum"] = str(float(optimizer.param_groups[0].get("momentum", 0)))
        updated = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        for track in list(self._tracks):
            module = track.module()
            if module is not None and not track.optimizer and not updated.isdisjoint(map(id, module.parameters())):
                track.optimizer = keys


def _is_another_rank() -> bool:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank() != 0
    return "LOCAL_RANK" in os.environ and os.environ.get("RANK", "0") != "0"


def _has_lazy_layers(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers())))


def _has_imported_users_code(imported_before: set[str]) -> bool:
    return any(is_users_module(name, sys.modules[name]) for name in set(sys.modules) - imported_before)


def _change_obstacle(call: ModuleCall, open_call: _OpenCall) -> str | None:
    arguments = open_call.arguments
    has_same_tensors = list(map(id, tensors_within(arguments))) == list(map(id, open_call.tensors))
    if not has_same_tensors or outline_of(arguments) != open_call.outline:
        return "changes what it is given, such as a dict or a cache"
    if open_call.options:
        return generate_calls.state_obstacle(open_call.options, call.kwargs)
    return None


def _copied_form(arguments: Arguments) -> CallForm:
    """Returns the call's form, which shares no container with it. An empty cache holds no tensor yet."""
    args, kwargs = arguments
    shared = [*tensors_within(arguments), *filter(callable, (*args, *kwargs.values()))]
    return CallForm.of(copy.deepcopy(arguments, {id(value): value for value in shared}))


def _repeat(call: ModuleCall, arguments: CallForm, open_call: _OpenCall) -> None:
    """Makes a call again on its copies, now to look inside it. The script may never make another."""
    tensors = [saved.to(x.device) for saved, x in zip(open_call.copies, open_call.tensors, strict=True)]
    args, kwargs = arguments.filled(tensors)
    module: Any = call.module
    with suppress(Exception), state_kept(module), random_state_kept(), outer_calls():
        if open_call.options:
            module.generate(*args, **kwargs, **open_call.options.values())
        else:
            module(*args, **kwargs)
