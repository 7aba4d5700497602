"""Composes a config that needs what its project registers: resolvers, and configs in Hydra's ConfigStore.

The project's code is imported in a process of its own, which keeps torch out of this one.
"""

import importlib
import inspect
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from bench_runner.core.errors import UsageError
from bench_runner.core.targets import checkout_of
from bench_runner.core.yaml_file import read_yaml_text
from bench_runner.models.sources.hydra.composing import MODEL_GROUPS, Composed, Request, compose

_REGISTERS = re.compile(rb"register_(new_)?resolver|ConfigStore")
_LACKS_A_REGISTRATION = re.compile("Unsupported interpolation type|Could not (find|load)")  # says OmegaConf or Hydra
_FOLDERS_WITHOUT_CODE = ("outputs", "multirun", "tests", "node_modules", "__pycache__")
_MAIN_GUARD = re.compile(rb"^if __name__ ==", re.MULTILINE)
_TARGET_PACKAGE = re.compile(r"_target_\s*:\s*[\"']?(\w+)\.")


def compose_as_project(request: Request) -> Composed:
    """Composes the model's config. If that lacks a registration, tries again with the project's code imported."""
    try:
        return compose(request)
    except UsageError as error:
        if not _LACKS_A_REGISTRATION.search(str(error)):
            raise
        files = list(_registering_files(_project_folder(request.config_dir)))
        if not files and not _target_packages(request):
            raise
    return _compose_in_subprocess(request, files)


def _compose_in_subprocess(request: Request, files: list[Path]) -> Composed:
    message = json.dumps([asdict(request), list(map(str, files))])
    code = f"import sys; sys.path += {sys.path!r}; from {__name__} import main; main()"
    process = subprocess.run([sys.executable, "-Pc", code], input=message, capture_output=True, text=True, check=False)
    if process.returncode:
        raise UsageError(f"The project's code failed as it was imported: {process.stderr.strip().splitlines()[-1]}")
    reply = json.loads(process.stdout.splitlines()[-1])
    if "error" in reply:
        raise UsageError(reply["error"])
    return Composed(**reply)


def main() -> None:
    """Runs in the subprocess: reads a request and the files to import, and prints the reply as its last line."""
    fields, files = json.load(sys.stdin)
    request = Request(**fields)
    project = _project_folder(request.config_dir)
    sys.path[:0] = [str(folder) for folder in (project, project / "src", request.config_dir.parent)]
    for package in _target_packages(request):
        with suppress(ModuleNotFoundError):
            importlib.import_module(package)
    for file in map(Path, files):
        with suppress(ValueError):  # Its resolver has been registered through its package already.
            _run_registrations(file)
    try:
        reply = compose(request)._asdict()
    except UsageError as error:
        reply = {"error": str(error)}
    print(f"\n{json.dumps(reply)}")


def _run_registrations(file: Path) -> None:
    """Imports a file, and calls its functions that register something, as the program's `main` would."""
    root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    sys.path.append(str(root))
    module_name = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    module = importlib.import_module(module_name)
    for name, function in list(vars(module).items()):
        if not (inspect.isfunction(function) and function.__module__ == module.__name__ and "regist" in name.lower()):
            continue
        if not inspect.signature(function).parameters and _REGISTERS.search(inspect.getsource(function).encode()):
            function()


def _project_folder(config_dir: Path) -> Path:
    """The checkout. Outside of one, the folder above the configs, if theirs has a name such as `conf`."""
    checkout = checkout_of(config_dir)
    if checkout:
        return checkout
    if re.search("conf|cfg", config_dir.name, re.IGNORECASE):
        return config_dir.parent
    return config_dir


def _registering_files(project: Path) -> Iterator[Path]:
    """Yields the project's files that register something, except scripts that would run when imported."""
    for folder, subfolders, names in os.walk(project):
        if "pyvenv.cfg" in names:
            subfolders.clear()
        subfolders[:] = sorted(name for name in subfolders if name.isidentifier() and name not in _FOLDERS_WITHOUT_CODE)
        for name in sorted(names):
            if not (name.endswith(".py") and name.removesuffix(".py").isidentifier()):
                continue
            file = Path(folder, name)
            source = file.read_bytes()
            runs_on_import = b"hydra.main" in source and not _MAIN_GUARD.search(source)
            if _REGISTERS.search(source) and not runs_on_import:
                yield file


def _target_packages(request: Request) -> list[str]:
    """The packages of the `_target_` values in the model's configs, other than torch."""
    files = {Path(request.path)}
    for group in MODEL_GROUPS:
        files.update(request.config_dir.glob(f"{group}/*.yaml"))
    packages = {package for file in files for package in _TARGET_PACKAGE.findall(read_yaml_text(file))}
    return sorted(packages - {"torch"})
