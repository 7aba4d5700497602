"""The state of the user's git checkout."""

import subprocess
from pathlib import Path
from typing import Any

from bench_runner.experiment.pins import checkout_of, split_target
from bench_runner.experiment.tree import Tree


def describe_checkout(config: Tree) -> dict[str, Any]:
    file = split_target(config["model"].get("target") or "")[0]
    checkout = checkout_of(file or Path(config["model"].get("root") or config["workdir"]))
    if checkout is None:
        return {}
    # Without optional locks, so that a git command which the user runs meanwhile is never refused.
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        lines = subprocess.run(command, cwd=checkout, capture_output=True, timeout=20, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return {}
    commit = next(line.split()[-1].decode() for line in lines if line.startswith(b"# branch.oid"))
    if commit == "(initial)":
        return {}
    return {"git_commit": commit, "git_dirty": any(not line.startswith(b"#") for line in lines)}
