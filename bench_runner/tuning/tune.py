"""Runs a search: here, or in jobs that share out its candidates."""

import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from bench_runner.config import keys
from bench_runner.config.baseline import variant_of
from bench_runner.config.labels import optimize_label, precision_label
from bench_runner.config.variants import typed
from bench_runner.core import units
from bench_runner.devices.host_memory import room_bytes
from bench_runner.devices.spec import CPU, kind_of
from bench_runner.exporting.export import check_weights, export
from bench_runner.exporting.record import ExportRecord
from bench_runner.memory.stored_probes import StoredProbes
from bench_runner.run.free_gpus import avoiding_busy_gpus
from bench_runner.run.incremental import growing
from bench_runner.run.launcher import launcher_for
from bench_runner.run.listener import Listener
from bench_runner.run.local import machine
from bench_runner.run.machine import Devices
from bench_runner.run.preflight import check_and_fetch
from bench_runner.run.slurm.spec import SlurmSpec
from bench_runner.run.sweep import Outcome, device_kind_for, new_sweep
from bench_runner.run.workers.factory import RunContext
from bench_runner.run.workers.process import Deadline, WorkerFailed
from bench_runner.store.store import Store
from bench_runner.store.sweep import Sweep
from bench_runner.tuning import stored
from bench_runner.tuning.budget import Budget
from bench_runner.tuning.candidates import Candidate, Rival, Traits
from bench_runner.tuning.defaults import cost_of
from bench_runner.tuning.limits import Limits
from bench_runner.tuning.memory_plans import with_mixes
from bench_runner.tuning.options import Search
from bench_runner.tuning.probes import Prober
from bench_runner.tuning.scores import Scores
from bench_runner.tuning.search import Strategy, Tuner
from bench_runner.tuning.size_guesses import guess_largest
from bench_runner.tuning.stored import Found

_MOST_JOBS = 8
Share = tuple[int, int]  # of the candidates: which of how many. (0, 0) plans them.


@dataclass(frozen=True)
class Tuned:
    """A search that has ended, with its workers still there."""

    store: Store
    sweep: Sweep
    search: Search
    found: Found
    devices: Devices

    def export(self, listener: Listener, page: Callable[[ExportRecord], str]) -> ExportRecord | None:
        """With the effort of the run that confirmed it."""
        row, out = self.found.tuning.winner, self.search.out
        if not (row and out):
            return None
        plain = row["config"] if row["config"]["verify"].get("stage") else self.search.experiments[0].plain
        effort = [f"timing.{name}={value}" for name, value in plain["timing"].items()]
        effort.append(f"timeout_s={self.search.config.timeout_s or 'null'}")
        try:
            return export(self.store, row, Path(out), effort, listener, page, self.search.export_options, self.devices)
        except KeyboardInterrupt:
            flags = " --untrained" * self.search.untrained + " " + shlex.quote(f"output_dir={self.store.root}")
            listener.note(
                f"The search has ended. To export its answer: bench-runner export {row['signature']} --out DIR{flags}"
            )
            raise


class _Planned(Exception):
    """The candidates' probes are in the plan, for other jobs to run."""


@contextmanager
def tune_here(
    store: Store, search: Search, command: str, listener: Listener, sweep: Sweep | None = None
) -> Iterator[Tuned]:
    """Goes on with `sweep`, or with an interrupted one of the same search."""
    budget = Budget(search.budget_s, bool(search.out))
    check_and_fetch(store, search.experiments)
    with _devices(search, listener, False) as devices:
        with _sweep_for(store, search, command, listener, sweep) as sweep:
            try:
                found = _tune(store, sweep, search, devices, listener, budget)
            except KeyboardInterrupt:
                listener.note(f"To go on, run the same command, or: bench-runner resume {sweep.id}")
                raise
        yield Tuned(store, sweep, search, found, devices)


def submit_tuning(
    store: Store, search: Search, command: str, listener: Listener, job: Callable[..., int], sweep: Sweep | None = None
) -> Outcome:
    """`job` is called on a node with the sweep's folder and the search, and with a `share` unless it is to finish."""
    check_and_fetch(store, search.experiments)
    spec = search.config.launcher
    launcher = launcher_for(spec, store, listener)
    plain = asdict(replace(search, experiments=launcher.prepare_command(search.experiments)))
    most = min(spec.jobs or _MOST_JOBS, spec.array_parallelism) if isinstance(spec, SlurmSpec) else 1
    count = min(most, len(search.experiments) - 1)
    with _sweep_for(store, search, command, listener, sweep) as sweep:
        whole = partial(job, str(sweep.folder), plain)
        shared = [[partial(whole, share=(0, 0))], [partial(whole, share=(own, count)) for own in range(count)]]
        return Outcome(sweep, submission=launcher.submit_stages(sweep, [*shared * (count > 1), [whole]]))


@contextmanager
def tune_in_job(store: Store, sweep: Sweep, search: Search, listener: Listener) -> Iterator[Tuned]:
    budget = Budget(search.budget_s, bool(search.out))
    with _devices(search, listener, True) as devices:
        yield Tuned(store, sweep, search, _tune(store, sweep, search, devices, listener, budget), devices)


