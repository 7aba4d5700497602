"""Runs the probes of a prediction as stored experiments, or finds them in the store."""

from functools import partial

from bench_runner.config import keys
from bench_runner.config.config import PROBE_TIMING, Config
from bench_runner.config.experiment import Experiment
from bench_runner.config.signature import signature
from bench_runner.core.row import Row
from bench_runner.core.tree import Tree
from bench_runner.devices.spec import kind_of
from bench_runner.memory.prediction import Predictor, Probed
from bench_runner.protocol import Allocations
from bench_runner.run.incremental import IncrementalSweep
from bench_runner.run.machine import Devices
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.status import Status
from bench_runner.store.allocations import load_allocations
from bench_runner.store.rows import signature_rows
from bench_runner.store.store import Store

_SAME_MACHINE = ("device_name", "cpu_name", "cpu_count", "torch_version", "libraries", "bench_runner_version")


def allocations_in(store: Store, row: Row) -> Allocations | None:
    return load_allocations(store.log_path(row["signature"], row["run_id"]), row["benchmark"])


class StoredProbes:
    def __init__(self, store: Store, run: IncrementalSweep, devices: Devices) -> None:
        self._store, self._run, self.devices = store, run, devices

    def predictor(self, config: Config, benchmark: str) -> Predictor:
        """Raises WorkerFailed if the model cannot be built."""
        kind = kind_of(self.devices.resolve(config.device_of(benchmark)))
        extent = self._run.extent(config, benchmark)
        return Predictor(config, benchmark, extent, kind, partial(self._probe, benchmark))

    def _probe(self, benchmark: str, config: Config) -> Probed:
        plain: Tree = config.plain() | {"memory_limit": None, "profile": False, "save_artifact": False, "swept": None}
        plain |= {"timing": plain["timing"] | PROBE_TIMING, "verify": plain["verify"] | {"enabled": False}}
        experiment = Experiment(signature(plain), plain)
        machine = self.devices.describe(self.devices.resolve(config.device_of(benchmark)))
        may_read_anything = bool(keys.runs_code(plain))  # The user's code depends on more than a signature says.
        for row in reversed(signature_rows(self._store, experiment.signature)):
            is_same_machine = all(row[name] == machine[name] for name in _SAME_MACHINE)
            is_current = self._run.is_own(row) or (
                is_same_machine and not may_read_anything and row["process_memory_bytes"]
            )
            if is_current and row["status"] == Status.OK and (allocations := allocations_in(self._store, row)):
                return allocations, row
        (row,) = self._run.run(self._run.add(experiment))
        if row["time_s"] is None or not (allocations := allocations_in(self._store, row)):
            status = Status.ERROR if row["status"] == Status.OK else Status(row["status"])
            raise WorkerFailed(status, row["error"] or "Its memory cannot be measured on this system.")
        return allocations, row
