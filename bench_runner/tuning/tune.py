"""Runs a `tune` command: takes the devices and a sweep, starts the search, and exports its answer.

On this machine that is `open_session`, `claim_sweep`, `TuneSession.search` and `TuneSession.export`, in that order.
`jobs` spreads the same steps over a cluster.
"""

import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from bench_runner.config import keys
from bench_runner.config.config import Timing
from bench_runner.core import units
from bench_runner.devices.host_memory import room_bytes
from bench_runner.devices.spec import CPU, kind_of
from bench_runner.exporting.effort import Effort
from bench_runner.exporting.export import ExportOptions, check_weights, export_row
from bench_runner.exporting.record import ExportRecord
from bench_runner.memory.probe_cache import ProbeCache
from bench_runner.run.free_gpus import avoiding_busy_gpus
from bench_runner.run.incremental import IncrementalSweep, incremental_sweep
from bench_runner.run.listener import Listener
from bench_runner.run.local import machine
from bench_runner.run.machine import Devices
from bench_runner.run.preflight import check_and_fetch
from bench_runner.run.sweep import device_kind_for, new_sweep
from bench_runner.run.workers.factory import RunContext
from bench_runner.run.workers.process import Deadline, WorkerFailed
from bench_runner.store.store import Store
from bench_runner.store.sweep import Sweep
from bench_runner.tuning import stored
from bench_runner.tuning.budget import Budget
from bench_runner.tuning.limits import Limits, MemoryBound
from bench_runner.tuning.memory_plans import with_memory_plans
from bench_runner.tuning.plan import SearchPlan
from bench_runner.tuning.prober import SweepProber
from bench_runner.tuning.result import TuneResult
from bench_runner.tuning.search import Search
from bench_runner.tuning.stage import Stage, stage_of
from bench_runner.tuning.traits import candidates_of

_SHARE_FOR_AN_ARRAY = 1 / 3  # of the budget. After that, a job of the array starts no more probes.


