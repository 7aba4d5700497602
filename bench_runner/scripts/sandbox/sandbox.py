"""The sandbox of one run of a script. It guards against a script's accidents, and is no security boundary."""

import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from bench_runner.core import units
from bench_runner.core.errors import UsageError
from bench_runner.scripts.command import ScriptCommand
from bench_runner.scripts.sandbox.caches import compile_caches, download_caches, keep_downloads
from bench_runner.scripts.sandbox.mount_planner import NoOverlay
from bench_runner.scripts.sandbox.named_paths import expanded, paths_in_command
from bench_runner.scripts.sandbox.overlays import Overlays
from bench_runner.scripts.sandbox.redirects import Redirects
from bench_runner.scripts.sandbox.scratch import remove_folder, remove_outside_folders

KIND_VARIABLE = "BENCH_RUNNER_SANDBOX"
_NO_OUTPUT = re.compile(r"/__pycache__/|^/dev/shm/(torch_|sem\.|psm_|nccl-|cuda\.shm|__KMP)")
_KEPT_FREE = 0.1  # of the space that was free before the run


class Sandbox:
    """The script sees its own writes, and nothing else does. They lie in `folder`, which is new."""

    def __init__(self, folder: Path, command: ScriptCommand, writable: Sequence[Path]) -> None:
        """`writable` are the folders whose writes are real."""
        wanted_kind = os.environ.get(KIND_VARIABLE)
        if wanted_kind and wanted_kind != "redirect":
            raise UsageError(f"{KIND_VARIABLE} is {wanted_kind!r}. Set it to redirect, or unset it.")
        folder.mkdir(mode=0o700)
        self._folder = folder.resolve()
        self._is_closed = False
        self._home = expanded("~").resolve()
        named = paths_in_command(command)
        self._named = named
        self._download_caches = [cache for cache in download_caches() if cache.is_apart_from(named)]
        self._compile_caches = compile_caches()
        real = [path.resolve() for path in writable]
        for cache in self._compile_caches:
            if cache.is_apart_from(named) and cache.holds_only_its_own():
                real.append(cache.folder)
        self.why_no_overlay: str | None = None
        self._kind: Overlays | Redirects
        # Its shared blobs would need changes to files that the cache already has.
        self.environment = {"HF_HUB_DISABLE_SHARED_BLOBS": "1"}
        try:
            if wanted_kind:
                raise NoOverlay(f"{KIND_VARIABLE} is set")
            self._kind = Overlays(self._folder, named, real)
        except NoOverlay as error:
            remove_outside_folders(self._folder)
            self.why_no_overlay = str(error)
            self._kind = Redirects(self._folder, real, self.why_no_overlay)
            self._move_compile_caches(real, self._kind.temporary_folder)
        self.environment |= self._kind.environment
        self.description = self._kind.description
        self._free_bytes = shutil.disk_usage(self._kind.folder).free

    def _move_compile_caches(self, real: Sequence[Path], temporary_folder: Path) -> None:
        """A compiler's writes cannot be redirected, so a cache that is held back gives way to an empty one."""
        for cache in self._compile_caches:
            if cache.variable and cache.folder not in real:
                self.environment[cache.variable] = str(temporary_folder / cache.variable.lower())

    def wrap(self, words: Sequence[str]) -> list[str]:
        """Returns the command line that runs these words in the sandbox."""
        return [*self._kind.prefix, *words]

    def why_too_full(self) -> str | None:
        """Returns a message if the run must end before it fills the disk. It is cheap."""
        free_bytes = shutil.disk_usage(self._kind.folder).free
        if free_bytes >= self._free_bytes * _KEPT_FREE:
            return None
        return (
            f"The script was stopped before its files fill the disk. They are held in {self._kind.folder}, where the "
            f"free space fell from {units.size(self._free_bytes)} to {units.size(free_bytes)}. Set TMPDIR to a folder "
            "on a larger disk, or give the script less to write."
        )

    def hint(self, stderr: str) -> str | None:
        """Returns what to add to a failed script's message, if the sandbox may be the cause."""
        if "No space left on device" in stderr:
            return f"The script's files are held in {self._kind.folder}. Set TMPDIR to a folder on a larger disk."
        return self._kind.hint(stderr)

    def written(self) -> dict[Path, Path]:
        """Returns, for each file that the ended script made or changed, where its contents lie. Caches are left out."""
        caches = [cache.folder for cache in self._download_caches]
        files = {}
        for path, location in self._kind.files():
            is_cached = (
                self._is_library_state(path) or _NO_OUTPUT.search(str(path)) or any(map(path.is_relative_to, caches))
            )
            if not is_cached and not location.is_symlink() and not _is_mere_copy(location, path):
                files[path] = location
        return files

    def _is_library_state(self, path: Path) -> bool:
        """Libraries keep their state in the home's hidden folders. Those that the command names may hold results."""
        if not path.is_relative_to(self._home):
            return False
        top = self._home / path.relative_to(self._home).parts[0]
        return top.name.startswith(".") and not any(named.is_relative_to(top) for named in self._named)

    def close(self) -> None:
        """Keeps the script's downloads, and removes all else that it wrote. Its processes must have ended."""
        if self._is_closed:
            return
        self._is_closed = True
        try:
            files = list(self._kind.files())
            for cache in self._download_caches:
                keep_downloads(cache, files)
        finally:
            remove_outside_folders(self._folder)
            remove_folder(self._folder)


def _is_mere_copy(location: Path, path: Path) -> bool:
    try:
        original = path.stat()
    except OSError:
        return False
    copy = location.stat()
    return (copy.st_size, copy.st_mtime_ns) == (original.st_size, original.st_mtime_ns)


def try_sandbox(command: ScriptCommand) -> Sandbox:
    """Returns a closed sandbox, which tells what this command would get."""
    with (
        tempfile.TemporaryDirectory(prefix="bench-runner-") as scratch,
        closing(Sandbox(Path(scratch, "sandbox"), command, writable=[])) as sandbox,
    ):
        return sandbox


def describe_sandbox(command: ScriptCommand) -> str:
    """Returns what happens to this command's files on this machine, in a sentence or two."""
    return try_sandbox(command).description
