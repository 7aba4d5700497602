"""What a command does once its jobs are on SLURM: it follows them, or says how to."""

import sys
from collections.abc import Callable, Sequence

from bench_runner.core import units
from bench_runner.report.console import make_console, say
from bench_runner.report.jobs import describe_queue, explain_endings
from bench_runner.report.progress import Progress
from bench_runner.report.text import printable, store_option
from bench_runner.run.interrupts import signals_interrupt
from bench_runner.run.slurm import follow
from bench_runner.run.sweep import Outcome
from bench_runner.store import scheduler
from bench_runner.store.store import Store
from bench_runner.store.submission import Activity, JobState, Submission
from bench_runner.store.sweep import Sweep


def say_how_to_follow(store: Store, sweep: Sweep) -> None:
    messages = make_console(sys.stderr)
    say(messages, f"To follow: bench-runner status --follow {sweep.id}{store_option(store)}")
    say(messages, f"To cancel: bench-runner cancel {sweep.id}{store_option(store)}")


def announce(store: Store, sweep: Sweep, submission: Submission) -> bool:
    """Says what was submitted, and returns whether the command is to wait for it."""
    arrays = ", ".join(dict.fromkeys(scheduler.array_of(job.id) for job in submission.jobs))
    waits = bool(submission.jobs[0].launcher["wait"])
    line = f"Sweep {sweep.id} is submitted as {units.counted(len(submission.jobs), 'job')} ({arrays})."
    say(make_console(sys.stderr if waits else sys.stdout), line + " Ctrl-C leaves it running." * waits)
    if not waits:
        sys.stdout.flush()
        say_how_to_follow(store, sweep)
    return waits


def _noting_changes(note: Callable[[str], None]) -> Callable[[Sequence[JobState]], None]:
    last = [""]

    def on_states(states: Sequence[JobState]) -> None:
        if states and (text := describe_queue(states)) != last[0]:
            last[0] = text
            note(text)

    return on_states


def _detached(store: Store, sweep: Sweep) -> None:
    say(make_console(sys.stderr), f"\nDetached. The jobs of sweep {sweep.id} go on.")
    say_how_to_follow(store, sweep)


def follow_sweep(store: Store, sweep: Sweep, submission: Submission | None = None) -> bool:
    """False if the user detached."""
    try:
        with signals_interrupt(), Progress(sys.stderr, store) as progress:
            follow.follow(store, sweep, progress, _noting_changes(progress.note), submission.jobs if submission else ())
    except KeyboardInterrupt:
        _detached(store, sweep)
        return False
    return True


def see_command_through(store: Store, outcome: Outcome) -> int:
    """For a command that was sent to a job."""
    assert outcome.submission is not None
    is_awaited = announce(store, outcome.sweep, outcome.submission)
    return follow_command(store, outcome.sweep, outcome.submission) if is_awaited else 0


def follow_command(store: Store, sweep: Sweep, submission: Submission) -> int:
    """Relays what the command prints, and returns its exit code."""
    messages, relayed = make_console(sys.stderr), 0
    try:
        with signals_interrupt():
            for _ in follow.until_ended(sweep, Activity.of(sweep), _noting_changes(lambda text: say(messages, text))):
                text = submission.messages.read_text("utf-8", "replace") if submission.messages.exists() else ""
                sys.stderr.write(printable(text[relayed : (end := text.rfind("\n") + 1)]))
                relayed = max(relayed, end)
    except KeyboardInterrupt:
        _detached(store, sweep)
        return 1
    ending = submission.jobs[-1].ending
    if ending and submission.output.exists():
        sys.stdout.write(printable(submission.output.read_text("utf-8", "replace")))
    if not ending or ending.reason:
        for line in explain_endings(submission.states()):
            say(messages, line, "red")
    return ending.code if ending else 1
