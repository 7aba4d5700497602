"""Weights & Biases: runs are disabled, while artifacts and other runs can still be read."""

import functools
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench_runner.scripts.trackers.patching import change_arguments, do_nothing

# The methods of the public API that change the server. Versions differ in which they have.
_WRITING_METHODS = {
    "wandb.apis.public:Run": ("update", "save", "delete", "upload_file", "update_state", "log_artifact", "stop"),
    "wandb.apis.public:File": ("delete",),
    "wandb.apis.public.summary:HTTPSummary": ("_write",),
    "wandb.old.summary:HTTPSummary": ("_write",),
    "wandb:Artifact": ("save", "delete", "link", "unlink"),
}
_QUERY_METHODS = {
    "wandb.apis.public.service_api:ServiceApi": "execute_graphql",
    "wandb.apis.public.api:RetryingClient": "execute",
}


def guard(wandb: Any, folder: Path) -> None:
    sweeps = _Sweeps(wandb)
    _replace_everywhere(wandb, "init", _disabled_init(wandb, sweeps))
    _replace_everywhere(wandb, "login", _login)
    _replace_everywhere(wandb, "sweep", sweeps.create)
    _replace_everywhere(wandb, "agent", sweeps.run_trials)
    for path, names in _WRITING_METHODS.items():
        owner = _find(path)
        for name in names:
            if hasattr(owner, name):
                setattr(owner, name, do_nothing)
    wandb.Artifact.wait = lambda artifact, timeout=None: artifact
    for path, name in _QUERY_METHODS.items():
        if hasattr(_find(path), name):
            change_arguments(_find(path), name, _refuse_mutation)


def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


def _replace_everywhere(wandb: Any, name: str, stand_in: Callable[..., Any]) -> None:
    function = getattr(wandb, name)
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] == "wandb" and vars(module).get(name) is function:
            setattr(module, name, stand_in)


def _login(*args: object, key: str | None = None, **kwargs: object) -> bool:
    """Keeps the key for reading."""
    if key:
        os.environ["WANDB_API_KEY"] = key
    return True


def _refuse_mutation(arguments: dict[str, Any]) -> None:
    if any(map(_is_mutation, [*arguments.values(), *arguments.get("args", ())])):
        raise PermissionError("bench-runner does not let a watched script change your W&B project.")


def _is_mutation(query: Any) -> bool:
    if isinstance(query, str):
        return any(line.lstrip().startswith("mutation") for line in query.splitlines())
    return any(getattr(part, "operation", "") == "mutation" for part in getattr(query, "definitions", []))


class _Sweeps:
    """Runs a sweep's function here with each parameter's first value, so that no trial is taken from the server."""

    def __init__(self, wandb: Any) -> None:
        self._wandb = wandb
        self._configs: dict[str, dict[str, Any]] = {}
        self.trial: dict[str, Any] = {}

    def create(self, sweep: Any, *args: object, **kwargs: object) -> str:
        if callable(sweep):
            sweep = sweep()
        sweep_id = f"unlogged{len(self._configs)}"
        self._configs[sweep_id] = sweep
        return sweep_id

    def run_trials(
        self,
        sweep_id: str,
        function: Callable[[], object] | None = None,
        entity: str | None = None,
        project: str | None = None,
        count: int | None = None,
        **kwargs: object,
    ) -> None:
        if function is None:
            raise PermissionError("bench-runner takes no trials from your W&B sweep. Give it the sweep's program.")
        config = self._configs.get(sweep_id.rpartition("/")[2])
        if config is None:
            config = self._wandb.Api().sweep("/".join(filter(None, [entity, project, sweep_id]))).config
        self.trial = _first_value(config)
        try:
            for _ in range(count or 1):
                function()
                self._wandb.finish()
        finally:
            self.trial = {}


def _first_value(parameter: dict[str, Any]) -> Any:
    if "parameters" in parameter:
        return {name: _first_value(inner) for name, inner in parameter["parameters"].items()}
    if "values" in parameter:
        return parameter["values"][0]
    return next((parameter[key] for key in ("value", "min", "mu") if key in parameter), 0)


def _disabled_init(wandb: Any, sweeps: _Sweeps) -> Callable[..., Any]:
    init = wandb.init
    signature = inspect.signature(init)

    @functools.wraps(init)
    def disabled_init(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.arguments["mode"] = "disabled"  # which goes before the settings and the environment
        run = init(*bound.args, **bound.kwargs)
        if sweeps.trial:
            run.config.update(sweeps.trial, allow_val_change=True)
        place = {name: bound.arguments[name] for name in ("entity", "project") if bound.arguments.get(name)}
        _let_read_artifacts(wandb, run, place)
        return run

    return disabled_init


def _let_read_artifacts(wandb: Any, run: Any, place: dict[str, str]) -> None:
    """A disabled run returns None for the weights or data that the script needs."""

    def use_artifact(artifact_or_name: Any, type: str | None = None, *args: object, **kwargs: object) -> Any:
        if not isinstance(artifact_or_name, str):
            return artifact_or_name
        return wandb.Api(overrides=place).artifact(artifact_or_name, type=type)

    def use_model(name: str) -> str:
        artifact = use_artifact(name)
        folder = artifact.download()
        files = list(artifact.manifest.entries)
        if len(files) == 1:
            return str(Path(folder, files[0]))
        return folder

    run.use_artifact = wandb.use_artifact = use_artifact
    run.use_model = wandb.use_model = use_model
