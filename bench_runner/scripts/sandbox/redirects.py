"""The sandbox for machines without overlays: Python redirects the script's writes, and the system refuses the rest."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from bench_runner.scripts.sandbox.inside.hook import VARIABLE
from bench_runner.scripts.sandbox.landlock import landlock_version
from bench_runner.scripts.sandbox.launch import LaunchPlan, launcher_words
from bench_runner.scripts.sandbox.scratch import Layer, make_outside_folder

_REFUSALS = re.compile(r"Permission denied|Operation not permitted|readonly database|cannot be opened|nable to open")
_REDIRECTED = "What it writes from Python goes to a scratch folder, so those files stay as they are."
_UNGUARDED = (
    "This machine cannot hold back what other programs write, such as a shell command, nor native libraries that "
    "open files themselves, except the common ones such as torch, safetensors, soundfile, h5py and sqlite."
)


class Redirects:
    def __init__(self, folder: Path, real: Sequence[Path], why_no_overlay: str) -> None:
        self.folder = folder / "redirected"
        self._why_no_overlay = why_no_overlay
        self._layer = Layer(Path("/"), upper=self.folder / "upper")
        self._layer.upper.mkdir(parents=True)
        (self.folder / "deleted").mkdir()
        (self.folder / "version").write_bytes(bytes(8))
        # Its name is short, since a socket's path must be.
        self.temporary_folder = make_outside_folder(folder, Path(tempfile.gettempdir()), prefix="br-")
        real_folders = [str(path) for path in (*real, self.temporary_folder)]
        settings = {
            "folder": str(self.folder),
            "real": real_folders,
            "temporary": str(self.temporary_folder),
            "given_tmpdir": os.environ.get("TMPDIR"),
        }
        self.environment = {
            VARIABLE: json.dumps(settings),
            "TMPDIR": str(self.temporary_folder),
            "PYTHONDONTWRITEBYTECODE": "1",
            "HF_HUB_DISABLE_XET": "1",  # which downloads in native code
        }
        # Loader workers and CUDA make their shared memory in native code.
        allowed = [*real_folders, str(self.folder), "/dev/shm"]
        plan = LaunchPlan()
        seatbelt = _seatbelt_words(allowed)
        self._is_guarded = bool(landlock_version() or seatbelt)
        if landlock_version():
            plan["landlock"] = allowed
        self.prefix = launcher_words(plan, folder) + seatbelt
        self.description = f"{_REDIRECTED} {self._limits()}"

    def _limits(self) -> str:
        if not self._is_guarded:
            return _UNGUARDED
        refusal = "Other programs that it starts cannot write your files"
        if not landlock_version():
            return f"{refusal}."
        changes = "change their modes and times"
        if landlock_version() < 3:
            changes = "truncate them, change their modes and times,"
        return f"{refusal}, though they can {changes} and write in /dev/shm."

    def files(self) -> Iterator[tuple[Path, Path]]:
        return self._layer.files()

    def hint(self, stderr: str) -> str | None:
        if not self._is_guarded or not _REFUSALS.search(stderr):
            return None
        return (
            "If the script works without bench-runner, its sandbox refused a write by another program or by native "
            f"code. Only Python's writes can be redirected here, since {self._why_no_overlay}. Have that part write "
            "in a folder from `tempfile`, or skip it, or run where user namespaces are allowed."
        )


def _seatbelt_words(allowed: Sequence[str]) -> list[str]:
    """Returns the words with which macOS refuses writes elsewhere, or none if it does not."""
    program = shutil.which("sandbox-exec")
    if sys.platform != "darwin" or program is None:
        return []
    words = [program]
    profile = '(version 1) (allow default) (deny file-write*) (allow file-write* (subpath "/dev"))'
    for index, folder in enumerate(allowed):
        words += ["-D", f"FOLDER{index}={folder}"]
        profile += f' (allow file-write* (subpath (param "FOLDER{index}")))'
    words += ["-p", profile]
    if subprocess.run([*words, "/usr/bin/true"], capture_output=True).returncode:
        return []
    return words
