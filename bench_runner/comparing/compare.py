"""Plans a live comparison, and runs it here or sends it to a job."""

import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from bench_runner.comparing.comparison import Comparison, Gate
from bench_runner.comparing.live import live_session
from bench_runner.comparing.matching import SideRows, load_rows, match
from bench_runner.comparing.sides import GATE_BUDGET_S, LIVE_BUDGET_S, CompareOptions, LiveRow, Side, with_origins
from bench_runner.config.compose.composer import Composer
from bench_runner.config.compose.hydra_launcher import translate_override
from bench_runner.config.compose.overrides import apply_change, parse_override
from bench_runner.config.experiment import Experiment
from bench_runner.config.planning.planner import Planner
from bench_runner.config.validation import validate
from bench_runner.core import tree
from bench_runner.core.errors import UsageError
from bench_runner.core.row import Row
from bench_runner.core.tree import Tree
from bench_runner.devices.spec import CPU, DeviceKind, kind_of
from bench_runner.run.command import submit_command
from bench_runner.run.command_job import JobRequest
from bench_runner.run.listener import Listener
from bench_runner.run.originals import Original, checked_config, require_trust
from bench_runner.run.preflight import check_and_fetch
from bench_runner.run.sweep import Outcome, device_kind_for
from bench_runner.store.rows import experiment_of
from bench_runner.store.store import Store
from bench_runner.timing.sequential import StoppingRule
from bench_runner.timing.verdict import confidence_for

_LIVE_KEYS = ("timing", "timeout_s", "device")
_LIVE_TIMING = {"warmup": "auto", "iterations": "auto", "processes": "auto", "target": 0.02}
_LEAST_TIMEOUT_S = 3600.0
_COMPILED_BUDGET_FACTOR = 4  # Its processes start slowly, so the plain budget would hold too few pairs for a verdict.


def budget_for(gate: Gate) -> float:
    """The seconds that each row may be timed for."""
    return GATE_BUDGET_S if gate.is_set else LIVE_BUDGET_S


@dataclass(frozen=True)
class LiveComparison:
    """The plan of a live comparison: which rows are measured against each other, and with what."""

    pairs: list[tuple[LiveRow, LiveRow]]
    unmatched: list[Row]  # A's rows that B lacks
    pythons: list[str | None]  # A's and B's
    granted: DeviceKind | None = None  # in a job, the kind of device that the scheduler gave it

    @classmethod
    def plan(cls, store: Store, sides: Sequence[Side], options: CompareOptions, composer: Composer) -> "LiveComparison":
        a, b = (_rows_to_run(store, side, options, composer) for side in sides)
        matches = match(a, b, across_devices=True)
        if options.carried and all(side.ref is None for side in sides):
            raise UsageError("--carry adds a file to a commit. Add --a-ref or --b-ref.")
        if any(side.names_code for side in sides):
            pairs = [with_origins(row_a, row_b, sides, options) for row_a, row_b in matches if row_b]
        elif options.import_from:
            raise UsageError(
                "--import-from names a folder of each side's commit or checkout. Add --a-ref or --a-checkout."
            )
        else:
            pairs = [(LiveRow(row_a), LiveRow(row_b)) for row_a, row_b in matches if row_b]
        unmatched = [row_a for row_a, row_b in matches if row_b is None]
        plan = cls(pairs, unmatched, pythons=[side.python for side in sides])
        check_and_fetch(store, plan.experiments, has_own_python=any(plan.pythons))
        return plan

    @property
    def rows(self) -> list[Row]:
        """The rows that will run: A's and B's of the first pair, and so on."""
        return [live.row for pair in self.pairs for live in pair]

    @property
    def experiments(self) -> list[Experiment]:
        return list(map(experiment_of, self.rows))

    @property
    def runs_here(self) -> bool:
        return all(experiment.config.launcher.runs_here for experiment in self.experiments)

    def run(self, store: Store, listener: Listener, gate: Gate) -> list[Comparison]:
        """Measures each pair until the gate can judge it, or its budget is spent."""
        comparisons = []
        with live_session(store, self.rows, self.pythons, listener, self.granted) as session:
            for a, b in self.pairs:
                listener.note(f"{a.row['signature']} {a.row['model']} {a.row['benchmark']}")
                rule = StoppingRule(confidence_for(len(self.pairs)), gate.limit)
                comparisons.append(session.compare(a, b, rule))
        return comparisons + [Comparison(row, None) for row in self.unmatched]

    def submit(
        self, store: Store, command_line: str, listener: Listener, request_for: Callable[[Tree], JobRequest]
    ) -> Outcome:
        """Sends the plan to one job, which gets a GPU if any row needs one. `request_for` takes the plan as JSON."""
        experiments = self.experiments
        kinds = [device_kind_for(experiment.config) for experiment in experiments]
        gpus_first = sorted(range(len(kinds)), key=lambda index: not kinds[index].is_accelerator)

        def request_with(prepared: list[Experiment]) -> JobRequest:
            by_index = dict(zip(gpus_first, prepared, strict=True))
            plan = self._with_configs([by_index[index].plain for index in range(len(prepared))])
            return request_for(replace(plan, granted=kinds[gpus_first[0]]).as_json())

        return submit_command(store, [experiments[index] for index in gpus_first], command_line, listener, request_with)

    def _with_configs(self, configs: Sequence[Tree]) -> "LiveComparison":
        """The same plan, with another config for each of `rows`."""
        live_rows = [live for pair in self.pairs for live in pair]
        changed = [
            LiveRow(live.row | {"config": config}, live.origin) for live, config in zip(live_rows, configs, strict=True)
        ]
        return replace(self, pairs=list(zip(changed[::2], changed[1::2], strict=True)))

    def as_json(self) -> Tree:
        return {
            "pairs": [[a.as_json(), b.as_json()] for a, b in self.pairs],
            "unmatched": self.unmatched,
            "pythons": self.pythons,
            "granted": self.granted and self.granted.name,
        }

    @classmethod
    def from_json(cls, content: Tree) -> "LiveComparison":
        return cls(
            pairs=[(LiveRow.from_json(a), LiveRow.from_json(b)) for a, b in content["pairs"]],
            unmatched=content["unmatched"],
            pythons=content["pythons"],
            granted=content["granted"] and kind_of(content["granted"]),
        )


