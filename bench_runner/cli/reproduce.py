"""The `reproduce` command."""

import sys
from argparse import Namespace
from pathlib import Path

from bench_runner.cli.browse import warn_of_damage
from bench_runner.cli.sweep import launch
from bench_runner.errors import UsageError
from bench_runner.experiment.composer import Composer
from bench_runner.experiment.planner import Planner
from bench_runner.experiment.signature import signature
from bench_runner.experiment.tree import Tree
from bench_runner.launch.code.survey import code_roots
from bench_runner.launch.sweeps import asks_for_gpus
from bench_runner.report.reproduction import print_reproduction
from bench_runner.report.terminal import make_console
from bench_runner.results import replay
from bench_runner.results.store import Store
from bench_runner.results.table import Row


def run(arguments: Namespace) -> int:
    originals = _find(arguments)
    planner = Planner(Composer(arguments.config_dir), arguments.overrides, arguments.multirun)
    configs = [original.replayed_config for original in originals]
    if arguments.snapshot:
        configs = [config | {"snapshot": _snapshot_of(one)} for config, one in zip(configs, originals, strict=True)]
    plan = planner.derive(configs)
    if asks_for_gpus(plan.options):
        plan = planner.derive(
            [new | {"device": old.config["device"]} for new, old in zip(configs, originals, strict=True)]
        )

    def compare(rows: list[Row]) -> None:
        pairs = [
            (old, new)
            for new in rows
            for old in originals[plan.origins[new["position"]]].rows
            if old["benchmark"] == new["benchmark"] and old["run_id"] and new["run_id"]
        ]
        print_reproduction(make_console(sys.stdout), pairs)

    return launch(plan, arguments.command_line, compare)


def _snapshot_of(original: replay.Original) -> str | None:
    if not original.snapshot and code_roots(original.config | {"workdir": original.config["workdir"] or "."}):
        raise UsageError(f"{signature(original.config)} has no snapshot, since it has not run here. Drop --snapshot.")
    return original.snapshot


def _find(arguments: Namespace) -> list[replay.Original]:
    if arguments.source is None:
        if arguments.reference is None:
            raise UsageError("Name a signature or a sweep to reproduce. `bench-runner list` shows the sweeps.")
        store = Store(arguments.output_dir)
        originals = replay.from_store(store, arguments.reference)
        warn_of_damage(store)
        return originals

    from bench_runner.results.foreign import read_rows

    originals = replay.from_rows(read_rows(arguments.source), arguments.reference, arguments.source)
    require_trust([original.config for original in originals], arguments.source, arguments.trust)
    return originals


def require_trust(configs: list[Tree], source: Path, is_trusted: bool) -> None:
    code = dict.fromkeys(line for config in configs for line in replay.code_named_by(config))
    if code and not is_trusted:
        listed = "".join(f"  {line}\n" for line in code)
        raise UsageError(f"{source} names code to run:\n{listed}If you trust the file and that code, add --trust.")
