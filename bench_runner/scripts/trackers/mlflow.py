"""MLflow: whatever its URIs say, it writes to a scratch store, and reads from the user's only what that lacks."""

import fcntl
import functools
import os
import pkgutil
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

from bench_runner.scripts.trackers.patching import do_nothing

_READING = ("get_", "search_", "list_", "batch_get_")
_WRITING_ARTIFACTS = ("log_", "delete_", "upload_")


def guard(mlflow: Any, folder: Path) -> None:
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # A server that is down costs minutes otherwise.
    tracking = pkgutil.resolve_name("mlflow.tracking._tracking_service.registry:TrackingStoreRegistry")
    registry = pkgutil.resolve_name("mlflow.tracking._model_registry.registry:ModelRegistryStoreRegistry")
    _hand_out(tracking, functools.partial(_TrackingStore, mlflow, folder / "runs"))
    _hand_out(registry, functools.partial(_RegistryStore, mlflow, folder / "models"))
    _guard_artifacts(folder)


def _hand_out(registry: Any, make_store: Callable[[Callable[[], Any]], Any]) -> None:
    get_store = registry.get_store

    def get_held_store(*args: Any, **kwargs: Any) -> Any:
        return make_store(lambda: get_store(*args, **kwargs))

    registry.get_store = get_held_store


def _guard_artifacts(folder: Path) -> None:
    """A run that the script resumes has its artifacts in the user's store or bucket."""
    registry = pkgutil.resolve_name("mlflow.store.artifact.artifact_repository_registry:ArtifactRepositoryRegistry")
    get_repository = registry.get_artifact_repository
    harmless = (folder.as_uri(), str(folder), "runs:")  # A `runs:` repository hands on to another.

    def get_held_repository(self: Any, artifact_uri: str, *args: Any, **kwargs: Any) -> Any:
        repository = get_repository(self, artifact_uri, *args, **kwargs)
        if not artifact_uri.startswith(harmless):
            for name in dir(type(repository)):
                if name.startswith(_WRITING_ARTIFACTS):
                    setattr(repository, name, do_nothing)
        return repository

    registry.get_artifact_repository = get_held_repository


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The ranks share the scratch store."""
    folder.parent.mkdir(exist_ok=True)
    with folder.with_suffix(".lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@functools.cache
def _scratch_store(path: str, folder: Path) -> Any:
    store_class = pkgutil.resolve_name(path)
    with _locked(folder), patch.dict(os.environ, MLFLOW_ALLOW_FILE_STORE="true"):
        return store_class(folder.as_uri())


class _HeldStore:
    """A store that never calls a writing method of the user's. It connects only when it must read."""

    scratch_class: str

    def __init__(self, mlflow: Any, folder: Path, connect: Callable[[], Any]) -> None:
        self._mlflow = mlflow
        self._folder = folder
        self._connect = connect
        self._scratch = _scratch_store(self.scratch_class, folder)
        self._refusals = (mlflow.exceptions.MlflowException, NotImplementedError)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        member = getattr(self._scratch, name)
        if not callable(member):
            return member
        if name.startswith(_READING):
            return functools.partial(self._read, name)
        return functools.partial(self._write, name)

    def _write(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """The scratch store refuses a change to what only the user's has, and the change is dropped."""
        with suppress(*self._refusals):
            return getattr(self._scratch, method)(*args, **kwargs)
        return None

    def _read(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        try:
            found = getattr(self._scratch, method)(*args, **kwargs)
        except self._refusals:
            return self._read_users(method, *args, **kwargs)
        if not found and method.startswith("search_"):
            with suppress(*self._refusals):
                return self._read_users(method, *args, **kwargs)
        return found

    def _read_users(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._connect(), method)(*args, **kwargs)


class _TrackingStore(_HeldStore):
    """Each experiment that the script asks for exists here, so a script that only logs never meets the server."""

    scratch_class = "mlflow.store.tracking.file_store:FileStore"

    def create_experiment(self, name: str, artifact_location: str | None = None, tags: Any = None) -> str:
        return self.get_experiment_by_name(name).experiment_id

    def get_experiment_by_name(self, experiment_name: str) -> Any:
        with _locked(self._folder):
            experiment = self._scratch.get_experiment_by_name(experiment_name)
            return experiment or self._scratch.get_experiment(self._scratch.create_experiment(experiment_name))

    def get_experiment(self, experiment_id: str | None) -> Any:
        with _locked(self._folder):
            with suppress(*self._refusals):
                return self._scratch.get_experiment(experiment_id)
            # Named for its id, it stands for the user's experiment of that id.
            self._scratch._create_experiment_with_id(str(experiment_id), str(experiment_id), None, None)
            return self._scratch.get_experiment(experiment_id)

    def create_run(self, experiment_id: str | None, *args: Any, **kwargs: Any) -> Any:
        self.get_experiment(experiment_id)
        state = random.getstate()  # A file store draws the run's name.
        try:
            return self._scratch.create_run(experiment_id, *args, **kwargs)
        finally:
            random.setstate(state)

    def get_run(self, run_id: str) -> Any:
        with suppress(*self._refusals):
            return self._scratch.get_run(run_id)
        run = None
        with suppress(*self._refusals):
            run = self._connect().get_run(run_id)
        if not run or run.info.run_id != run_id:
            run = self.create_run(None, user_id="", start_time=0, tags=[], run_name=run_id)
            run.info._run_id = run_id
        # MLflow resumes a run only in the active experiment, whose id is ours.
        run.info._experiment_id = self._mlflow.tracking.fluent._active_experiment_id or run.info.experiment_id
        return run

    def _read_users(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        if "experiment_ids" in kwargs:
            kwargs["experiment_ids"] = self._users_ids(kwargs["experiment_ids"])
        elif method in ("search_runs", "search_logged_models"):
            args = (self._users_ids(args[0]), *args[1:])
        return super()._read_users(method, *args, **kwargs)

    def _users_ids(self, experiment_ids: list[str] | None) -> list[str]:
        users_ids = []
        for experiment_id in experiment_ids or []:
            name = self.get_experiment(experiment_id).name
            if name == experiment_id:
                users_ids.append(experiment_id)
                continue
            experiment = self._connect().get_experiment_by_name(name)
            if experiment:
                users_ids.append(experiment.experiment_id)
        return users_ids


class _RegistryStore(_HeldStore):
    scratch_class = "mlflow.store.model_registry.file_store:FileStore"

    def create_registered_model(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self._write("create_registered_model", name, *args, **kwargs) or self._scratch.get_registered_model(name)

    def create_model_version(self, name: str, *args: Any, **kwargs: Any) -> Any:
        self.create_registered_model(name)
        return self._scratch.create_model_version(name, *args, **kwargs)
