"""The process that enters a sandbox, and then becomes the user's command."""

import json
import os
import signal
import sys
from pathlib import Path
from typing import TypedDict

from bench_runner.scripts.sandbox.landlock import restrict_writes
from bench_runner.scripts.sandbox.namespace import MountPlan, enter_namespace

_SETUP_FAILED = 125
_CANNOT_RUN = 127
_MAIN = f"import sys; sys.path.append(sys.argv.pop(1)); from {__name__} import main; main()"


class LaunchPlan(TypedDict, total=False):
    mounts: MountPlan
    landlock: list[str]  # the folders that stay writable


def launcher_words(plan: LaunchPlan, folder: Path) -> list[str]:
    """Returns the words that go before a command. Alone they try the plan, and print the overlays that failed."""
    file = folder / "plan.json"
    file.write_text(json.dumps(plan))
    return [sys.executable, "-I", "-S", "-c", _MAIN, str(Path(__file__).parents[3]), str(file)]


def main() -> None:
    plan: LaunchPlan = json.loads(Path(sys.argv[1]).read_text())
    words = sys.argv[2:]
    environment = _given_environment()
    try:
        failed = _enter(plan)
    except OSError as error:
        print(f"bench-runner could not set up its sandbox, so the script did not run: {error}", file=sys.stderr)
        sys.exit(_SETUP_FAILED)
    if not words:
        print(json.dumps(failed))
        return
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(words[0], words, environment)
    except OSError as error:
        print(f"Cannot run {words[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(_CANNOT_RUN)


def _enter(plan: LaunchPlan) -> list[str]:
    if "mounts" in plan:
        return enter_namespace(plan["mounts"])
    if "landlock" in plan:
        restrict_writes(plan["landlock"])
    return []


def _given_environment() -> dict[bytes, bytes]:
    """Returns the environment without the locale that Python may have added."""
    try:
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    except OSError:
        return dict(os.environb)
    pairs = (entry.partition(b"=") for entry in entries)
    return {name: value for name, _, value in pairs if name}
