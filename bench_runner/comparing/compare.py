"""Works out what `compare` was asked: which rows face each other, and for a live comparison how each is run."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench_runner.comparing.comparison import Comparison, Gate, Side, compare_stored, match, without_latest_run
from bench_runner.comparing.live import open_arena
from bench_runner.comparing.sides import GATE_BUDGET_S, LIVE_BUDGET_S, CompareOptions, Party, with_origins
from bench_runner.config.compose.composer import Composer
from bench_runner.config.compose.hydra_launcher import translate_override
from bench_runner.config.compose.overrides import apply_change, parse_override
from bench_runner.config.experiment import Experiment
from bench_runner.config.planning.planner import Planner
from bench_runner.config.validation import validate
from bench_runner.core import tree
from bench_runner.core.errors import UsageError
from bench_runner.core.row import Row
from bench_runner.devices.spec import CPU, DeviceKind
from bench_runner.run.launcher import JobCommand
from bench_runner.run.listener import Listener
from bench_runner.run.originals import Original, checked_config, require_trust
from bench_runner.run.preflight import check_and_fetch
from bench_runner.run.sweep import Outcome, device_kind_for, submit_as_job
from bench_runner.store.record import RunId
from bench_runner.store.rows import experiment_of, planned_row, signature_rows, sweep_rows
from bench_runner.store.store import Store
from bench_runner.store.sweep import Sweep
from bench_runner.timing.sequential import StoppingRule
from bench_runner.timing.verdict import confidence_for

_LIVE_KEYS = ("timing", "timeout_s", "device")
_OWN_TIMING = {"warmup": "auto", "iterations": "auto", "processes": "auto", "target": 0.02}
_LEAST_TIMEOUT_S = 3600.0
_FOR_SLOW_STARTS = 4  # times the budget, or it would hold too few pairs for a verdict


def budget_for(gate: Gate) -> float:
    """For each row."""
    return GATE_BUDGET_S if gate.is_set else LIVE_BUDGET_S


def compare_as_stored(store: Store, parties: Sequence[Party], terms: CompareOptions, drift: float) -> list[Comparison]:
    if (
        terms.overrides
        or terms.import_from
        or terms.carried
        or any(party.names_code or party.python for party in parties)
    ):
        raise UsageError("A commit, a checkout, a Python or a setting applies only to a new measurement. Add --live.")
    a, b = (load_side(store, party.name).on(party.device) for party in parties)
    if a == b and a.is_one_experiment:
        a = without_latest_run(a, parties[0].name)
    return compare_stored(match(a, b, all(party.device for party in parties)), drift)


@dataclass(frozen=True)
class LiveComparison:
    """Its fields can be sent to a compute node."""

    pairs: list[tuple[Row, Row | None]]
    pythons: list[str | None]

    @classmethod
    def plan(
        cls, store: Store, parties: Sequence[Party], terms: CompareOptions, composer: Composer
    ) -> "LiveComparison":
        a, b = (_runnable(store, party, terms, composer) for party in parties)
        pairs = match(a, b, across_devices=True)
        if terms.carried and all(party.ref is None for party in parties):
            raise UsageError("--carry adds a file to a commit. Add --a-ref or --b-ref.")
        if any(party.names_code for party in parties):
            pairs = [with_origins((one, other), parties, terms) if other else (one, None) for one, other in pairs]
        elif terms.import_from:
            raise UsageError(
                "--import-from names a folder of each side's commit or checkout. Add --a-ref or --a-checkout."
            )
        planned = cls(pairs, [party.python for party in parties])
        check_and_fetch(store, list(map(experiment_of, planned.rows)), has_own_python=any(planned.pythons))
        return planned

    @property
    def rows(self) -> list[Row]:
        """Those that will run."""
        return [row for pair in self.pairs if pair[1] for row in pair if row]

    @property
    def runs_here(self) -> bool:
        return all(experiment_of(row).config.launcher.runs_here for row in self.rows)

    def run(
        self, store: Store, listener: Listener, limit: float | None, granted: DeviceKind | None = None
    ) -> list[Comparison]:
        """`limit` is the gate's."""
        whole, comparisons = [(a, b) for a, b in self.pairs if b], []
        with open_arena(store, self.rows, self.pythons, listener, granted) as arena:
            for a, b in whole:
                listener.note(f"{a['signature']} {a['model']} {a['benchmark']}")
                comparisons.append(arena.compare(a, b, StoppingRule(confidence_for(len(whole)), limit)))
        return comparisons + [Comparison(a, None) for a, b in self.pairs if b is None]

    def submit(self, store: Store, command: str, listener: Listener, job_for: Callable[[str], JobCommand]) -> Outcome:
        """`job_for` takes the kind of device that the job gets: a GPU if any row needs one."""
        rows = sorted(self.rows, key=lambda row: not device_kind_for(experiment_of(row).config).is_accelerator)

        def job(sweep: Sweep, prepared: list[Experiment]) -> JobCommand:
            for row, experiment in zip(rows, prepared, strict=True):
                row["config"] = experiment.plain
            return job_for(device_kind_for(prepared[0].config).name)

        return submit_as_job(store, list(map(experiment_of, rows)), command, listener, job)


