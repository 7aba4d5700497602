"""The state of the user's git checkout."""

import os
import subprocess
from pathlib import Path

from bench_runner.core.columns import Figures
from bench_runner.core.targets import checkout_of, split_target
from bench_runner.core.tree import Tree


def code_path(plain: Tree) -> Path:
    """The path whose checkout a run records."""
    file = split_target(plain["model"].get("target") or "")[0]
    return file or Path(plain["model"].get("root") or plain["workdir"])


def _git(checkout: Path, *arguments: str) -> bytes:
    # Without optional locks, so that a git command which the user runs meanwhile is never refused.
    command = ["git", "--no-optional-locks", *arguments]
    try:
        return subprocess.run(command, cwd=checkout, capture_output=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return b""


def describe_checkout(path: Path) -> Figures:
    checkout = checkout_of(path)
    lines = _git(checkout, "status", "--porcelain=v2", "--branch", "-uno").splitlines() if checkout else []
    commit = next((line.split()[-1].decode() for line in lines if line.startswith(b"# branch.oid")), "(initial)")
    if commit == "(initial)":
        return {}
    return {"git_commit": commit, "git_dirty": any(not line.startswith(b"#") for line in lines)}


def ignored_in(checkout: Path) -> set[Path]:
    """The files and folders that git ignores."""
    listed = _git(checkout, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    return {checkout / os.fsdecode(name) for name in listed.split(b"\0") if name}
