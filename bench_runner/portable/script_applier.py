"""One export's part in a script that `run.py` runs."""

import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import nn

from bench_runner.portable import drop_in
from bench_runner.portable.call_counts import CallCounts, total
from bench_runner.portable.exported_module import ExportedModule, OtherModel, Recognised
from bench_runner.portable.fast_path import GuardedPath, RunnerLoader
from bench_runner.portable.generation_path import ExportedGenerator, GenerationPath
from bench_runner.portable.identity import parameter_count
from bench_runner.portable.script_path import ScriptForward, ScriptPath
from bench_runner.portable.script_report import Usage
from bench_runner.portable.script_run import Refusal, Script


class ScriptApplier:
    """Applies the export's programs to one module at a time, and never raises."""

    def __init__(
        self,
        loading: Callable[[], AbstractContextManager[object]],
        loaders: Mapping[Path, RunnerLoader],
        script: Script,
    ) -> None:
        """A program is loaded within `loading`. `loaders` are by the programs' folders."""
        self._loading = loading
        self._loaders = loaders
        self._script = script
        self._shared_runners: dict[Path, object] = {}  # those that hold nothing of a module, and so serve each copy
        self._counts: list[CallCounts] = []
        self._apply_s = 0.0

    def apply_to(self, module: nn.Module, suspect: str | None) -> Refusal | None:
        """Returns why the module is left as it is, if it is. `suspect` is a weight to look at first."""
        start = time.perf_counter()
        try:
            with warnings.catch_warnings(action="ignore"):  # The script's filters may turn them into errors.
                return self._apply_to(module, suspect)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            return Refusal(f"the export does not load: {cause}")
        finally:
            self._apply_s += time.perf_counter() - start

    def usage(self) -> Usage:
        calls = total(counts.so_far() for counts in self._counts)
        return Usage(**calls, left_alone=[], apply_s=self._apply_s)

    def after_fork(self) -> None:
        self._apply_s = 0.0
        for counts in self._counts:
            counts.reset()

    @cached_property
    def _exports(self) -> dict[Path, ExportedModule]:
        return {folder: drop_in.read(folder) for folder in self._loaders}

    def _apply_to(self, module: nn.Module, suspect: str | None) -> Refusal | None:
        refusal = Refusal("it is another model", is_unrelated=True)
        is_torchs_class = type(module).__module__.startswith("torch.")
        for folder, exported in self._exports.items():
            is_unrelated = is_torchs_class and parameter_count(module) != exported.identity.parameter_count
            if is_unrelated or not exported.has_class(module):
                continue
            try:
                recognised = exported.recognise(module, suspect)
            except OtherModel as other:
                refusal = Refusal(f"it is not the model that was exported: {other.difference}", other.weight)
                continue
            path = self._path_to(exported, recognised, partial(self._runner, folder))
            drop_in.remove_earlier(path)
            self._counts.append(ScriptForward(path, self._script).counts)
            return None
        return refusal

    def _path_to(self, exported: ExportedModule, recognised: Recognised, load_runner: RunnerLoader) -> GuardedPath[Any]:
        if isinstance(exported, ExportedGenerator):
            return GenerationPath(exported, recognised, load_runner)
        return ScriptPath(exported, recognised, load_runner, self._script)

    def _runner(self, folder: Path, measured_module: Callable[[], nn.Module]) -> object:
        if folder in self._shared_runners:
            return self._shared_runners[folder]
        taken = []

        def take_module() -> nn.Module:
            taken.append(measured_module())
            return taken[-1]

        with self._loading():
            runner = self._loaders[folder](take_module)
        if not taken:
            self._shared_runners[folder] = runner
        return runner
