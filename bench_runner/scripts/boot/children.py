"""Hides our variables from the script, and passes them to its children whatever environment it gives those."""

import _posixsubprocess
import functools
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from bench_runner.scripts.boot.channel import VARIABLE

SITE_FOLDER = f"{__file__.rpartition(os.sep)[0]}/site"
STOPWATCH_VARIABLE = "BENCH_RUNNER_STOPWATCH"  # the pid of the command's parent
_ENVIRONMENT_OF_FORK_EXEC = 5  # the argument's position


def with_site_folder(python_path: str) -> str:
    if not python_path:
        return SITE_FOLDER
    return SITE_FOLDER + os.pathsep + python_path


def pass_on(variables: Mapping[str, str]) -> None:
    """Makes each child get these variables, and our `sitecustomize`."""
    _hide_from_script()

    def completed(environment: Mapping[Any, Any]) -> dict[str, str]:
        given = {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}
        return {**given, **variables, "PYTHONPATH": with_site_folder(given.get("PYTHONPATH", ""))}

    for name in ("execve", "posix_spawn", "posix_spawnp"):
        setattr(os, name, _completing(getattr(os, name), completed))
    fork_exec = _completing_list(_posixsubprocess.fork_exec, completed)
    vars(_posixsubprocess)["fork_exec"] = fork_exec
    if hasattr(sys.modules.get("subprocess"), "_fork_exec"):
        vars(sys.modules["subprocess"])["_fork_exec"] = fork_exec
    _keep_in_process_environment(variables)


def _hide_from_script() -> None:
    """Changes `os.environ`, but not the process's real environment, which a child inherits by default."""
    shown: dict[bytes, bytes] = vars(os.environ)["_data"]
    for name in (VARIABLE, STOPWATCH_VARIABLE):
        shown.pop(name.encode(), None)
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    python_path = os.pathsep.join(entry for entry in entries if entry != SITE_FOLDER)
    shown[b"PYTHONPATH"] = os.fsencode(python_path)
    if not python_path:
        del shown[b"PYTHONPATH"]


_Completion = Callable[[Mapping[Any, Any]], dict[str, str]]


def _completing(start: Callable[..., Any], completed: _Completion) -> Callable[..., Any]:
    @functools.wraps(start)
    def start_with_variables(path: Any, argv: Any, env: Mapping[Any, Any] | None, **options: Any) -> Any:
        if env is not None:
            env = completed(env)
        return start(path, argv, env, **options)

    return start_with_variables


def _completing_list(fork_exec: Callable[..., int], completed: _Completion) -> Callable[..., int]:
    def fork_exec_with_variables(*given: Any) -> int:
        arguments = list(given)
        entries = arguments[_ENVIRONMENT_OF_FORK_EXEC]
        if entries is not None:
            environment = completed(dict(entry.partition(b"=")[::2] for entry in entries))
            arguments[_ENVIRONMENT_OF_FORK_EXEC] = [os.fsencode("=".join(item)) for item in environment.items()]
        return fork_exec(*arguments)

    return fork_exec_with_variables


def _keep_in_process_environment(variables: Mapping[str, str]) -> None:
    """`os.environ` writes through these two functions."""
    putenv = os.putenv
    unsetenv = os.unsetenv

    def put(name: Any, value: Any) -> None:
        if os.fsdecode(name) == "PYTHONPATH":
            value = with_site_folder(os.fsdecode(value))
        putenv(name, value)

    def unset(name: Any) -> None:
        if os.fsdecode(name) == "PYTHONPATH":
            putenv(name, SITE_FOLDER)
        elif os.fsdecode(name) not in variables:
            unsetenv(name)

    vars(os).update(putenv=put, unsetenv=unset)
