"""What the caller of a command's job gets back. These need no cluster."""

import pytest

from bench_runner.core.errors import BenchError, UsageError
from bench_runner.run.command import wait_for_result
from bench_runner.run.command_job import CommandJob, JobRequest
from bench_runner.run.sweep import Outcome, new_sweep
from bench_runner.store.submission import Ending, Submission, SubmittedJob, next_submission_folder

pytestmark = pytest.mark.quick


@pytest.fixture
def outcome(store):
    with new_sweep(store, [], None, "bench-runner fit") as sweep:
        folder = next_submission_folder(sweep)
        submission = Submission(folder, "cluster", "someone", [SubmittedJob(folder, "7", {}, [])], None)
        submission.save()
    return Outcome(sweep, submission=submission)


def test_a_saved_result_is_returned_whatever_the_exit_code(store, outcome):
    job = CommandJob(JobRequest("fit", {}), store, outcome.sweep, outcome.submission.folder)
    job.save_result([{"ratio": 1.5}])
    outcome.submission.jobs[0].end(Ending(1))
    assert wait_for_result(outcome) == [{"ratio": 1.5}]


@pytest.mark.parametrize(
    ("ending", "error", "text"),
    [
        (Ending(2, "Add --carry."), UsageError, "Add --carry."),
        (Ending(1, "git failed."), BenchError, "git failed."),
        (Ending(0), BenchError, "bench-runner logs"),
    ],
)
def test_a_job_without_a_result_raises_what_it_ended_with(outcome, ending, error, text):
    outcome.submission.jobs[0].end(ending)
    with pytest.raises(error, match=text) as raised:
        wait_for_result(outcome)
    assert raised.type is error
