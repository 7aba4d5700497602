"""Times one of our workers against a script, which takes as many steps as each line that it reads says."""

import statistics
import subprocess
from contextlib import ExitStack
from pathlib import Path

from bench_runner.protocol import Requests


def time_over(subject, command, pairs=5, rounds=24, steps=3):
    """Our step's time over the script's, in each of several pairs of live processes that take turns."""
    ratios = []
    for _ in range(pairs):
        with ExitStack() as stack:
            pipes = {
                "stdin": subprocess.PIPE,
                "stdout": subprocess.PIPE,
                "stderr": stack.enter_context(Path("log").open("w")),
            }
            other = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
            worker = stack.enter_context(subject.worker("paired"))
            worker.call(Requests.prepare, subject.build)

            def ours(worker=worker):
                return statistics.median(worker.call(Requests.sample, count=steps)["seconds"]["step"])

            def theirs(other=other):
                print(steps, file=other.stdin, flush=True)
                answer = other.stdout.readline()
                assert answer, Path("log").read_text()[-3000:]
                return float(answer)

            turns = [{side: side() for side in (ours, theirs)[:: (-1) ** turn]} for turn in range(rounds + 2)]
            ratios.append(statistics.median(times[ours] / times[theirs] for times in turns[2:]))
    return ratios