def _runnable(store: Store, party: Party, terms: CompareOptions, composer: Composer) -> Side:
    side, overrides = load_side(store, party.name).on(party.device), list(map(translate_override, terms.overrides))
    of_launcher = [line for line in overrides if re.match(r"[+~]*launcher\b", line)]
    planner, rows = Planner(composer, of_launcher, multirun=False), []
    for row in side.latest_to_run():
        source = party.name if side.is_foreign else row["imported_from"]
        stored = checked_config(row, Path(source)) if source else row["config"]
        if source:
            require_trust([stored], Path(source), terms.is_trusted)
        plain = tree.copy(Original(stored, [row]).replayed)
        plain = planner.relaunch(plain | {"launcher": {"kind": "local"}, "name": None})
        plain.update(workdir=plain["workdir"] or str(Path.cwd()), output_dir=str(store.root))
        # How quickly an earlier run was taken has no bearing on what a verdict needs.
        plain["timing"] = _OWN_TIMING | {"budget_s": terms.budget_s}
        plain["timeout_s"] = plain["timeout_s"] and max(plain["timeout_s"], _LEAST_TIMEOUT_S)
        config = validate(plain)
        if config.optimize.is_compiled:
            plain["timing"]["budget_s"] *= _FOR_SLOW_STARTS
        if config.launcher.asks_for_gpus:
            plain["device"] = stored["device"]
        if row["benchmark"] in config.suite and config.suite[row["benchmark"]].cpu_only:
            plain["device"] = CPU.name
        for axis in (parse_override(line, lambda group: []) for line in overrides if line not in of_launcher):
            if not tree.is_under(axis.key, _LIVE_KEYS) or len(axis.values) > 1:
                raise UsageError(
                    f"compare takes one value each for timing.*, timeout_s, device and launcher.*, not {axis.key}."
                )
            apply_change(plain, axis.changes()[0])
        rows.append(row | {"config": validate(plain).plain()})
    return Side(rows, side.is_one_experiment)


def load_side(store: Store, reference: str) -> Side:
    if reference.endswith(".parquet") or Path(reference).is_file():
        from bench_runner.store.parquet.foreign import read_rows

        rows = read_rows(Path(reference), also_required=("status", "time_s", "time_low_s", "time_high_s", "processes"))
        return Side(sorted(rows, key=lambda row: row["started_at"] or ""), False, is_foreign=True)
    run_id = RunId.parse(reference)
    found = store.find(run_id.sweep_id if run_id else reference)
    if not isinstance(found, Sweep):
        if rows := signature_rows(store, found):
            return Side(rows, True)
        experiment = store.load_experiment(found)
        return Side([planned_row(experiment, name, None, None) for name in experiment.benchmarks], True)
    if run_id is None:
        return Side(sweep_rows(store, found), False)
    planned = found.by_position.get(run_id.position)
    history = signature_rows(store, planned.signature) if planned else []
    if not (rows := [row for row in history if row["run_id"] == reference]):
        raise UsageError(f"{store.root} has no run {reference}, or a later attempt has replaced it.")
    return Side(rows, True)
