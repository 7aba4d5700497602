"""Works out what `compare` was asked: which rows face each other, and for a live comparison how each is run."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bench_runner.errors import UsageError
from bench_runner.experiment import tree
from bench_runner.experiment.composer import Composer
from bench_runner.experiment.hydra_launcher import translate_override
from bench_runner.experiment.overrides import apply_setting, parse_override
from bench_runner.experiment.planner import Planner
from bench_runner.experiment.tree import Tree
from bench_runner.experiment.validation import validate
from bench_runner.launch.job import Listener
from bench_runner.launch.live import compare_live, in_checkout
from bench_runner.launch.preflight import check_and_fetch
from bench_runner.launch.sweeps import asks_for_gpus
from bench_runner.results import replay
from bench_runner.results.comparison import Comparison, Side, compare_stored, load_side, match, without_latest_run
from bench_runner.results.store import Store
from bench_runner.results.table import Row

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
    """All that it needs, so that it can be sent to a compute node."""

    store: Store
    pairs: list[tuple[Row, Row | None]]
    pythons: list[str | None]

    @classmethod
    def plan(
        cls, store: Store, parties: Sequence[Party], overrides: Sequence[str], composer: Composer, is_trusted: bool
    ) -> "LiveComparison":
        lines = list(map(translate_override, overrides))
        a, b = (_runnable(store, party, lines, composer, is_trusted) for party in parties)
        planned = cls(store, match(a, b, across_devices=True), [party.python for party in parties])
        check_and_fetch(store, planned.configs, has_own_python=any(planned.pythons))
        return planned

    @property
    def rows(self) -> list[Row]:
        """Those that will run."""
        return [row for pair in self.pairs if pair[1] for row in pair if row]

    @property
    def configs(self) -> list[Tree]:
        return [row["config"] for row in self.rows]

    def run(self, listener: Listener, granted: str | None = None) -> list[Comparison]:
        log = self.store.start_comparison_log()
        listener.note(f"Measuring A against B. log: {log}")
        return compare_live(self.store, self.pairs, self.pythons, log, listener, granted)


def _runnable(store: Store, party: Party, overrides: list[str], composer: Composer, is_trusted: bool) -> Side:
    side = load_side(store, party.name).on(party.device)
    of_launcher = [line for line in overrides if re.match(r"[+~]*launcher\b", line)]
    planner, rows = Planner(composer, of_launcher, multirun=False), []
    for row in side.rows:
        stored = replay.checked_config(row, Path(party.name)) if side.is_foreign else row["config"]
        config = tree.copy(replay.Original(stored, [row]).replayed_config)
        config = planner.relaunch(config | {"launcher": {"kind": "local"}, "name": None})
        config.update(workdir=config["workdir"] or str(Path.cwd()), output_dir=str(store.root))
        if asks_for_gpus(config):
            config["device"] = stored["device"]
        if row["benchmark"] in config["suite"] and config["suite"][row["benchmark"]]["cpu_only"]:
            config["device"] = "cpu"
        for axis in (parse_override(line, lambda group: []) for line in overrides if line not in of_launcher):
            if not tree.is_under(axis.key, _LIVE_KEYS) or len(axis.values) > 1:
                raise UsageError(
                    f"compare takes one value each for timing.*, timeout_s, device and launcher.*, not {axis.key}."
                )
            apply_setting(config, axis.settings()[0])
        rows.append(row | {"config": validate(config).tree()})
    if side.is_foreign:
        replay.require_trust([row["config"] for row in rows], Path(party.name), is_trusted)
    return Side([row | {"config": in_checkout(row["config"], party.checkout)} for row in rows], side.is_one_experiment)
