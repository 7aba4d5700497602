"""The caches that outlast a run, to spare the user a download or a compilation."""

import contextlib
import getpass
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench_runner.scripts.sandbox.named_paths import expanded


@dataclass(frozen=True)
class Cache:
    folder: Path
    variable: str | None  # that chose the folder
    names: str  # a pattern for the cache's own entries

    def is_apart_from(self, named: Sequence[Path]) -> bool:
        """Returns whether the cache and the user's project hold nothing of each other. `named` begins with that."""
        home = _resolved("~")
        if any(path.is_relative_to(self.folder) for path in (*named, home)):
            return False
        is_in_project = self.folder.is_relative_to(named[0]) and not home.is_relative_to(named[0])
        return self.variable is None or not is_in_project

    def holds_only_its_own(self) -> bool:
        try:
            names = [entry.name for entry in self.folder.iterdir()]
        except OSError:
            return False
        is_inductors_default = self.folder.name.startswith("torchinductor_")  # whose entries vary with the version
        return is_inductors_default or all(re.fullmatch(self.names, name) for name in names)


def download_caches() -> list[Cache]:
    """A run's writes to these are held back like any other, since users keep weights of their own there."""
    return [
        _cache(
            {
                "HF_HUB_CACHE": "",
                "HUGGINGFACE_HUB_CACHE": "",
                "HF_HOME": "hub",
                "XDG_CACHE_HOME": "huggingface/hub",
            },
            default="~/.cache/huggingface/hub",
            names=r"(models|datasets|spaces)--[^/]+/(blobs/[0-9a-f]{40,64}|(snapshots|refs|\.no_exist)/.+)",
        ),
        _cache(
            {"TORCH_HOME": "hub/checkpoints", "XDG_CACHE_HOME": "torch/hub/checkpoints"},
            default="~/.cache/torch/hub/checkpoints",
            names=r"(?!tmp)[^/]+(?<!\.partial)",
        ),
    ]


def compile_caches() -> list[Cache]:
    """A run writes these for real, since compilers do so in native code. All that they hold can be made again."""
    inductor = _cache(
        {"TORCHINDUCTOR_CACHE_DIR": ""},
        default=f"{tempfile.gettempdir()}/torchinductor_{_user_name()}",
        names=r"[a-z0-9]{2}|aotautograd|cache|dynamo|fxgraph|gcc|locks|precompiled_headers|triton",
    )
    triton = _cache(
        {"TRITON_CACHE_DIR": "", "TRITON_HOME": ".triton/cache"}, default="~/.triton/cache", names=r"[\w-]{32,}"
    )
    cuda = _cache({"CUDA_CACHE_PATH": ""}, default="~/.nv/ComputeCache", names=r"[0-9a-f]|index")
    numba = _cache({"NUMBA_CACHE_DIR": ""}, default="~/.cache/numba", names=r".*_[0-9a-f]{40}")
    with contextlib.suppress(OSError):
        if inductor.variable is None:
            inductor.folder.mkdir(exist_ok=True)
        if triton.variable is None and Path("/dev/nvidiactl").exists():
            triton.folder.mkdir(parents=True, exist_ok=True)
    return [inductor, triton, cuda, numba]


def keep_downloads(cache: Cache, files: Iterable[tuple[Path, Path]]) -> None:
    """Adds a run's finished downloads to the cache. It replaces nothing."""
    downloads = []
    for path, location in files:
        if not path.is_relative_to(cache.folder):
            continue
        name = path.relative_to(cache.folder)
        is_in_snapshot = name.parts[1:2] == ("snapshots",)
        if re.fullmatch(cache.names, str(name)) and location.is_symlink() == is_in_snapshot:
            downloads.append((path, location))
    # Blobs come before the links to them, and those before the names of their revisions.
    downloads.sort(key=lambda download: ("refs" in download[0].parts, download[1].is_symlink()))
    with contextlib.suppress(OSError):  # A full or read-only cache only costs a download.
        for path, location in downloads:
            if not os.path.lexists(path) and path.resolve().is_relative_to(cache.folder):
                _add(location, path)


def _add(location: Path, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(location, path, follow_symlinks=False)
    except OSError:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            copy = shutil.copy(location, folder, follow_symlinks=False)
            if not os.path.lexists(path):
                Path(copy).rename(path)


def _cache(subfolders: dict[str, str], default: str, names: str) -> Cache:
    """`subfolders` says where the cache lies in each variable's folder. The first variable that is set counts."""
    for variable, subfolder in subfolders.items():
        if os.environ.get(variable):
            return Cache(_resolved(str(Path(os.environ[variable], subfolder))), variable, names)
    return Cache(_resolved(default), None, names)


def _resolved(text: str) -> Path:
    return Path(os.path.realpath(expanded(text)))


def _user_name() -> str:
    """Returns the name that inductor uses."""
    try:
        return re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, OSError):
        return f"uid_{os.getuid()}"
