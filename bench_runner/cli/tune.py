"""The `tune` command."""

import json
import sys
import time
from argparse import Namespace
from pathlib import Path

from bench_runner.cli import attach
from bench_runner.cli.composing import composer_of
from bench_runner.cli.upkeep import refresh_parquet
from bench_runner.core.atomic import refuse_unusable
from bench_runner.core.tree import Tree
from bench_runner.report import claims, export_page, script_tuning, training_script
from bench_runner.report.console import make_console, say
from bench_runner.report.heartbeat import Heartbeat
from bench_runner.report.progress import Progress
from bench_runner.report.tuning import print_tuning
from bench_runner.run.command_job import CommandJob
from bench_runner.scripts.command import ScriptCommand
from bench_runner.store.store import Store
from bench_runner.store.sweep import Sweep
from bench_runner.tuning.jobs import Part, TuneJob, submit_script, submit_search
from bench_runner.tuning.limits import Limits
from bench_runner.tuning.options import TuneOptions
from bench_runner.tuning.plan import SearchPlan, plan_search
from bench_runner.tuning.result import TuneResult
from bench_runner.tuning.script.plan import ScriptPlan, plan_script
from bench_runner.tuning.script.tune import ScriptTuner, TunedModule
from bench_runner.tuning.stored import answer_of
from bench_runner.tuning.training.plan import TrainingPlan
from bench_runner.tuning.training.tune import tune_training
from bench_runner.tuning.tune import TuneSession, claim_sweep, open_session


def run(arguments: Namespace) -> int:
    options = TuneOptions(
        limits=Limits(memory_bytes=arguments.max_memory, latency_s=arguments.max_latency),
        over=arguments.over,
        step=arguments.step,
        max_size=arguments.max_size,
        max_error=arguments.max_error,
        min_snr_db=arguments.min_snr,
        min_agreement=arguments.min_agreement,
        max_wer=arguments.max_wer,
        budget_s=arguments.budget,
        out=arguments.out and str(arguments.out.expanduser().absolute()),
        untrained=arguments.untrained,
        keep_samples=arguments.keep_samples,
    )
    if arguments.script is not None:
        return _run_script(arguments, options)
    start = time.monotonic()
    with Heartbeat(sys.stderr) as heartbeat:
        heartbeat.began("planning the search")
        plan = plan_search(composer_of(arguments), arguments.overrides, options)
        heartbeat.note(plan.summary)
    return run_search(plan, arguments.command_line, arguments.format, planning_s=time.monotonic() - start)


def _run_script(arguments: Namespace, options: TuneOptions) -> int:
    command = ScriptCommand.parse(arguments.script)
    composer = composer_of(arguments)
    with Heartbeat(sys.stderr) as heartbeat:
        plan = plan_script(composer, arguments.overrides, options, command, arguments.seconds, heartbeat)
    store = Store(plan.config.output_dir)
    with Progress(sys.stderr, store) as progress:
        if plan.config.launcher.runs_here:
            return _exit_code_of(_tune_script(store, plan, arguments.command_line, progress, arguments.format))
        outcome = submit_script(store, plan, arguments.command_line, progress, arguments.format)
    return attach.see_command_through(store, outcome)


def _tune_training(store: Store, plan: TrainingPlan, progress: Progress, output_format: str) -> Tree:
    result = tune_training(store, plan, progress, training_script.write_pages)
    answer = training_script.as_json(result)
    if output_format == "json":
        _print_json(answer, progress)
    else:
        training_script.print_training(make_console(sys.stdout), result, plan.command)
    return answer


def _print_json(script_answer: Tree, progress: Progress) -> None:
    print(json.dumps(script_answer, indent=1))
    if script_answer["problem"]:
        progress.say(script_answer["problem"], "red")