def do_share(store: Store, sweep: Sweep, search: Search, listener: Listener, share: Share) -> None:
    budget, (own, count) = Budget(search.budget_s, bool(search.out)), share
    with _devices(search, listener, True) as devices:
        if not count:
            with suppress(_Planned):
                _tune(store, sweep, search, devices, listener, budget, plans_only=True)
            return
        with growing(store, sweep, devices, listener) as measure:
            done = {row["position"] for row in measure.earlier}
            for position in range(own, len(sweep.experiments), count):
                if position not in done and budget.spent_s < budget.limit_s / 3:
                    measure.run(position)


@contextmanager
def _devices(search: Search, listener: Listener, is_in_job: bool) -> Iterator[Devices]:
    with (
        machine(search.experiments, device_kind_for(search.config) if is_in_job else None) as devices,
        avoiding_busy_gpus(devices, [search.config], listener.note) as devices,
    ):
        yield devices


@contextmanager
def _sweep_for(store: Store, search: Search, command: str, listener: Listener, sweep: Sweep | None) -> Iterator[Sweep]:
    with ExitStack() as held:
        if sweep := sweep or stored.unfinished(store, search):
            held.enter_context(sweep.claimed())
            listener.note(f"Going on with the search of sweep {sweep.id}.")
        else:
            sweep = held.enter_context(new_sweep(store, [], search.config.name, command))
        stored.save_question(sweep, search)
        yield sweep


def _tune(
    store: Store,
    sweep: Sweep,
    search: Search,
    devices: Devices,
    listener: Listener,
    budget: Budget,
    plans_only: bool = False,
) -> Found:
    limits = search.limits
    with growing(store, sweep, devices, listener) as measure:
        # A machine that runs out of memory takes other programs with it.
        device, given = devices.resolve(search.config.device), [limits.memory_bytes, search.config.memory_limit]
        if not (kind_of(device).is_accelerator or any(given)):
            limits = Limits(max(1, room_bytes() // 4), limits.latency_s)
            listener.note(f"Without --max-memory, the limit on a CPU is {units.size(limits.memory_bytes or 0)}.")
        if search.out:
            _refuse_what_cannot_be_exported(search, devices)
        if keys.runs_code(search.experiments[0].plain):
            measure.forget_other_models(search.config, search.benchmark)
        budget.charge(measure.earlier)
        bounds = [limits.memory_bytes, search.config.memory_limit, devices.describe(device).get("device_memory_bytes")]
        limit_bytes = min(filter(None, bounds))
        if search.may_mix:
            listener.note(f"Predicting what batch_size={search.least * search.step} needs.")
            search = with_mixes(
                search, StoredProbes(store, measure, devices), limit_bytes, limit_bytes == limits.memory_bytes
            )
        prober = Prober(search, measure, budget, listener)

        def plan(candidates: Sequence[Candidate], rival: Rival) -> None:
            if plans_only:
                for candidate in candidates:
                    if not prober.is_stored(candidate, rival.size, rival):
                        measure.add(prober.experiment(candidate, rival.size, rival))
                raise _Planned

        def announce(leader: Candidate) -> None:
            size = (leader.best or 0) * search.step
            listener.note(f"Best so far: {leader.name} at {search.key}={size}, {leader.gain:.2f}x.")

        names, traits = zip(*(_describe(search, index) for index in range(len(search.experiments))), strict=True)
        hooks = (
            prober.ladders,
            prober.obstacle,
            prober.is_stored,
            plan,
            announce,
            partial(guess_largest, store, search, limit_bytes, limit_bytes == limits.memory_bytes),
        )
        scores = Scores(search, prober, budget)
        strategy = Strategy(search.finds_largest, traits, budget, *hooks, drop_of=scores.drop_of)
        tuning = Tuner(names, prober, limits, search.least, search.most, search.surely_enough, strategy).run()
        by_run = scores.of_front(tuning)
    found = Found(tuning, by_run, list(prober.quality.hints), budget.spent_s)
    stored.save_answer(sweep, search, found)
    return found


def _refuse_what_cannot_be_exported(search: Search, devices: Devices) -> None:
    """Before the search, not after it. If the model does not build, the first probe says why."""
    devices.pool.wait_until_ready()
    config, site = (
        search.config,
        RunContext(devices.pool, CPU.name, Path(os.devnull), Deadline(search.config.timeout_s)),
    )
    with suppress(WorkerFailed):
        check_weights(config, search.benchmark, site, search.export_options)


def _describe(search: Search, index: int) -> tuple[str, Traits]:
    experiment = search.experiments[index]
    config, plain = experiment.config, experiment.plain
    variant, is_optional = typed(variant_of(config, search.benchmark)), not search.is_listed
    is_optional = is_optional and not config.setting.is_out_of_the_box
    traits = Traits(precision_label(plain), optimize_label(plain), variant, cost_of(config), is_optional)
    return f"{config.setting.label(with_keys=False)} {variant}".strip(), traits