def submit_comparison(
    store: Store, plan: LiveComparison, gate: Gate, output_format: str, command_line: str, listener: Listener
) -> Outcome:
    """Sends a live comparison to a job, whose result is a list of each comparison's `as_line`."""

    def request_for(plan_json: Tree) -> JobRequest:
        return JobRequest("compare", {"plan": plan_json, "gate": asdict(gate), "format": output_format})

    return plan.submit(store, command_line, listener, request_for)


def _rows_to_run(store: Store, side: Side, options: CompareOptions, composer: Composer) -> SideRows:
    """A side's latest rows, each with the config that is to run now."""
    stored_rows = load_rows(store, side)
    overrides = list(map(translate_override, options.overrides))
    launcher_overrides = [line for line in overrides if re.match(r"[+~]*launcher\b", line)]
    other_overrides = [line for line in overrides if line not in launcher_overrides]
    planner = Planner(composer, launcher_overrides, multirun=False)
    rows: list[Row] = []
    for row in stored_rows.latest_to_run():
        source = side.name if stored_rows.is_foreign else row["imported_from"]
        stored_config = row["config"]
        if source:
            stored_config = checked_config(row, Path(source))
            require_trust([stored_config], Path(source), options.is_trusted)
        plain = _live_config(store, row, stored_config, planner, options.budget_s)
        _apply_overrides(plain, other_overrides)
        rows.append(row | {"config": validate(plain).plain()})
    return SideRows(rows, stored_rows.is_one_experiment)


def _live_config(store: Store, row: Row, stored_config: Tree, planner: Planner, budget_s: float) -> Tree:
    """The row's config with this command's launcher and store, and with the timing that a verdict needs."""
    plain = tree.copy(Original(stored_config, [row]).replayed)
    plain = planner.relaunch(plain | {"launcher": {"kind": "local"}, "name": None})
    plain["workdir"] = plain["workdir"] or str(Path.cwd())
    plain["output_dir"] = str(store.root)
    # How quickly an earlier run was taken has no bearing on what a verdict needs.
    plain["timing"] = _LIVE_TIMING | {"budget_s": budget_s}
    if plain["timeout_s"]:
        plain["timeout_s"] = max(plain["timeout_s"], _LEAST_TIMEOUT_S)
    config = validate(plain)
    if config.optimize.is_compiled:
        plain["timing"]["budget_s"] *= _COMPILED_BUDGET_FACTOR
    if config.launcher.asks_for_gpus:
        plain["device"] = stored_config["device"]
    if row["benchmark"] in config.suite and config.suite[row["benchmark"]].cpu_only:
        plain["device"] = CPU.name
    return plain


def _apply_overrides(plain: Tree, overrides: Sequence[str]) -> None:
    for line in overrides:
        axis = parse_override(line, lambda group: [])
        if not tree.is_under(axis.key, _LIVE_KEYS) or len(axis.values) > 1:
            raise UsageError(
                f"compare takes one value each for timing.*, timeout_s, device and launcher.*, not {axis.key}."
            )
        apply_change(plain, axis.changes()[0])
