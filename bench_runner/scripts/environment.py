"""The environment that puts our `sitecustomize` into each Python of a command."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from bench_runner.scripts.boot.children import SITE_FOLDER, with_site_folder
from bench_runner.scripts.command import ScriptCommand

_STARTS_PYTHON = re.compile(r"python[\d.]*|torchrun|accelerate|deepspeed|uv|poetry")
_SHIM = """#!/bin/sh
PATH=$(printf '%s\\n' "$PATH" | tr : '\\n' | grep -vxF {folder} | paste -sd: -)
export PYTHONPATH={site}${{PYTHONPATH:+:$PYTHONPATH}}
exec {name} "$@"
"""
_BASH_FUNCTION = '() {{ PYTHONPATH={site}${{PYTHONPATH:+:$PYTHONPATH}} command {name} "$@"; }}'


def script_environment(command: ScriptCommand, variables: Mapping[str, str], shims: Path) -> dict[str, str]:
    """Returns the user's environment with these variables. `shims` is a new folder that it may need."""
    environment = command.environment() | dict(variables)
    environment["PYTHONPATH"] = with_site_folder(environment.get("PYTHONPATH", ""))
    if command.may_replace_python_path():
        environment |= _write_shims(shims, environment.get("PATH", os.defpath))
    return environment


def _write_shims(folder: Path, path: str) -> dict[str, str]:
    """Writes a `python` and the like that put us back after `PYTHONPATH=. python train.py`. Returns their variables."""
    folder.mkdir()
    site = shlex.quote(SITE_FOLDER)
    programs = [program for entry in path.split(os.pathsep) for program in Path(entry).glob("*")]
    for name in {program.name for program in programs if _STARTS_PYTHON.fullmatch(program.name)}:
        shim = folder / name
        shim.write_text(_SHIM.format(folder=shlex.quote(str(folder)), site=site, name=name))
        shim.chmod(0o755)
    variables = {"PATH": f"{folder}{os.pathsep}{path}"}
    # Activating an environment puts its programs before the shims, but not before functions.
    for name in ("python", "python3", "torchrun"):
        variables[f"BASH_FUNC_{name}%%"] = _BASH_FUNCTION.format(site=site, name=name)
    return variables
