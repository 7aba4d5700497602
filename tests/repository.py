"""Git repositories of a model whose steps take a known time."""

import hashlib
import subprocess
from pathlib import Path

from tests.harness import QUICK, ROOT, write

NET = """
import sys, torch
sys.path.append({tests!r})
from fake_clock import spend
class Net(torch.nn.Module):
    def forward(self, x):
        assert len(x) != {fails_at}
        spend({seconds} * getattr(sys, "slowness", 1))
        torch.empty({mib} * 2**18)
        return x
"""
OWN = [*QUICK, "timing.processes=4", "timing.iterations=4", "suite=inference", "model=custom", "model.input=[batch,4]"]


def edit(folder=".", seconds=0.004, mib=1, fails_at=0):
    write(f"{folder}/net.py", NET.format(tests=str(ROOT / "tests"), seconds=seconds, mib=mib, fails_at=fails_at))


def git(*words, cwd=None):
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "protocol.file.allow=always"]
    return subprocess.run(
        ["git", *settings, *words], cwd=cwd, check=True, capture_output=True, text=True
    ).stdout.strip()


def commit(message="A change", cwd="."):
    if not Path(cwd, ".git").exists():
        git("init", "-b", "main", cwd=cwd)
        write(f"{cwd}/.gitignore", "outputs/\n__pycache__/\n*.local\n")
    git("add", "-A", cwd=cwd)
    git("commit", "--allow-empty", "-m", message, cwd=cwd)
    return git("rev-parse", "HEAD", cwd=cwd)


def fingerprint(folder="."):
    """Of the working tree and of .git, with the files' times."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and "outputs" not in path.parts)
    return {str(path): (hashlib.sha256(path.read_bytes()).hexdigest(), path.stat().st_mtime_ns) for path in files}
