"""Guards each tracker as soon as the script imports it."""

import functools
import pkgutil
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench_runner.scripts.boot.channel import Channel, Kind
from bench_runner.scripts.boot.holding import wait_forever
from bench_runner.scripts.boot.imports import when_imported


@dataclass(frozen=True)
class _Tracker:
    module: str
    mark: str  # an attribute that tells it from another module of that name
    guard: str  # the function that takes the module and a scratch folder. It is imported only with its library.


_TRACKERS = (
    _Tracker("wandb", mark="init", guard="wandb:guard"),
    _Tracker("mlflow", mark="start_run", guard="mlflow:guard"),
    _Tracker("huggingface_hub.hf_api", mark="HfApi", guard="hub:guard"),
    _Tracker("comet_ml", mark="Experiment", guard="others:guard_comet"),
    _Tracker("neptune", mark="Run", guard="others:guard_neptune"),
    _Tracker("neptune_scale", mark="Run", guard="others:guard_neptune_scale"),
    _Tracker("clearml", mark="Task", guard="others:guard_clearml"),
    _Tracker("aim", mark="Run", guard="others:guard_aim"),
)


def guard_trackers(channel: Channel) -> None:
    for tracker in _TRACKERS:
        when_imported(tracker.module, functools.partial(_guard, tracker, channel))


def _guard(tracker: _Tracker, channel: Channel, module: Any) -> None:
    if not hasattr(module, tracker.mark):
        return
    try:
        guard = pkgutil.resolve_name(f"{__package__}.{tracker.guard}")
        guard(module, Path(channel.folder, tracker.module))
    except Exception:
        channel.send(Kind.FAULT, f"{traceback.format_exc()}It cannot keep this {tracker.module} from logging.")
        wait_forever()
