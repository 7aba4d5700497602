"""Reads commits of the user's git repository. Nothing here writes to its working tree, its index or its `.git`."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from bench_runner.core.errors import BenchError, UsageError
from bench_runner.store.snapshots.checkout import ignored_in
from bench_runner.store.snapshots.unpacked import link_entries

# With these off, git makes a whole checkout from an index of our own, and keeps nothing of it.
_SWITCHED_OFF = ("core.sparseCheckout", "core.splitIndex", "core.fsmonitor", "index.sparse", "submodule.recurse")
_SUBMODULE_MODE = "160000"
_NOT_A_CACHE = ("pyvenv.cfg", "conda-meta", "xps", "__init__.py")
_MOST_CACHE_ENTRIES = 200  # A folder of more entries holds data.
_NATIVE_SOURCES = ("*.c", "*.cc", "*.cpp", "*.cu", "*.cuh", "*.h", "*.hpp", "*.pyx", "*.rs")
_HOOK_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX", "GIT_COMMON_DIR")


class GitFailed(BenchError):
    """git is missing, or ended with an error."""


@dataclass
class _CopyBudget:
    """How much may still be copied from the working tree. The rest is linked.

    A library may write to a cache without Python's knowledge, so small files get a copy.
    """

    entries: int = 5000
    size_bytes: int = 2**28

    def copy_or_link(self, source: Path, target: Path) -> None:
        is_code = source.suffix in (".py", ".so", ".pyd") or any((source / name).exists() for name in _NOT_A_CACHE)
        if target.exists() or target.is_symlink():
            return
        if not is_code and source.is_dir() and not source.is_symlink():
            with os.scandir(source) as listing:
                names = [entry.name for entry in islice(listing, _MOST_CACHE_ENTRIES + 1)]
            if len(names) <= min(_MOST_CACHE_ENTRIES, self.entries):
                self.entries -= len(names)
                target.mkdir()
                for name in names:
                    self.copy_or_link(source / name, target / name)
                return
        elif not is_code and source.is_file() and source.stat().st_size <= self.size_bytes // 4:
            self.size_bytes -= source.stat().st_size
            shutil.copy2(source, target)
            return
        target.symlink_to(source)


@dataclass(frozen=True)
class Repository:
    """The git repository of one checkout."""

    top: Path

    def _git(self, *arguments: str, index: str | None = None) -> str:
        settings = [word for key in _SWITCHED_OFF for word in ("-c", f"{key}=false")]
        command = ["git", "--no-optional-locks", *settings, "-c", f"core.hooksPath={os.devnull}", *arguments]
        environment = {name: value for name, value in os.environ.items() if name not in _HOOK_VARIABLES}
        if index:
            environment["GIT_INDEX_FILE"] = index
        try:
            done = subprocess.run(command, cwd=self.top, env=environment, capture_output=True, check=False)
        except OSError as error:
            raise GitFailed(f"Cannot run git in {self.top}: {error.strerror}.") from None
        if done.returncode:
            raise GitFailed(f"git failed in {self.top}: {os.fsdecode(done.stderr).strip()}")
        return os.fsdecode(done.stdout)

    def resolve(self, ref: str) -> str:
        """The full hash of the commit that `ref` names."""
        self._git("rev-parse", "--git-dir")
        try:  # In two steps, since a suffix would become a part of `:/text`.
            object_id = self._git("rev-parse", "--verify", "--end-of-options", ref).strip()
            return self._git("rev-parse", "--verify", f"{object_id.lstrip('^')}^{{commit}}").strip()
        except GitFailed:
            raise UsageError(
                f"{ref} names no commit of {self.top}.{self._shallow_hint() or ' Is it fetched?'}"
            ) from None

    def _shallow_hint(self) -> str:
        if self._git("rev-parse", "--is-shallow-repository").strip() == "true":
            return " The clone is shallow: run `git fetch --unshallow`."
        return ""

    def subject(self, commit: str) -> str:
        return self._git("log", "-1", "--no-show-signature", "--format=%s", commit).strip()

    def parents(self, commit: str) -> list[str]:
        return self._git("rev-parse", f"{commit}^@").split()

    def check_ancestor(self, good: str, bad: str) -> None:
        if good == bad:
            raise UsageError(f"GOOD and BAD are the same commit, {good[:7]}.")
        if self._git("rev-list", "-1", good, "--not", bad):
            fix = self._shallow_hint() or " Name the older one first, or take GOOD from `git merge-base`."
            raise UsageError(f"{good[:7]} is no ancestor of {bad[:7]}.{fix}")

    def suspects(self, bad: str, good: Iterable[str]) -> list[str]:
        """`bad` and those before it that are not known to be good. Those that halve them best come first."""
        return [line.split()[0] for line in self._git("rev-list", "--bisect-all", bad, "--not", *good).splitlines()]

    def in_order(self, commits: Iterable[str]) -> dict[str, str]:
        """The subject of each of these commits that the repository has, with ancestors first."""
        wanted = set(commits)
        options = ("--no-show-signature", "--date-order", "--reverse", "--format=%H %s", "--ignore-missing")
        subjects = {}
        for line in self._git("log", *options, *wanted, "--").split("\n"):
            commit, _, subject = line.partition(" ")
            if commit in wanted:
                subjects[commit] = subject
        return subjects

    def changes_native_code(self, commit: str) -> bool:
        """Whether C, CUDA or like sources differ between the commit and the one that is checked out."""
        return bool(self._git("diff-tree", "-r", "--name-only", commit, "HEAD", "--", *_NATIVE_SOURCES))

    def unpack(self, commit: str, parent: Path) -> Path:
        """Returns a new folder in `parent` with the commit's files, and with links to the checkout's neighbours.

        Untracked files other than code come from the working tree.
        """
        folder = parent / self.top.name
        self._write(commit, folder)
        (folder / ".git").touch()  # marks the folder to import from
        link_entries(self.top.parent, parent)
        return folder

    def _write(self, commit: str, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            index = f"{scratch}/index"
            self._git("read-tree", commit, index=index)
            self._git(f"--work-tree={folder}", "checkout-index", "--all", index=index)
            entries = self._git("ls-files", "-sz", index=index).split("\0")
        for entry in filter(None, entries):
            about, name = entry.split("\t", 1)
            mode, object_id, _ = about.split()
            if mode == _SUBMODULE_MODE and (self.top / name / ".git").exists():
                self._write_submodule(name, object_id, folder / name)
        self._add_untracked(folder)

    def _write_submodule(self, name: str, commit: str, folder: Path) -> None:
        try:
            Repository(self.top / name)._write(commit, folder)
        except GitFailed:
            raise UsageError(f"The submodule {name} lacks the commit {commit[:7]}. Run `git fetch` in it.") from None

    def _add_untracked(self, folder: Path) -> None:
        names = self._git("ls-files", "-z", "--others", "--exclude-standard", "--directory").split("\0")
        untracked = [self.top / name for name in names if name and not name.endswith(".py")]
        budget = _CopyBudget()
        for path in (*ignored_in(self.top), *untracked):
            if path.name != "__pycache__":
                with suppress(OSError):  # The commit has it, or lacks its folder.
                    budget.copy_or_link(path, folder / path.relative_to(self.top))
