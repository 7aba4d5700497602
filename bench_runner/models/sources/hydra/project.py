"""Composes a model's part of a Hydra project's config. If need be, after importing what the project registers."""

import importlib
import inspect
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bench_runner.config.compose.composer import MAIN_CONFIG, UNUSED_KEYS, load_foreign
from bench_runner.config.compose.interpolation import check_effort, resolved
from bench_runner.core import tree
from bench_runner.core.errors import UsageError
from bench_runner.core.targets import checkout_of
from bench_runner.core.tree import Tree
from bench_runner.core.yaml_file import read_yaml_text

_GROUPS = ("model", "models")
TARGET = "_target_"
_REGISTERS = re.compile(rb"register_(new_)?resolver|ConfigStore")
_LACKS_A_REGISTRATION = re.compile("Unsupported interpolation type|Could not (find|load)")
_NO_CODE = ("outputs", "multirun", "tests", "node_modules", "__pycache__")
_IS_GUARDED = re.compile(rb"^if __name__ ==", re.MULTILINE)


@dataclass(frozen=True)
class Request:
    path: str  # of the model's file, or the main one
    key: str | None
    overrides: list[str]
    kwargs: Tree

    @property
    def folder(self) -> Path:
        path = Path(self.path)
        return path.parents[path.parent.name in _GROUPS]


def contents_of(request: Request) -> tuple[Tree, list[str]]:
    """With the keys of `hydra` that are not used. If it fails here, it is tried as the project's own program would."""
    try:
        return _here(request)
    except UsageError as error:
        if not _LACKS_A_REGISTRATION.search(str(error)):
            raise
        if not (files := list(_registering_files(_top_of(request.folder)))) and not _packages_named(request):
            raise
    question = json.dumps([asdict(request), list(map(str, files))])
    code = f"import sys; sys.path += {sys.path!r}; from {__name__} import answer; answer()"
    done = subprocess.run([sys.executable, "-Pc", code], input=question, capture_output=True, text=True, check=False)
    if done.returncode:
        raise UsageError(f"The project's code failed as it was imported: {done.stderr.strip().splitlines()[-1]}")
    reply = json.loads(done.stdout.splitlines()[-1])
    if "error" in reply:
        raise UsageError(reply["error"])
    return reply["contents"], reply["unused"]


def answer() -> None:
    plain, files = json.load(sys.stdin)
    request = Request(**plain)
    top = _top_of(request.folder)
    sys.path[:0] = [str(folder) for folder in (top, top / "src", request.folder.parent)]
    for package in _packages_named(request):
        with suppress(ModuleNotFoundError):
            importlib.import_module(package)
    for file in map(Path, files):
        with suppress(ValueError):  # Its resolver has been registered through its package already.
            _import(file)
    try:
        contents, unused = _here(request)
        reply: Tree = {"contents": contents, "unused": unused}
    except UsageError as error:
        reply = {"error": str(error)}
    print(f"\n{json.dumps(reply)}")


def _import(file: Path) -> None:
    """Also calls its functions that register, which a program's `main` would."""
    root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    sys.path.append(str(root))
    module = importlib.import_module(".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__"))
    for name, function in list(vars(module).items()):
        is_own = inspect.isfunction(function) and function.__module__ == module.__name__ and "regist" in name.lower()
        if (
            is_own
            and not inspect.signature(function).parameters
            and _REGISTERS.search(inspect.getsource(function).encode())
        ):
            function()


def _top_of(conf: Path) -> Path:
    """The project's folder. Outside a checkout, the one above is the project's only if this one is for its configs."""
    return checkout_of(conf) or (conf.parent if re.search("conf|cfg", conf.name, re.IGNORECASE) else conf)


def _registering_files(top: Path) -> Iterator[Path]:
    """Modules of a package, and scripts that only run under their own name."""
    for folder, folders, names in os.walk(top):
        is_environment = "pyvenv.cfg" in names
        folders[:] = (
            [] if is_environment else sorted(one for one in folders if one.isidentifier() and one not in _NO_CODE)
        )
        for file in (Path(folder, name) for name in sorted(names) if name.endswith(".py") and name[:-3].isidentifier()):
            source = file.read_bytes()
            is_script = b"hydra.main" in source and not _IS_GUARDED.search(source)
            if _REGISTERS.search(source) and not is_script:
                yield file


def _packages_named(request: Request) -> list[str]:
    """Those of the targets that are not PyTorch's."""
    files = {Path(request.path), *(file for group in _GROUPS for file in request.folder.glob(f"{group}/*.yaml"))}
    named = {name for file in files for name in re.findall(r"_target_\s*:\s*[\"']?(\w+)\.", read_yaml_text(file))}
    return sorted(named - {"torch"})


def _here(request: Request) -> tuple[Tree, list[str]]:
    path, folder = Path(request.path), request.folder
    edited_ns = max(file.stat().st_ctime_ns for file in (path, *folder.glob("*/*.yaml"), *folder.glob("*.yaml")))
    whole = dict(_composed(path, folder, tuple(request.overrides), edited_ns))
    unused = whole.pop(UNUSED_KEYS, [])
    return _contents(whole, request), unused


@lru_cache(64)
def _composed(path: Path, folder: Path, overrides: tuple[str, ...], edited_ns: int) -> Tree:
    """An option of the model's group goes into the project's main config, which it may refer to."""
    if path.suffix != ".yaml":
        raise UsageError(f"Hydra reads only .yaml files. Rename {path} to {path.stem}.yaml.")
    if path.parent == folder or not (main := folder / f"{MAIN_CONFIG}.yaml").is_file():
        return load_foreign(folder, str(path.relative_to(folder)), list(overrides), True)
    choice = f"{path.parent.name}={json.dumps(path.stem, ensure_ascii=False)}"
    try:
        return load_foreign(folder, main.name, [choice, *overrides], True)
    except UsageError as error:
        if f"+{path.parent.name}=" not in str(error):  # Hydra's advice for a group that is not among the defaults
            raise
    return load_foreign(folder, main.name, [f"+{choice}", *overrides], True)


def _contents(whole: Tree, request: Request) -> Tree:
    path = request.path
    holders = [key.removesuffix(TARGET).rstrip(".") for key, _ in tree.leaves(whole) if key.endswith(TARGET)]
    key = request.key or next((one for one in ("", *_GROUPS) if one in holders), "")
    if key not in holders:
        hint = f"Set model.key to one of {', '.join(holders[:8])}." if holders else "Name a file that has one."
        raise UsageError(f"{path} has no _target_ at {key or 'its top or under model'}. {hint}")
    whole = tree.copy(whole)
    for name, value in tree.leaves(request.kwargs):
        _change(tree.get(whole, key) if key else whole, name, value)
    node = tree.get(whole, key) if key else whole
    check_effort(whole, {key: node} if key else whole)
    try:
        return resolved(lambda: OmegaConf.select(OmegaConf.create(whole), key), lambda key: True, needs_all=True)
    except OmegaConfBaseException as error:
        own = str(error.full_key).removeprefix(f"{key}.")
        raise UsageError(
            f"In {path}, {error.full_key} has no value: {str(error).splitlines()[0]}. Give it one with "
            f"+model.kwargs.{own}=..., or name the project's main config as model.config."
        ) from None


def _change(node: Tree, name: str, value: Any) -> None:
    try:
        tree.put(node, name, value)
    except KeyError as error:
        raise UsageError(f"Cannot set model.kwargs.{name}: {error.args[0]} has no such part.") from None
