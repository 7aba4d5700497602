"""Notes where each DataLoader is made, and how long the script waits for it."""

import contextlib
import functools
import time
import weakref
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader

from bench_runner.portable.wrapping import hide_frame, replace
from bench_runner.profiling.findings.inside.cores import cpu_time_s
from bench_runner.profiling.findings.observed import Loader
from bench_runner.scripts.place import Place, user_place

_POLL_S = 0.2


@dataclass
class _WorkerLoad:
    """The CPU time of a loader's workers, read now and then."""

    polled_s: float = 0.0
    cpu_s_by_pid: dict[int, float] = field(default_factory=dict)
    cpu_s: float = 0.0
    wall_s: float = 0.0

    def poll(self, iterator: object) -> None:
        now_s = time.monotonic()
        if now_s - self.polled_s < _POLL_S:
            return
        readings = {worker.pid: cpu_time_s(worker.pid) for worker in getattr(iterator, "_workers", [])}
        current = {pid: seconds for pid, seconds in readings.items() if seconds is not None}
        if self.cpu_s_by_pid and current:
            self.cpu_s += sum(seconds - self.cpu_s_by_pid.get(pid, 0.0) for pid, seconds in current.items())
            self.wall_s += now_s - self.polled_s
        self.cpu_s_by_pid = current
        self.polled_s = now_s


class LoaderLog:
    def __init__(self) -> None:
        self.loaders: dict[Place, Loader] = {}
        self._loads: dict[Place, _WorkerLoad] = {}
        self._made_at: dict[int, Place] = {}  # by id, since a subclass need not be hashable
        self._last_used: dict[Place, weakref.ref[DataLoader[Any]]] = {}

    def note_constructions(self, undoing: contextlib.ExitStack) -> None:
        """Starts to note the line that makes each DataLoader."""
        original = DataLoader.__init__

        @functools.wraps(original)
        def construct(loader: DataLoader[Any], *args: Any, **kwargs: Any) -> None:
            with contextlib.suppress(Exception):
                self._note_construction(loader)
            try:
                original(loader, *args, **kwargs)
            except BaseException as error:
                hide_frame(error)
                raise

        replace(undoing, DataLoader, "__init__", construct)

    def _note_construction(self, loader: DataLoader[Any]) -> None:
        place = user_place()
        if place is not None:
            self._made_at[id(loader)] = place
            weakref.finalize(loader, self._made_at.pop, id(loader), None)

    def note_batch(
        self,
        loader: DataLoader[Any],
        iterator: object,
        loop: Place,
        *,
        wait_s: float,
        cpu_s: float,
        is_first: bool,
        is_timed: bool,
    ) -> None:
        place = self._made_at.get(id(loader), loop)
        use = self.loaders.get(place)
        if use is None:
            use = self._add(loader, place, loop)
        elif self._last_used[place]() is not loader:
            use.instances += 1
            self._last_used[place] = weakref.ref(loader)
        if loop not in use.loops:
            use.loops.append(loop)
        if use.workers:
            load = self._loads[place]
            load.poll(iterator)
            use.busy_cores = load.cpu_s / max(load.wall_s, _POLL_S)
        if not is_timed:
            return
        use.batches += 1
        use.wait_s += wait_s
        use.cpu_s += cpu_s
        if is_first:
            use.restarts += 1
            use.restart_wait_s += wait_s

    def busy_cores(self) -> float:
        """Returns the cores that the busiest loader's workers use."""
        return max((use.busy_cores for use in list(self.loaders.values())), default=0.0)

    def _add(self, loader: DataLoader[Any], place: Place, loop: Place) -> Loader:
        self._loads[place] = _WorkerLoad()
        self._last_used[place] = weakref.ref(loader)
        self.loaders[place] = Loader(
            place=place,
            loops=[loop],
            workers=int(loader.num_workers),
            is_persistent=bool(loader.persistent_workers),
            pins_memory=bool(loader.pin_memory),
            batch_size=loader.batch_size,
        )
        return self.loaders[place]
