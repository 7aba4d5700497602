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
from bench_runner.store.snapshots.mirror import link_entries

# With these off, git makes a whole checkout from an index of our own, and keeps nothing of it.
_PLAIN = ("core.sparseCheckout", "core.splitIndex", "core.fsmonitor", "index.sparse", "submodule.recurse")
_SUBMODULE = "160000"
_NOT_A_CACHE, _CROWD = ("pyvenv.cfg", "conda-meta", "xps", "__init__.py"), 200  # A folder of more entries holds data.
_NATIVE = ("*.c", "*.cc", "*.cpp", "*.cu", "*.cuh", "*.h", "*.hpp", "*.pyx", "*.rs")
_OF_A_HOOK = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX", "GIT_COMMON_DIR")


class GitFailed(BenchError):
    pass


@dataclass
class _Room:
    """What is left for copies. A library may write to a cache without Python's knowledge, so small files get one."""

    entries: int = 5000
    size_bytes: int = 2**28

    def copy_or_link(self, source: Path, target: Path) -> None:
        is_code = source.suffix in (".py", ".so", ".pyd") or any((source / name).exists() for name in _NOT_A_CACHE)
        if target.exists() or target.is_symlink():
            return
        if not is_code and source.is_dir() and not source.is_symlink():
            with os.scandir(source) as listing:
                names = [entry.name for entry in islice(listing, _CROWD + 1)]
            if len(names) <= min(_CROWD, self.entries):
                self.entries -= len(names)
                target.mkdir()
                for name in names:
                    self.copy_or_link(source / name, target / name)
                return
        elif not is_code and source.is_file() and (size := source.stat().st_size) <= self.size_bytes // 4:
            self.size_bytes -= size
            shutil.copy2(source, target)
            return
        target.symlink_to(source)


@dataclass(frozen=True)
class Repository:
    top: Path

    def _git(self, *arguments: str, index: str | None = None) -> str:
        settings = [word for key in _PLAIN for word in ("-c", f"{key}=false")]
        command = ["git", "--no-optional-locks", *settings, "-c", f"core.hooksPath={os.devnull}", *arguments]
        environment = {name: value for name, value in os.environ.items() if name not in _OF_A_HOOK}
        environment |= {"GIT_INDEX_FILE": index} if index else {}
        try:
            done = subprocess.run(command, cwd=self.top, env=environment, capture_output=True, check=False)
        except OSError as error:
            raise GitFailed(f"Cannot run git in {self.top}: {error.strerror}.") from None
        if done.returncode:
            raise GitFailed(f"git failed in {self.top}: {os.fsdecode(done.stderr).strip()}")
        return os.fsdecode(done.stdout)

    def resolve(self, ref: str) -> str:
        """The full hash."""
        self._git("rev-parse", "--git-dir")
        try:  # In two steps, since a suffix would become a part of `:/text`.
            found = self._git("rev-parse", "--verify", "--end-of-options", ref).strip()
            return self._git("rev-parse", "--verify", f"{found.lstrip('^')}^{{commit}}").strip()
        except GitFailed:
            raise UsageError(f"{ref} names no commit of {self.top}.{self._if_shallow() or ' Is it fetched?'}") from None

    def _if_shallow(self) -> str:
        is_shallow = self._git("rev-parse", "--is-shallow-repository").strip() == "true"
        return " The clone is shallow: run `git fetch --unshallow`." * is_shallow

    def subject(self, commit: str) -> str:
        return self._git("log", "-1", "--no-show-signature", "--format=%s", commit).strip()

    def parents(self, commit: str) -> list[str]:
        return self._git("rev-parse", f"{commit}^@").split()

    def check_ancestor(self, good: str, bad: str) -> None:
        if good == bad:
            raise UsageError(f"GOOD and BAD are the same commit, {good[:7]}.")
        if self._git("rev-list", "-1", good, "--not", bad):
            fix = self._if_shallow() or " Name the older one first, or take GOOD from `git merge-base`."
            raise UsageError(f"{good[:7]} is no ancestor of {bad[:7]}.{fix}")

    def suspects(self, bad: str, good: Iterable[str]) -> list[str]:
        """`bad` and those before it that are not known to be good. Those that halve them best come first."""
        return [line.split()[0] for line in self._git("rev-list", "--bisect-all", bad, "--not", *good).splitlines()]

    def in_order(self, commits: Iterable[str]) -> dict[str, str]:
        """The subjects of those hashes that it has, with ancestors first."""
        wanted = set(commits)
        listed = self._git(
            "log",
            "--no-show-signature",
            "--date-order",
            "--reverse",
            "--format=%H %s",
            "--ignore-missing",
            *wanted,
            "--",
        )
        return {
            commit: text for commit, _, text in (line.partition(" ") for line in listed.split("\n")) if commit in wanted
        }

    def changes_native_code(self, commit: str) -> bool:
        """Since that commit, up to the one that is checked out."""
        return bool(self._git("diff-tree", "-r", "--name-only", commit, "HEAD", "--", *_NATIVE))

    def unpack(self, commit: str, parent: Path) -> Path:
        """Returns the copy. Untracked files other than code come from the working tree. Neighbours are links."""
        folder = parent / self.top.name
        self._write(commit, folder)
        (folder / ".git").touch()  # marks the folder to import from
        link_entries(self.top.parent, parent)
        return folder

    def _write(self, commit: str, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            self._git("read-tree", commit, index=(index := f"{scratch}/index"))
            self._git(f"--work-tree={folder}", "checkout-index", "--all", index=index)
            entries = [entry.split("\t", 1) for entry in self._git("ls-files", "-sz", index=index).split("\0") if entry]
        for (mode, own, _), name in ((about.split(), name) for about, name in entries):
            if mode == _SUBMODULE and (self.top / name / ".git").exists():
                try:
                    Repository(self.top / name)._write(own, folder / name)
                except GitFailed:
                    raise UsageError(
                        f"The submodule {name} lacks the commit {own[:7]}. Run `git fetch` in it."
                    ) from None
        others = self._git("ls-files", "-z", "--others", "--exclude-standard", "--directory").split("\0")
        room = _Room()
        for path in (*ignored_in(self.top), *(self.top / name for name in others if name and not name.endswith(".py"))):
            if path.name != "__pycache__":
                with suppress(OSError):  # The commit has it, or lacks its folder.
                    room.copy_or_link(path, folder / path.relative_to(self.top))