def _tune_script(
    store: Store,
    plan: ScriptPlan | TrainingPlan,
    command: str,
    progress: Progress,
    output_format: str,
    job_sweep: Sweep | None = None,
) -> Tree:
    """Prints each module's answer as it comes, and then the script's. Returns the object of `--format json`."""
    if isinstance(plan, TrainingPlan):
        return _tune_training(store, plan, progress, output_format)
    console = make_console(sys.stdout)

    def show(module: TunedModule) -> None:
        refresh_parquet(store)
        if output_format != "json":
            say(console, f"\n{module.plan.name}", "bold")
            print_tuning(console, module.result, module.searched, module.answer, store)

    tuned = ScriptTuner(
        store=store,
        plan=plan,
        command_line=command,
        listener=progress,
        module_page=export_page.page,
        script_page=script_tuning.page,
        show=show,
        job_sweep=job_sweep,
    ).run()
    answer = script_tuning.as_json(tuned)
    if output_format == "json":
        _print_json(answer, progress)
    else:
        script_tuning.print_script_tuning(console, tuned)
    return answer


def run_search(
    plan: SearchPlan, command: str, output_format: str = "table", sweep: Sweep | None = None, planning_s: float = 0.0
) -> int:
    """Runs a planned search, here or in jobs, and returns the exit code. `sweep` is one to resume."""
    store = Store(plan.config.output_dir)
    if sweep:  # Its store may have been moved since it was planned.
        store = Store(sweep.folder.parents[1])
    if plan.out:
        refuse_unusable(Path(plan.out))
    if not plan.config.launcher.runs_here:
        with Progress(sys.stderr, store) as progress:
            outcome = submit_search(store, plan, command, progress, output_format=output_format, resumed=sweep)
        return attach.see_command_through(store, outcome)
    with Progress(sys.stderr, store) as progress, open_session(store, plan, progress) as session:
        session.budget.charge_s(planning_s)
        with claim_sweep(store, plan, command, progress, resumed=sweep) as claimed:
            result = session.search(claimed)
        _print_and_export(session, claimed, result, output_format)
    return _exit_code(result)


def serve(job: CommandJob, progress: Progress) -> int:
    """Does a job's part of a search, on its node."""
    arguments = job.request.arguments
    if "script" in arguments:
        kind = TrainingPlan if arguments.get("trains") else ScriptPlan
        plan = kind.from_json(arguments["script"])
        with progress:
            answer = _tune_script(job.store, plan, job.sweep.command, progress, arguments["output_format"], job.sweep)
        job.save_result(answer)
        return _exit_code_of(answer)
    request = TuneJob.from_request(job.request)
    with progress, open_session(job.store, request.plan, progress, is_in_job=True) as session:
        if request.part is Part.BASELINE:
            session.plan_screening(job.sweep)
            return 0
        if request.part is Part.SCREENING:
            session.screen_share(job.sweep, request.share_index, request.share_count)
            return 0
        result = session.search(job.sweep)
        job.save_result(_print_and_export(session, job.sweep, result, request.output_format))
    return _exit_code(result)


def _print_and_export(session: TuneSession, sweep: Sweep, result: TuneResult, output_format: str) -> Tree:
    """Returns the object of `--format json`. A table is printed before the export, which takes a while."""
    refresh_parquet(session.store)
    say(make_console(sys.stderr))
    answer = answer_of(sweep)
    assert answer is not None
    console = make_console(sys.stdout)
    if output_format != "json":
        print_tuning(console, result, session.plan, answer, session.store)
    try:
        record = session.export(result, export_page.page)
        if record and session.plan.out:
            out = Path(session.plan.out)
            answer["export"] = claims.export_as_json(record, out)
            if output_format != "json":
                say(console)
                claims.print_export(console, record, out)
    finally:  # A failed export does not cost the answer.
        if output_format == "json":
            print(json.dumps(answer, indent=1))
    return answer


def _exit_code_of(script_answer: Tree) -> int:
    return 1 if script_answer["problem"] else 0


def _exit_code(result: TuneResult) -> int:
    return 0 if result.winner else 1
