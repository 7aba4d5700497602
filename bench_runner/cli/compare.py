"""The `compare` command."""

import json
import re
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path

from bench_runner.cli import attach
from bench_runner.cli.browse import warn_of_damage
from bench_runner.cli.reproduce import require_trust
from bench_runner.errors import UsageError
from bench_runner.experiment import tree
from bench_runner.experiment.composer import Composer
from bench_runner.experiment.experiment import Experiment
from bench_runner.experiment.hydra_launcher import translate_override
from bench_runner.experiment.overrides import apply_setting, parse_override
from bench_runner.experiment.planner import Planner
from bench_runner.experiment.validation import validate
from bench_runner.launch import sweeps
from bench_runner.launch.live import compare_live, in_checkout
from bench_runner.launch.preflight import check_and_fetch
from bench_runner.launch.slurm.packing import granted_device
from bench_runner.launch.slurm.submit import check_cluster
from bench_runner.report.comparisons import as_json, print_comparisons, print_gate
from bench_runner.report.progress import Progress
from bench_runner.report.terminal import make_console, say
from bench_runner.report.text import short_path
from bench_runner.results import replay
from bench_runner.results.comparison import Comparison, Side, compare_stored, load_side, match, without_latest_run
from bench_runner.results.store import Store
from bench_runner.results.table import Row

_LIVE_KEYS = ("timing", "timeout_s", "device")
Pairs = list[tuple[Row, Row | None]]


def run(arguments: Namespace) -> int:
    store, names = Store(arguments.output_dir), arguments.references
    overrides = [
        translate_override(line) for line in arguments.overrides if not line.lstrip("+").startswith("output_dir=")
    ]
    variants = (arguments.a_checkout, arguments.a_python, arguments.b_checkout, arguments.b_python)
    if not arguments.live and (overrides or any(variants)):
        raise UsageError("A checkout, a Python or a setting applies only to a new measurement. Add --live.")
    if len(names) < (1 if arguments.live else 2):
        raise UsageError("Name A and B: two signatures, runs, sweeps or parquet files.")
    a, b = load_side(store, names[0]).on(arguments.a_device), load_side(store, names[-1]).on(arguments.b_device)
    if a == b and a.is_one_experiment and not arguments.live:
        a = without_latest_run(a, names[0])
    warn_of_damage(store)
    if not arguments.live:
        pairs = match(a, b, bool(arguments.a_device and arguments.b_device))
        return _conclude(compare_stored(pairs, arguments.drift), arguments)

    a = _runnable(a, names[0], arguments.a_checkout, overrides, arguments)
    b = _runnable(b, names[-1], arguments.b_checkout, overrides, arguments)
    pairs = match(a, b, across_devices=True)
    rows = [row for pair in pairs if pair[1] for row in pair if row]
    configs = [row["config"] for row in rows]
    check_and_fetch(store, configs, has_own_python=bool(arguments.a_python or arguments.b_python))
    if not configs or not sweeps.is_on_slurm(configs[0]):
        return _measure(store, pairs, arguments, None)
    check_cluster(store)
    experiments = [Experiment(row["signature"], row["config"]) for row in rows]
    for row, frozen in zip(rows, sweeps.freeze(store, experiments, Progress(sys.stderr, store).note), strict=True):
        row["config"] = frozen.config
    configs.sort(key=lambda config: granted_device(config) == "cpu")  # The job gets a GPU if any row needs one.
    command = partial(_measure, store, pairs, arguments, granted_device(configs[0]))
    return attach.run_as_job(store, configs, arguments.command_line, lambda sweep: command)


def _measure(store: Store, pairs: Pairs, arguments: Namespace, granted: str | None) -> int:
    progress, log = Progress(sys.stderr, store), store.start_comparison_log()
    progress.note(f"Measuring A against B. log: {short_path(log)}")
    pythons = [arguments.a_python, arguments.b_python]
    return _conclude(compare_live(store, pairs, pythons, log, progress, granted), arguments)


def _conclude(comparisons: list[Comparison], arguments: Namespace) -> int:
    is_json = arguments.format == "json"
    console = make_console(sys.stderr if is_json else sys.stdout)
    if is_json:
        print(json.dumps([as_json(comparison, arguments.fail_above) for comparison in comparisons], indent=1))
    else:
        print_comparisons(console, comparisons)
    if not arguments.live:
        say(
            console,
            f"Stored runs were not paired, so the intervals allow {arguments.drift:.0%} of drift. --live needs none.",
            "dim",
        )
    return 0 if arguments.fail_above is None or print_gate(console, comparisons, arguments.fail_above) else 1


def _runnable(side: Side, name: str, checkout: Path | None, overrides: list[str], arguments: Namespace) -> Side:
    of_launcher = [line for line in overrides if re.match(r"[+~]*launcher\b", line)]
    planner, rows = Planner(Composer(arguments.config_dir), of_launcher, multirun=False), []
    for row in side.rows:
        stored = replay.checked_config(row, Path(name)) if side.is_foreign else row["config"]
        config = tree.copy(replay.Original(stored, [row]).replayed_config)
        config = planner.relaunch(config | {"launcher": {"kind": "local"}, "name": None})
        config.update(workdir=config["workdir"] or str(Path.cwd()), output_dir=str(Store(arguments.output_dir).root))
        if sweeps.asks_for_gpus(config):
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
        require_trust([row["config"] for row in rows], Path(name), arguments.trust)
    return Side([row | {"config": in_checkout(row["config"], checkout)} for row in rows], side.is_one_experiment)
