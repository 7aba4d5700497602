"""Starts the sandbox's part in a Python process."""

import json
import os

VARIABLE = "BENCH_RUNNER_REDIRECTS"


def install() -> None:
    """Is called once in each Python process of a script, before anything else."""
    if VARIABLE not in os.environ:
        return
    from bench_runner.scripts.sandbox.inside.moves import allow_moves_between_mounts

    settings = json.loads(os.environ[VARIABLE])
    if settings:
        from bench_runner.scripts.sandbox.inside.libraries import redirect_libraries
        from bench_runner.scripts.sandbox.inside.os_functions import redirect_os_functions
        from bench_runner.scripts.sandbox.inside.view import View

        view = View(settings["folder"], settings["real"])
        redirect_os_functions(view)
        redirect_libraries(view, settings["temporary"])
        _restore_tmpdir(settings["given_tmpdir"], settings["temporary"])
    allow_moves_between_mounts()


def _restore_tmpdir(given: str | None, temporary: str) -> None:
    """The script may keep data in the user's TMPDIR, while native code needs one that is really writable."""
    if os.environ.get("TMPDIR") != temporary:
        return
    del os.environ["TMPDIR"]
    if given is not None:
        os.environ["TMPDIR"] = given
    os.putenv("TMPDIR", temporary)
