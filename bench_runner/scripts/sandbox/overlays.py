"""The sandbox in which the kernel takes every write, of any program, to an overlay."""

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
from bench_runner.scripts.sandbox.launch import LaunchPlan, launcher_words
from bench_runner.scripts.sandbox.mount_planner import SHARED_MEMORY, MountPlanner, NoOverlay
from bench_runner.scripts.sandbox.mount_table import DISK_TYPES, Mount, mount_of, read_mounts
from bench_runner.scripts.sandbox.named_paths import other_likely_paths
from bench_runner.scripts.sandbox.namespace import MountPlan, Step
from bench_runner.scripts.sandbox.scratch import make_outside_folder

_CAP_SYS_ADMIN = 1 << 21
_LEAST_FREE_BYTES = 2**30
_TRIAL_LIMIT_S = 60
_REFUSALS = re.compile(
    "Read-only file system|Value too large for defined data type|Invalid cross-device link|Device or resource busy"
    "|Too many levels of symbolic links|Permission denied"
)


class Overlays:
    description = "What it writes to files goes to a scratch folder, so your files stay as they are."

    def __init__(self, folder: Path, named: Sequence[Path], real: Sequence[Path]) -> None:
        """Raises NoOverlay if this machine or the command's folders allow none. `named` begins with its folder."""
        if sys.platform != "linux":
            raise NoOverlay("overlays need Linux")
        self.environment = {VARIABLE: "{}"}
        self._sandbox_folder = folder
        self._working_folder = named[0]
        self._is_privileged = _is_privileged()
        try:
            self._set_up(named, real)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise NoOverlay(str(error)) from error

    def _set_up(self, named: Sequence[Path], real: Sequence[Path]) -> None:
        self._try([])
        others = other_likely_paths(named)
        mounts = read_mounts()
        self.folder = self._make_folder(self._place_for_layers(mounts))
        memory_folder = self.folder
        if SHARED_MEMORY in mounts and os.access(SHARED_MEMORY, os.W_OK):
            memory_folder = self._make_folder(SHARED_MEMORY)
        planner = MountPlanner(mounts, self.folder, memory_folder, self._working_folder, self._is_privileged)
        steps = planner.plan(named, others, real)
        failed = self._try(steps)
        for path in (*named, Path(tempfile.gettempdir()).resolve(), SHARED_MEMORY.resolve()):
            step = planner.step_of(path)
            is_read_only = step is None or step["action"] == "read-only" or step["path"] in failed
            if is_read_only and os.access(path, os.W_OK) and (path.is_dir() or path.is_file()):
                raise NoOverlay(f"{path} cannot be overlaid")
        self._layers = list(planner.layers.values())
        self._mount_points = {Path(step["path"]) for step in steps}

    def _try(self, steps: list[Step]) -> list[str]:
        """Writes the plan, and carries it out in a process that then ends. Returns the overlays that failed."""
        staging = self._sandbox_folder / "staging"
        staging.mkdir(exist_ok=True)
        mounts = MountPlan(steps=steps, staging=str(staging), is_privileged=self._is_privileged)
        self.prefix = launcher_words(LaunchPlan(mounts=mounts), self._sandbox_folder)
        trial = subprocess.run(
            self.prefix, cwd=self._working_folder, capture_output=True, text=True, timeout=_TRIAL_LIMIT_S
        )
        if trial.returncode and not steps:
            raise NoOverlay("this machine allows no private mounts")
        if trial.returncode:
            cause = trial.stderr.strip().partition(": ")[2]
            raise NoOverlay(f"the overlays could not be mounted ({cause})")
        return json.loads(trial.stdout)

    def _place_for_layers(self, mounts: dict[Path, Mount]) -> Path:
        """An upper layer cannot lie on NFS, or on a container's overlay."""
        given = self._sandbox_folder
        for place in (given, Path("/tmp").resolve(), Path("/var/tmp").resolve(), SHARED_MEMORY):
            mount = mount_of(place, mounts)
            if mount is None or mount.type not in DISK_TYPES or not os.access(place, os.W_OK):
                continue
            has_room = place == given or shutil.disk_usage(place).free >= _LEAST_FREE_BYTES
            if has_room and (self._is_privileged or _takes_user_attributes(place)):
                return place
        raise NoOverlay("no temporary folder lies on a local disk")

    def _make_folder(self, place: Path) -> Path:
        return make_outside_folder(self._sandbox_folder, place, prefix="bench-runner-layers-")

    def files(self) -> Iterator[tuple[Path, Path]]:
        for layer in self._layers:
            yield from ((path, location) for path, location in layer.files() if path not in self._mount_points)

    def hint(self, stderr: str) -> str | None:
        if not _REFUSALS.search(stderr):
            return None
        return (
            "If the script works without bench-runner, its sandbox refused a path that it could not overlay. Name "
            "that folder in the script's arguments or in an environment variable, or set BENCH_RUNNER_SANDBOX=redirect."
        )


def _is_privileged() -> bool:
    """Returns whether this process may mount, and not merely as the root of a container's user namespace."""
    try:
        status = Path("/proc/self/status").read_text(errors="replace")
        user_map = Path("/proc/self/uid_map").read_text().split()
    except OSError:
        return False
    capabilities = int(status.partition("CapEff:")[2].split()[0], 16)
    return bool(capabilities & _CAP_SYS_ADMIN) and user_map == ["0", "0", "4294967295"]


def _takes_user_attributes(place: Path) -> bool:
    """Without them a deleted folder cannot be made again."""
    with tempfile.TemporaryFile(dir=place) as file:
        try:
            os.setxattr(file.fileno(), "user.trial", b"")
        except OSError:
            return False
    return True
