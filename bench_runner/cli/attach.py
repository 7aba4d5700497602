"""What a command does once its jobs are on SLURM: it follows them, or says how to."""

import sys
from collections.abc import Callable, Sequence

from bench_runner.core import units
from bench_runner.report.console import make_console, say
from bench_runner.report.heartbeat import QUIET_S, Heartbeat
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
    line = f"Sweep {sweep.id} is submitted as {units.counted(len(submission.jobs), 'job')} ({arrays})."
    if submission.jobs[0].launcher["wait"]:
        say(make_console(sys.stderr), f"{line} Ctrl-C leaves it running.")
        return True
    say(make_console(sys.stdout), line)
    sys.stdout.flush()
    say_how_to_follow(store, sweep)
    return False


def _noting_changes(note: Callable[[str], None]) -> Callable[[Sequence[JobState]], None]:
    """A callback for the jobs' states, which describes the queue whenever that has changed."""
    last_text = ""

    def on_states(states: Sequence[JobState]) -> None:
        nonlocal last_text
        if not states:
            return
        text = describe_queue(states)
        if text != last_text:
            last_text = text
            note(text)

    return on_states


def _say_detached(store: Store, sweep: Sweep) -> None:
    say(make_console(sys.stderr), f"\nDetached. The jobs of sweep {sweep.id} go on.")
    say_how_to_follow(store, sweep)


def follow_sweep(store: Store, sweep: Sweep, submission: Submission | None = None) -> bool:
    """Shows the progress of a sweep's jobs until they end. Returns False if the user detached."""
    submitted = submission.jobs if submission else ()
    try:
        with signals_interrupt(), Progress(sys.stderr, store) as progress:
            progress.began("waiting for the jobs")
            follow.follow(store, sweep, progress, _noting_changes(progress.note), submitted)
    except KeyboardInterrupt:
        _say_detached(store, sweep)
        return False
    return True


def see_command_through(store: Store, outcome: Outcome) -> int:
    """Announces a command that was sent to a job, follows it if the launcher waits, and returns its exit code."""
    assert outcome.submission is not None
    if not announce(store, outcome.sweep, outcome.submission):
        return 0
    return follow_command(store, outcome.sweep, outcome.submission)


def follow_command(store: Store, sweep: Sweep, submission: Submission) -> int:
    """Relays what the command prints, and returns its exit code."""
    messages = make_console(sys.stderr)
    relayed = 0
    try:
        # A job that runs has its own heartbeat, which takes a moment to arrive.
        with signals_interrupt(), Heartbeat(sys.stderr, QUIET_S + 2 * follow.LOOK_S) as heartbeat:
            heartbeat.began("waiting for the jobs")
            for _ in follow.until_ended(sweep, Activity.of(sweep), _noting_changes(heartbeat.say)):
                end = _relay_messages(submission, relayed)
                if end > relayed:
                    heartbeat.reset()
                relayed = end
    except KeyboardInterrupt:
        _say_detached(store, sweep)
        return 1
    ending = submission.jobs[-1].ending
    if ending and submission.output.exists():
        sys.stdout.write(printable(submission.output.read_text("utf-8", "replace")))
    if not ending or ending.reason:
        for line in explain_endings(submission.states()):
            say(messages, line, "red")
    return ending.code if ending else 1


def _relay_messages(submission: Submission, start: int) -> int:
    """Prints the job's whole lines from the character `start` on, and returns where the next call is to start."""
    if not submission.messages.exists():
        return start
    text = submission.messages.read_text("utf-8", "replace")
    end = text.rfind("\n") + 1
    sys.stderr.write(printable(text[start:end]))
    return max(start, end)
