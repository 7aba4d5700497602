"""The state of the user's git checkout."""

import os
import subprocess
from pathlib import Path

from bench_runner.core.columns import Figures
from bench_runner.core.targets import checkout_of, split_target
from bench_runner.core.tree import Tree


def code_path(plain: Tree) -> Path:
    """Returns the path whose checkout a run records: the model's file, or else its root or the working folder."""
    file, _, _ = split_target(plain["model"].get("target") or "")
    return file or Path(plain["model"].get("root") or plain["workdir"])


def _git(checkout: Path, *arguments: str) -> bytes:
    """Returns a git command's output, which is empty if it fails."""
    # Without optional locks, so that a git command which the user runs meanwhile is never refused.
    command = ["git", "--no-optional-locks", *arguments]
    try:
        return subprocess.run(command, cwd=checkout, capture_output=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return b""


def describe_checkout(path: Path) -> Figures:
    """Returns the git columns of the checkout around a path. There are none without a checkout or a commit."""
    checkout = checkout_of(path)
    if checkout is None:
        return {}
    lines = _git(checkout, "status", "--porcelain=v2", "--branch", "-uno").splitlines()
    commits = [line.split()[-1].decode() for line in lines if line.startswith(b"# branch.oid")]
    if not commits or commits[0] == "(initial)":
        return {}
    return {"git_commit": commits[0], "git_dirty": any(not line.startswith(b"#") for line in lines)}


def ignored_in(checkout: Path) -> set[Path]:
    """Returns the files and folders that git ignores."""
    listed = _git(checkout, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    return {checkout / os.fsdecode(name) for name in listed.split(b"\0") if name}