@dataclass(frozen=True, kw_only=True)
class TuneSession:
    """One process's work on a search. It holds the workers, so that the export finds the answer's graph cached."""

    store: Store
    plan: SearchPlan
    devices: Devices
    listener: Listener
    budget: Budget
    is_in_job: bool

    def search(self, sweep: Sweep, offers_resume: bool = True) -> TuneResult:
        """Runs the search, or the rest of it, and stores its answer in the sweep's folder."""
        try:
            with incremental_sweep(self.store, sweep, self.devices, self.listener) as incremental:
                search, prober = self._prepare(incremental)
                result = search.run()
                scores = prober.scorer.score_front(result)
        except KeyboardInterrupt:
            if not self.is_in_job:
                other_way = f", or: bench-runner resume {sweep.id}" if offers_resume else "."
                self.listener.note(f"To go on, run the same command{other_way}")
            raise
        hints = dict.fromkeys([*prober.plan.hints, *result.hints, *prober.hints, *prober.scorer.hints])
        result = replace(result, scores=scores, hints=list(hints), elapsed_s=self.budget.spent_s)
        stored.save_answer(sweep, prober.plan, result)
        return result

    def export(self, result: TuneResult, page: Callable[[ExportRecord], str]) -> ExportRecord | None:
        """Exports the answer, if there is one and `--out` was given. `page` gives the text of its README."""
        row = result.winner
        if not (row and self.plan.out):
            return None
        # The export is timed with the effort of the confirming run, if there was time for one.
        timing = self.plan.config.timing
        if stage_of(row) is Stage.CONFIRM:
            timing = Timing.model_validate(row["config"]["timing"])
        if self.plan.extends_claim:  # In a few seconds, a replay's pairs have too few calls in common.
            timing = timing.model_copy(update={"budget_s": max(timing.budget_s, self.budget.for_a_claim_s)})
        options = replace(self._export_options, effort=Effort(timing=timing, timeout_s=self.plan.config.timeout_s))
        self.listener.began("exporting the answer")
        try:
            return export_row(
                self.store,
                row,
                Path(self.plan.out),
                options=options,
                listener=self.listener,
                page=page,
                devices=self.devices,
            )
        except KeyboardInterrupt:
            words = ["bench-runner", "export", row["signature"], "--out", "DIR"]
            if self.plan.untrained:
                words.append("--untrained")
            words.append(f"output_dir={self.store.root}")
            self.listener.note(f"The search has ended. To export its answer: {shlex.join(words)}")
            raise

    def plan_screening(self, sweep: Sweep) -> None:
        """Runs the baseline's probes, and adds the other candidates' first probes to the sweep without running them."""
        with incremental_sweep(self.store, sweep, self.devices, self.listener) as incremental:
            search, prober = self._prepare(incremental)
            for probe in search.screening_probes():
                if not prober.is_stored(probe):
                    incremental.add(prober.experiment_for(probe))

    def screen_share(self, sweep: Sweep, index: int, count: int) -> None:
        """Runs the `index`th of `count` equal shares of the probes that `plan_screening` added."""
        with incremental_sweep(self.store, sweep, self.devices, self.listener) as incremental:
            finished = {row["position"] for row in incremental.earlier}
            for position in range(index, len(sweep.experiments), count):
                if position not in finished and self.budget.spent_s < _SHARE_FOR_AN_ARRAY * self.budget.limit_s:
                    incremental.run(position)

    def _prepare(self, incremental: IncrementalSweep) -> tuple[Search, SweepProber]:
        """Settles what depends on this machine and on the built model, and returns the search with its prober."""
        plan = self.plan
        limits = self._limits_here()
        self.listener.began("building the model")
        if plan.out:
            self._refuse_what_cannot_be_exported()
        if keys.runs_code(plan.experiments[0].plain):
            incremental.forget_other_models(plan.config, plan.benchmark)
        self.budget.charge(incremental.earlier)
        cache = ProbeCache(self.store, incremental, self.devices)
        memory = self._memory_bound(limits)
        if plan.plans_memory:
            self.listener.note(f"Predicting what {plan.sizes.label(plan.least)} needs.")
            plan = with_memory_plans(plan, cache, memory)
        prober = SweepProber(plan, cache, memory, self.budget, self.listener)
        search = Search(
            candidates_of(plan),
            prober,
            sizes=plan.sizes,
            limits=limits,
            budget=self.budget,
            setting_tweaks=plan.tweaks,
            larger_batches=plan.larger_batches,
            note=self.listener.note,
        )
        return search, prober

    def _limits_here(self) -> Limits:
        """Returns the plan's limits. A CPU always gets one on memory, since running out harms other programs."""
        limits = self.plan.limits
        device = self.devices.resolve(self.plan.config.device)
        if kind_of(device).is_accelerator or limits.memory_bytes or self.plan.config.memory_limit:
            return limits
        memory_bytes = max(1, room_bytes() // 4)
        self.listener.note(f"Without --max-memory, the limit on a CPU is {units.size(memory_bytes)}.")
        return replace(limits, memory_bytes=memory_bytes)

    def _memory_bound(self, limits: Limits) -> MemoryBound:
        card_bytes = self.devices.describe(self.devices.resolve(self.plan.config.device)).get("device_memory_bytes")
        limit_bytes = min(filter(None, (limits.memory_bytes, self.plan.config.memory_limit, card_bytes)))
        return MemoryBound(limit_bytes, counts_process=limit_bytes == limits.memory_bytes)

    @property
    def _export_options(self) -> ExportOptions:
        return ExportOptions(may_be_untrained=self.plan.untrained, keeps_samples=self.plan.keep_samples)

    def _refuse_what_cannot_be_exported(self) -> None:
        """Raises before the search what the export would raise after it."""
        config = self.plan.config
        self.devices.pool.wait_until_ready()
        context = RunContext(self.devices.pool, CPU.name, Path(os.devnull), Deadline(config.timeout_s))
        with suppress(WorkerFailed):  # If the model does not build, the first probe says why.
            check_weights(config, self.plan.benchmark, context, self._export_options)


@contextmanager
def open_session(
    store: Store, plan: SearchPlan, listener: Listener, is_in_job: bool = False, grace_s: float = 0.0
) -> Iterator[TuneSession]:
    """Starts the budget's clock and the workers."""
    budget = Budget(plan.budget_s, exports=bool(plan.out), grace_s=max(grace_s, plan.grace_s))
    granted_kind = None
    if is_in_job:
        granted_kind = device_kind_for(plan.config)
    else:
        listener.began("fetching the model")
        check_and_fetch(store, plan.experiments)  # A job's were checked when it was submitted.
    listener.began("starting the workers")
    with (
        machine(plan.experiments, granted_kind) as all_devices,
        avoiding_busy_gpus(all_devices, [plan.config], listener.note) as devices,
    ):
        yield TuneSession(
            store=store, plan=plan, devices=devices, listener=listener, budget=budget, is_in_job=is_in_job
        )


@contextmanager
def claim_sweep(
    store: Store, plan: SearchPlan, command: str, listener: Listener, resumed: Sweep | None = None
) -> Iterator[Sweep]:
    """Yields the sweep for a search: `resumed`, or else an interrupted one of the same search, or else a new one."""
    sweep = resumed or stored.find_interrupted(store, plan)
    with ExitStack() as claim:
        if sweep:
            claim.enter_context(sweep.claimed())
            listener.note(f"Going on with the search of sweep {sweep.id}.")
        else:
            sweep = claim.enter_context(new_sweep(store, [], plan.config.name, command))
        stored.save_plan(sweep, plan)
        yield sweep
