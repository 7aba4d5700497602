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


def script_environment(command: ScriptCommand, variables: Mapping[str, str], shims: Path) -> dict[str, str]:
    """Returns the user's environment with these variables. `shims` is a new folder that it may need."""
    environment = command.environment() | dict(variables)
    environment["PYTHONPATH"] = with_site_folder(environment.get("PYTHONPATH", ""))
    if command.may_replace_python_path():
        path = environment.get("PATH", os.defpath)
        _write_shims(shims, path)
        environment["PATH"] = f"{shims}{os.pathsep}{path}"
    return environment


def _write_shims(folder: Path, path: str) -> None:
    """Writes a `python` and the like that undo a shell script's `PYTHONPATH=. python train.py` as far as we need."""
    folder.mkdir()
    for entry in path.split(os.pathsep):
        for program in Path(entry).glob("*"):
            if _STARTS_PYTHON.fullmatch(program.name) and program.is_file():
                shim = folder / program.name
                site = shlex.quote(SITE_FOLDER)
                shim.write_text(_SHIM.format(folder=shlex.quote(str(folder)), site=site, name=program.name))
                shim.chmod(0o755)
