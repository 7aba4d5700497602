"""Runs the probes of `tune` and `fit` as stored experiments, unless the store has their answer already."""

import math
from collections.abc import Iterator
from functools import partial

from bench_runner.config import keys
from bench_runner.config.config import Config
from bench_runner.config.experiment import Experiment
from bench_runner.core.row import Row, value_of
from bench_runner.devices.spec import kind_of
from bench_runner.memory.prediction import Predictor, Probed, memory_probe
from bench_runner.protocol import Allocations
from bench_runner.run.incremental import IncrementalSweep
from bench_runner.run.machine import Devices
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.status import Status
from bench_runner.store.allocations import load_allocations
from bench_runner.store.rows import signature_rows, without_shell_lines
from bench_runner.store.settings import was_cut_off
from bench_runner.store.store import Store

_MACHINE_COLUMNS = ("device_name", "cpu_name", "cpu_count", "torch_version", "libraries", "bench_runner_version")
_ANSWERS = (Status.OK, Status.MISMATCH)
_NOT_MEASURABLE = "Its memory cannot be measured on this system."


class ProbeCache:
    """The probes of one sweep. Whether a stored row still answers a probe depends on what the probe is for.

    - A time holds only for its moment. So a timed probe takes only a row of the same sweep, from before an interruption
      or from another of its jobs, and takes each row once.
    - Allocations are the same in every run. So a memory probe takes a row of any sweep from the same kind of machine.
    """

    def __init__(self, store: Store, sweep: IncrementalSweep, devices: Devices) -> None:
        self._store = store
        self._sweep = sweep
        self._devices = devices
        self._unused_rows = list(sweep.earlier)

    def has_timed(self, experiment: Experiment) -> bool:
        """Whether `timed` would run nothing."""
        return self._find_timed(experiment) is not None

    def timed(self, experiment: Experiment) -> Row:
        """Returns the row of an experiment with one benchmark."""
        row = self._find_timed(experiment)
        if row is None:
            return self._run(experiment)
        self._unused_rows.remove(row)
        return row

    def predictor(self, config: Config, benchmark: str) -> Predictor:
        """Returns a predictor whose memory probes go through this cache. Raises WorkerFailed if there is no model."""
        kind = kind_of(self._devices.resolve(config.device_of(benchmark)))
        extent = self._sweep.extent(config, benchmark)
        return Predictor(config, benchmark, extent, kind, run_probe=partial(self._probe_memory, benchmark))

    def check(self, benchmark: str, config: Config) -> str | None:
        """Verifies a probe against eager fp32 with a plain step, and returns why it failed, if it did."""
        experiment = memory_probe(config, verifies=True)
        stored = self._rows_that_hold(experiment, config.device_of(benchmark))
        row = next((row for row in stored if row["verification"]), None) or self._run(experiment)
        return row["error"]

    def allocations_of(self, row: Row) -> Allocations | None:
        """Returns the allocations that a run saved beside its record."""
        return load_allocations(self._store.log_path(row["signature"], row["run_id"]), row["benchmark"])

    def _run(self, experiment: Experiment) -> Row:
        (row,) = self._sweep.run(self._sweep.add(experiment))
        return row

    def _find_timed(self, experiment: Experiment) -> Row | None:
        return next((row for row in self._unused_rows if self._is_same_run(row, experiment)), None)

    def _is_same_run(self, row: Row, experiment: Experiment) -> bool:
        """Whether a row has the experiment's config, code and device. Its timeout matters only if it was cut off."""
        plain = experiment.plain
        rows_timeout_s = row["config"]["timeout_s"]
        if row["config"] != without_shell_lines(plain) | {"timeout_s": rows_timeout_s}:
            return False
        if was_cut_off(row) and (plain["timeout_s"] or math.inf) > rows_timeout_s:
            return False
        if not self._sweep.has_code_of(plain, row):
            return False
        machine = self._devices.describe(self._devices.resolve(plain["device"]))
        return bool(row["device_name"] == machine["device_name"])

    def _probe_memory(self, benchmark: str, config: Config) -> Probed:
        experiment = memory_probe(config)
        stored = self._find_allocations(experiment, config.device_of(benchmark))
        if stored:
            return stored
        row = self._run(experiment)
        allocations = row["time_s"] is not None and self.allocations_of(row)
        if allocations:
            return allocations, row
        if row["status"] == Status.OK:
            raise WorkerFailed(Status.ERROR, row["error"] or _NOT_MEASURABLE)
        raise WorkerFailed(Status(row["status"]), row["error"] or _NOT_MEASURABLE)

    def _find_allocations(self, experiment: Experiment, device: str) -> Probed | None:
        for row in self._rows_that_hold(experiment, device):
            allocations = row["status"] == Status.OK and self.allocations_of(row)
            if allocations:
                return allocations, row
        return None

    def _rows_that_hold(self, experiment: Experiment, device: str) -> Iterator[Row]:
        """Yields the stored rows of a memory probe that running it again would only repeat, the latest first."""
        machine = self._devices.describe(self._devices.resolve(device))
        # The user's code may read anything, so it depends on more than a signature says.
        signature_says_all = not keys.runs_code(experiment.plain)
        for row in reversed(signature_rows(self._store, experiment.signature)):
            is_same_machine = all(value_of(row, name) == machine[name] for name in _MACHINE_COLUMNS)
            still_holds = signature_says_all and is_same_machine and row["process_memory_bytes"]
            if row["status"] in _ANSWERS and (still_holds or self._sweep.is_from_this_command(row)):
                yield row
