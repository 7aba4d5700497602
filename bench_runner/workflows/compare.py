"""Works out what `compare` was asked: which rows face each other, and for a live comparison how each is run."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench_runner import tree
from bench_runner.analysis.comparison import Comparison, Side, compare_stored, match, without_latest_run
from bench_runner.config.validation import validate
from bench_runner.errors import UsageError
from bench_runner.launch.launcher import JobCommand
from bench_runner.launch.listener import Listener
from bench_runner.launch.preflight import check_and_fetch
from bench_runner.plan.compose.composer import Composer
from bench_runner.plan.compose.hydra_launcher import translate_override
from bench_runner.plan.compose.overrides import apply_change, parse_override
from bench_runner.plan.experiment import Experiment
from bench_runner.plan.planner import Planner
from bench_runner.specs.devices import CPU, DeviceKind
from bench_runner.store.record import RunId
from bench_runner.store.rows import Row, experiment_of, planned_row, signature_rows, sweep_rows
from bench_runner.store.store import Store
from bench_runner.store.sweep import Sweep
from bench_runner.workflows.live import compare_live, in_checkout
from bench_runner.workflows.originals import Original, checked_config, require_trust
from bench_runner.workflows.sweep import Outcome, device_kind_for, submit_as_job

_LIVE_KEYS = ("timing", "timeout_s", "device")


@dataclass(frozen=True)
class Party:
    """One side: a signature, run, sweep or parquet file, and for a live comparison where its code comes from."""

    name: str
    device: str | None = None
    checkout: Path | None = None
    python: str | None = None


def compare_as_stored(
    store: Store, parties: Sequence[Party], overrides: Sequence[str], drift: float
) -> list[Comparison]:
    if overrides or any(party.checkout or party.python for party in parties):
        raise UsageError("A checkout, a Python or a setting applies only to a new measurement. Add --live.")
    a, b = (load_side(store, party.name).on(party.device) for party in parties)
    if a == b and a.is_one_experiment:
        a = without_latest_run(a, parties[0].name)
    return compare_stored(match(a, b, all(party.device for party in parties)), drift)


@dataclass(frozen=True)
class LiveComparison:
    """Plain data, so that it can be sent to a compute node."""

    pairs: list[tuple[Row, Row | None]]
    pythons: list[str | None]

    @classmethod
    def plan(
        cls, store: Store, parties: Sequence[Party], overrides: Sequence[str], composer: Composer, is_trusted: bool
    ) -> "LiveComparison":
        lines = list(map(translate_override, overrides))
        a, b = (_runnable(store, party, lines, composer, is_trusted) for party in parties)
        planned = cls(match(a, b, across_devices=True), [party.python for party in parties])
        check_and_fetch(store, list(map(experiment_of, planned.rows)), has_own_python=any(planned.pythons))
        return planned

    @property
    def rows(self) -> list[Row]:
        """Those that will run."""
        return [row for pair in self.pairs if pair[1] for row in pair if row]

    @property
    def runs_here(self) -> bool:
        return all(experiment_of(row).config.launcher.runs_here for row in self.rows)

    def run(self, store: Store, listener: Listener, granted: DeviceKind | None = None) -> list[Comparison]:
        log = store.start_comparison_log()
        listener.note(f"Measuring A against B. log: {log}")
        return compare_live(store, self.pairs, self.pythons, log, listener, granted)

    def submit(self, store: Store, command: str, listener: Listener, job_for: Callable[[str], JobCommand]) -> Outcome:
        """`job_for` takes the kind of device that the job gets: a GPU if any row needs one."""
        rows = sorted(self.rows, key=lambda row: not device_kind_for(experiment_of(row).config).is_accelerator)

        def job(sweep: Sweep, prepared: list[Experiment]) -> JobCommand:
            for row, experiment in zip(rows, prepared, strict=True):
                row["config"] = experiment.plain
            return job_for(device_kind_for(prepared[0].config).name)

        return submit_as_job(store, list(map(experiment_of, rows)), command, listener, job)


def _runnable(store: Store, party: Party, overrides: list[str], composer: Composer, is_trusted: bool) -> Side:
    side = load_side(store, party.name).on(party.device)
    of_launcher = [line for line in overrides if re.match(r"[+~]*launcher\b", line)]
    planner, rows = Planner(composer, of_launcher, multirun=False), []
    for row in side.rows:
        stored = checked_config(row, Path(party.name)) if side.is_foreign else row["config"]
        plain = tree.copy(Original(stored, [row]).replayed)
        plain = planner.relaunch(plain | {"launcher": {"kind": "local"}, "name": None})
        plain.update(workdir=plain["workdir"] or str(Path.cwd()), output_dir=str(store.root))
        config = validate(plain)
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
    if side.is_foreign:
        require_trust([row["config"] for row in rows], Path(party.name), is_trusted)
    return Side([row | {"config": in_checkout(row["config"], party.checkout)} for row in rows], side.is_one_experiment)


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
    history = (
        signature_rows(store, found.experiments[run_id.position].signature)
        if run_id.position < len(found.experiments)
        else []
    )
    if not (rows := [row for row in history if row["run_id"] == reference]):
        raise UsageError(f"{store.root} has no run {reference}, or a later attempt has replaced it.")
    return Side(rows, True)
