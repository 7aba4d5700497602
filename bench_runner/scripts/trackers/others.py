"""Comet, Neptune, ClearML and Aim, which each have a way to log nowhere."""

import functools
import os
from pathlib import Path
from typing import Any

from bench_runner.scripts.trackers.patching import change_arguments, do_nothing, force_arguments


def guard_comet(comet: Any, folder: Path) -> None:
    """`comet_ml.start` and `ExistingExperiment` go through this constructor too."""
    force_arguments(comet.Experiment, "__init__", disabled=True)


def guard_neptune(neptune: Any, folder: Path) -> None:
    def log_to_memory(arguments: dict[str, Any]) -> None:
        if (arguments.get("mode") or os.environ.get("NEPTUNE_MODE")) != "read-only":
            arguments["mode"] = "debug"

    for name in ("Run", "Model", "ModelVersion", "Project"):
        if hasattr(neptune, name):
            change_arguments(getattr(neptune, name), "__init__", log_to_memory)


def guard_neptune_scale(neptune: Any, folder: Path) -> None:
    force_arguments(neptune.Run, "__init__", mode="disabled")


def guard_clearml(clearml: Any, folder: Path) -> None:
    """It goes offline only when the script makes a task or a data set, so it can fetch its inputs until then."""
    set_offline = clearml.Task.set_offline
    clearml.Task.set_offline = do_nothing

    def go_offline_before(owner: type, name: str) -> None:
        function = getattr(owner, name).__func__

        @functools.wraps(function)
        def offline(cls: type, *args: Any, **kwargs: Any) -> Any:
            set_offline(True)
            return function(cls, *args, **kwargs)

        setattr(owner, name, classmethod(offline))

    go_offline_before(clearml.Task, "init")
    go_offline_before(clearml.Task, "create")
    go_offline_before(clearml.Dataset, "create")


def guard_aim(aim: Any, folder: Path) -> None:
    def log_to_scratch(arguments: dict[str, Any]) -> None:
        if not arguments.get("read_only"):
            arguments.update(repo=str(folder), run_hash=None)

    change_arguments(aim.Run, "__init__", log_to_scratch)
