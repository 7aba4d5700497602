"""The `tune` command."""

import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from bench_runner.analysis.tuning import Limits, Tuning
from bench_runner.cli import attach
from bench_runner.cli.upkeep import refresh_parquet
from bench_runner.files.atomic import refuse_existing
from bench_runner.plan.compose.composer import Composer
from bench_runner.report import claims
from bench_runner.report.console import make_console, say
from bench_runner.report.progress import Progress
from bench_runner.report.tuning import print_tuning
from bench_runner.store.store import Store
from bench_runner.store.sweep import Sweep
from bench_runner.tree import Tree
from bench_runner.workflows.check import effort_in
from bench_runner.workflows.export import export
from bench_runner.workflows.sweep import device_kind_for
from bench_runner.workflows.tune import Search, answer_of, submit_tuning, tune_here, tune_in_job


def run(arguments: Namespace) -> int:
    limits, out = Limits(arguments.max_memory, arguments.max_latency), arguments.out
    composer = Composer(arguments.config_dir)
    search = Search.plan(composer, arguments.overrides, limits, arguments.over, arguments.step, arguments.max_size)
    store = Store(search.config.output_dir)
    if out:
        refuse_existing(out := out.expanduser().absolute())
    with Progress(sys.stderr, store) as progress:
        if not search.config.launcher.runs_here:
            job = partial(run_in_job, form=arguments.format, out=out, overrides=arguments.overrides)
            return attach.see_command_through(
                store, submit_tuning(store, search, arguments.command_line, progress, job)
            )
        sweep, tuning = tune_here(store, search, arguments.command_line, progress)
    return _conclude(store, sweep, search, tuning, arguments.format, out, arguments.overrides)


def run_in_job(
    sweep_folder: str, plain_search: Tree, form: str = "table", out: Path | None = None, overrides: Sequence[str] = ()
) -> int:
    """Queued jobs have pickled its name and arguments."""
    sweep, search = Sweep.load(Path(sweep_folder)), Search.from_plain(plain_search)
    store = Store(sweep.folder.parents[1])
    with Progress(sys.stderr, store) as progress:
        tuning = tune_in_job(store, sweep, search, progress)
    return _conclude(store, sweep, search, tuning, form, out, overrides)


def _conclude(
    store: Store, sweep: Sweep, search: Search, tuning: Tuning, form: str, out: Path | None, overrides: Sequence[str]
) -> int:
    refresh_parquet(store)
    say(make_console(sys.stderr))
    answer, console = answer_of(sweep) or {}, make_console(sys.stdout)
    if form != "json":
        print_tuning(console, tuning, search.key, search.step, search.most, store)
    try:
        if out and tuning.winner:
            granted = None if search.config.launcher.runs_here else device_kind_for(search.config)
            with Progress(sys.stderr, store) as progress:
                record = export(store, tuning.winner, out, effort_in(overrides), progress, claims.page, granted)
            answer["export"] = claims.export_as_json(record, out)
            if form != "json":
                say(console)
                claims.print_export(console, record, out)
    finally:  # A failed export does not cost the answer.
        if form == "json":
            print(json.dumps(answer, indent=1))
    return 0 if tuning.winner else 1


# What the jobs that format 1's release queued have pickled.
_Search = SimpleNamespace


def _tune_in_job(store: SimpleNamespace, sweep: SimpleNamespace, search: SimpleNamespace) -> int:
    experiments = [{"signature": one.signature, "plain": one.config} for one in search.experiments]
    sizes = {name: getattr(search, name) for name in ("key", "step", "least", "most")}
    return run_in_job(str(sweep.folder), {"experiments": experiments, "limits": vars(search.limits), **sizes})
