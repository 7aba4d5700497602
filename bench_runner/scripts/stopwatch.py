"""A program that runs the user's command as its child, and says when that began and ended.

It runs inside the sandbox, so neither the sandbox's set-up nor its unmounting counts. It runs without `site`, as
`stopwatch.py CHANNEL WORDS...`, and so is not one of the script's processes.
"""

import os
import signal
import sys

_NOT_STARTED = 127  # as in a shell


def main(folder: str, *words: str) -> None:
    sys.path.append(__file__.rsplit(os.sep, 3)[0])
    from bench_runner.scripts.boot.channel import Channel, Kind
    from bench_runner.scripts.boot.children import STOPWATCH_VARIABLE

    channel = Channel(folder)
    environment = os.environ | {STOPWATCH_VARIABLE: str(os.getpid())}
    ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
    channel.send(Kind.LAUNCHED)
    try:
        # In a group of its own, the script may signal that group.
        pid = os.posix_spawnp(words[0], words, environment, setpgroup=0, setsigdef=ignored_by_python)
    except OSError as error:
        print(f"Cannot run {words[0]}: {error.strerror}.", file=sys.stderr, flush=True)
        channel.send(Kind.EXITED, code=_NOT_STARTED)
        return
    _, status = os.waitpid(pid, 0)
    channel.send(Kind.EXITED, code=os.waitstatus_to_exitcode(status))


if __name__ == "__main__":
    main(*sys.argv[1:])
