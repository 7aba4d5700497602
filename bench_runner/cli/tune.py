"""The `tune` command."""

import json
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from bench_runner.analysis.tuning import Limits, Tuning
from bench_runner.cli import attach
from bench_runner.cli.upkeep import refresh_parquet
from bench_runner.plan.compose.composer import Composer
from bench_runner.report.console import make_console, say
from bench_runner.report.progress import Progress
from bench_runner.report.tuning import print_tuning
from bench_runner.store.store import Store
from bench_runner.store.sweep import Sweep
from bench_runner.tree import Tree
from bench_runner.workflows.tune import Search, answer_of, submit_tuning, tune_here, tune_in_job


def run(arguments: Namespace) -> int:
    limits = Limits(arguments.max_memory, arguments.max_latency)
    composer = Composer(arguments.config_dir)
    search = Search.plan(composer, arguments.overrides, limits, arguments.over, arguments.step, arguments.max_size)
    store = Store(search.config.output_dir)
    with Progress(sys.stderr, store) as progress:
        if not search.config.launcher.runs_here:
            job = partial(run_in_job, form=arguments.format)
            return attach.see_command_through(
                store, submit_tuning(store, search, arguments.command_line, progress, job)
            )
        sweep, tuning = tune_here(store, search, arguments.command_line, progress)
    return _conclude(store, sweep, search, tuning, arguments.format)


def run_in_job(sweep_folder: str, plain_search: Tree, form: str = "table") -> int:
    """Queued jobs have pickled its name and arguments."""
    sweep, search = Sweep.load(Path(sweep_folder)), Search.from_plain(plain_search)
    store = Store(sweep.folder.parents[1])
    with Progress(sys.stderr, store) as progress:
        tuning = tune_in_job(store, sweep, search, progress)
    return _conclude(store, sweep, search, tuning, form)


def _conclude(store: Store, sweep: Sweep, search: Search, tuning: Tuning, form: str) -> int:
    refresh_parquet(store)
    say(make_console(sys.stderr))
    if form == "json":
        print(json.dumps(answer_of(sweep), indent=1))
    else:
        print_tuning(make_console(sys.stdout), tuning, search.key, search.step, search.most, store)
    return 0 if tuning.winner else 1


# What the jobs that format 1's release queued have pickled.
_Search = SimpleNamespace


def _tune_in_job(store: SimpleNamespace, sweep: SimpleNamespace, search: SimpleNamespace) -> int:
    experiments = [{"signature": one.signature, "plain": one.config} for one in search.experiments]
    sizes = {name: getattr(search, name) for name in ("key", "step", "least", "most")}
    return run_in_job(str(sweep.folder), {"experiments": experiments, "limits": vars(search.limits), **sizes})
