"""The `compare` command."""

import json
import sys
from argparse import Namespace
from pathlib import Path

from bench_runner.cli.browse import warn_of_damage
from bench_runner.cli.reproduce import require_trust
from bench_runner.errors import UsageError
from bench_runner.experiment import tree
from bench_runner.experiment.overrides import apply_setting, parse_override
from bench_runner.experiment.validation import validate
from bench_runner.launch.live import Variant, compare_live
from bench_runner.report.comparisons import as_json, print_comparisons, print_gate
from bench_runner.report.terminal import make_console, say
from bench_runner.report.text import describe_row, short_path
from bench_runner.results import replay
from bench_runner.results.comparison import Comparison, Side, compare_stored, load_side, match, without_latest_run
from bench_runner.results.store import Store
from bench_runner.results.table import Row

_LIVE_KEYS = ("timing", "timeout_s", "device")


def run(arguments: Namespace) -> int:
    store, names = Store(arguments.output_dir), arguments.references
    variants = [Variant(arguments.a_checkout, arguments.a_python), Variant(arguments.b_checkout, arguments.b_python)]
    overrides = [line for line in arguments.overrides if not line.lstrip("+").startswith("output_dir=")]
    if not arguments.live and (overrides or any(variant != Variant() for variant in variants)):
        raise UsageError("A checkout, a Python or a setting applies only to a new measurement. Add --live.")
    if len(names) < (1 if arguments.live else 2):
        raise UsageError("Name A and B: two signatures, runs, sweeps or parquet files.")
    a, b = load_side(store, names[0]).on(arguments.a_device), load_side(store, names[-1]).on(arguments.b_device)
    if a == b and a.is_one_experiment and not arguments.live:
        a = without_latest_run(a, names[0])
    warn_of_damage(store)
    if arguments.live:
        a, b = _runnable(a, names[0], overrides, arguments), _runnable(b, names[-1], overrides, arguments)
        comparisons = _measure(store, match(a, b, across_devices=True), variants)
    else:
        comparisons = compare_stored(match(a, b, bool(arguments.a_device and arguments.b_device)), arguments.drift)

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


def _runnable(side: Side, name: str, overrides: list[str], arguments: Namespace) -> Side:
    rows = []
    for row in side.rows:
        config = replay.checked_config(row, Path(name)) if side.is_foreign else row["config"]
        config = tree.copy(replay.Original(config, [row]).replayed_config)
        config.update(workdir=config["workdir"] or str(Path.cwd()), output_dir=str(Store(arguments.output_dir).root))
        if row["benchmark"] in config["suite"] and config["suite"][row["benchmark"]]["cpu_only"]:
            config["device"] = "cpu"
        for axis in (parse_override(line, lambda group: []) for line in overrides):
            if not tree.is_under(axis.key, _LIVE_KEYS) or len(axis.values) > 1:
                raise UsageError(f"compare takes one value each for timing.*, timeout_s and device, not {axis.key}.")
            apply_setting(config, axis.settings()[0])
        rows.append(row | {"config": validate(config).tree()})
    if side.is_foreign:
        require_trust([row["config"] for row in rows], Path(name), arguments.trust)
    return Side(rows, side.is_one_experiment)


def _measure(store: Store, pairs: list[tuple[Row, Row | None]], variants: list[Variant]) -> list[Comparison]:
    messages, log = make_console(sys.stderr), store.start_comparison_log()
    say(messages, f"Measuring A against B. log: {short_path(log)}")
    return compare_live(pairs, variants, log, lambda row: say(messages, describe_row(row, [])))
