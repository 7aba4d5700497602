"""The Python function that profiles a script."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench_runner.api.calling import StrPath, heartbeat_for, positive_amount, script_command
from bench_runner.config.output_dir import DEFAULT_OUTPUT_DIR
from bench_runner.core import units
from bench_runner.core.errors import UsageError
from bench_runner.profiling.command import profile_script
from bench_runner.report.profiling.publishing import hide_secrets, page_path, profile_as_json, save_page
from bench_runner.store.store import Store


def profile(
    command: str | Sequence[StrPath],
    *,
    seconds: float | str = 30,
    out: StrPath | None = None,
    output_dir: StrPath = DEFAULT_OUTPUT_DIR,
    progress: bool = True,
) -> dict[str, Any]:
    """Runs an unedited script for a while, and says where its time goes. Returns the object of `profile --format json`.

    `command` is what follows `--`, as one text or as a list of words: `"python train.py --epochs 3"`. The HTML page
    goes to `out`, or else into the store, and `page` has its path.
    """
    script = script_command(command)
    watched_s = positive_amount("seconds", seconds, units.parse_run_time)
    if watched_s is None:
        raise UsageError("seconds must be a number above zero, not None.")
    store = Store(Path(output_dir))
    page = page_path(None if out is None else Path(out), store)
    with heartbeat_for(progress) as listener:
        found = hide_secrets(profile_script(script, watched_s, listener), script)
    save_page(found, page, store)
    return profile_as_json(found, page)
