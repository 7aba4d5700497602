"""The `tune` command."""

import json
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from bench_runner.cli import attach
from bench_runner.cli.upkeep import refresh_parquet
from bench_runner.config.compose.composer import Composer
from bench_runner.core.atomic import refuse_unusable
from bench_runner.core.tree import Tree
from bench_runner.report import claims
from bench_runner.report.console import make_console, say
from bench_runner.report.progress import Progress
from bench_runner.report.tuning import print_tuning
from bench_runner.store.store import Store
from bench_runner.store.sweep import Sweep
from bench_runner.tuning.options import Search, TuneOptions
from bench_runner.tuning.search import Limits
from bench_runner.tuning.stored import answer_of
from bench_runner.tuning.tune import Share, Tuned, do_share, submit_tuning, tune_here, tune_in_job


def run(arguments: Namespace) -> int:
    wishes = TuneOptions(
        Limits(arguments.max_memory, arguments.max_latency),
        *(arguments.over, arguments.step, arguments.max_size),
        *(arguments.max_error, arguments.min_snr, arguments.min_agreement, arguments.budget),
        arguments.out and str(arguments.out.expanduser().absolute()),
        arguments.untrained,
        arguments.keep_samples,
    )
    search = Search.plan(Composer(arguments.config_dir), arguments.overrides, wishes)
    return go_on(search, arguments.command_line, arguments.format)


def go_on(search: Search, command: str, form: str = "table", sweep: Sweep | None = None) -> int:
    store = Store(sweep.folder.parents[1] if sweep else search.config.output_dir)
    if search.out:
        refuse_unusable(Path(search.out))
    with Progress(sys.stderr, store) as progress:
        if not search.config.launcher.runs_here:
            job = partial(run_in_job, form=form)
            return attach.see_command_through(store, submit_tuning(store, search, command, progress, job, sweep))
        with tune_here(store, search, command, progress, sweep) as tuned:
            return _conclude(tuned, form, progress)


def run_in_job(sweep_folder: str, plain_search: Tree, form: str = "table", share: Share | None = None) -> int:
    """Queued jobs have pickled its name and arguments."""
    sweep, search = Sweep.load(Path(sweep_folder)), Search.from_plain(plain_search)
    store = Store(sweep.folder.parents[1])
    with Progress(sys.stderr, store) as progress:
        if share:
            do_share(store, sweep, search, progress, share)
            return 0
        with tune_in_job(store, sweep, search, progress) as tuned:
            return _conclude(tuned, form, progress)


def _conclude(tuned: Tuned, form: str, progress: Progress) -> int:
    refresh_parquet(tuned.store)
    say(make_console(sys.stderr))
    answer, console = answer_of(tuned.sweep) or {}, make_console(sys.stdout)
    if form != "json":
        print_tuning(console, tuned.found.tuning, tuned.search, answer, tuned.store)
    try:
        if tuned.search.out and (record := tuned.export(progress, claims.page)):
            out = Path(tuned.search.out)
            answer["export"] = claims.export_as_json(record, out)
            if form != "json":
                say(console)
                claims.print_export(console, record, out)
    finally:  # A failed export does not cost the answer.
        if form == "json":
            print(json.dumps(answer, indent=1))
    return 0 if tuned.found.tuning.winner else 1


# What the jobs that format 1's release queued have pickled.
_Search = SimpleNamespace


def _tune_in_job(store: SimpleNamespace, sweep: SimpleNamespace, search: SimpleNamespace) -> int:
    experiments = [{"signature": one.signature, "plain": one.config} for one in search.experiments]
    sizes = {name: getattr(search, name) for name in ("key", "step", "least", "most")}
    return run_in_job(str(sweep.folder), {"experiments": experiments, "limits": vars(search.limits), **sizes})
