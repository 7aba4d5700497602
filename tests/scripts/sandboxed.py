"""Runs commands in a sandbox. As a program it does so for another user, and needs only the standard library."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import bench_runner
from bench_runner.scripts.command import ScriptCommand
from bench_runner.scripts.sandbox.sandbox import Sandbox

ROOT = Path(bench_runner.__file__).parents[1]


def run_sandboxed(*words, writable=()):
    """Returns the ended run, with the text of each file that it wrote."""
    words = [str(word) for word in words]
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "sitecustomize.py").write_text(
            "from bench_runner.scripts.sandbox.inside.hook import install\ninstall()"
        )
        command = ScriptCommand(tuple(words), Path.cwd())
        with closing(Sandbox(Path(scratch, "sandbox"), command, writable)) as sandbox:
            environment = os.environ | sandbox.environment | {"PYTHONPATH": f"{scratch}:{ROOT}"}
            done = subprocess.run(sandbox.wrap(words), env=environment, capture_output=True, text=True)
            written = {str(path): location.read_text("latin-1") for path, location in sandbox.written().items()}
            outside = [link.readlink() for link in Path(scratch, "sandbox").glob("outside-*")]
        assert not any(folder.exists() for folder in [Path(scratch, "sandbox"), *outside])
    return SimpleNamespace(
        code=done.returncode,
        stdout=done.stdout,
        stderr=done.stderr,
        written=written,
        hint=sandbox.hint(done.stderr),
        why_no_overlay=sandbox.why_no_overlay,
    )


if __name__ == "__main__":
    print(json.dumps(vars(run_sandboxed(*sys.argv[1:]))))
