"""`apply`: finds the exported module within the user's object, and gives it a forward that runs the program."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from bench_runner.portable import applied, storage
from bench_runner.portable.applied import Net
from bench_runner.portable.exported_module import DESCRIPTION, ExportedModule, OtherModel, Recognised
from bench_runner.portable.fast_forward import FastForward
from bench_runner.portable.fast_path import FastPath, GuardedPath, RunnerLoader
from bench_runner.portable.generation_path import ExportedGenerator, GenerationPath
from bench_runner.portable.identity import parameter_count, state_of
from bench_runner.status import Unsupported


def apply(net: Net, loaders: Mapping[Path, RunnerLoader]) -> Net:
    """Applies each program to its module. `loaders` are by the programs' folders. A failure changes nothing."""
    modules = applied.modules_in(net)
    exports = {folder: read(folder) for folder in loaders}
    found = _find_each(exports, modules)
    paths = [_path_to(exports[folder], recognised, loaders[folder]) for folder, recognised in found.items()]
    for path in paths:
        remove_earlier(path)
        FastForward(path)
    return net


def _path_to(exported: ExportedModule, recognised: Recognised, load_runner: RunnerLoader) -> GuardedPath[Any]:
    if isinstance(exported, ExportedGenerator):
        return GenerationPath(exported, recognised, load_runner)
    return FastPath(exported, recognised, load_runner)


def remove_earlier(path: GuardedPath[Any]) -> None:
    """Removes any export that has been applied to the same method."""
    for earlier in applied.applied_in(path.module):
        if earlier.module is path.module and earlier.method == path.method:
            earlier.remove()


def read(folder: Path) -> ExportedModule:
    exported: ExportedModule | str = storage.read(folder / DESCRIPTION)
    if isinstance(exported, str):
        raise Unsupported(f"This export cannot be applied, since {exported}.")
    return exported


def _find_each(exports: Mapping[Path, ExportedModule], modules: Sequence[nn.Module]) -> dict[Path, Recognised]:
    """Returns the module of each program. Of a bag of models, some members may be given without the others."""
    found: dict[Path, Recognised] = {}
    missing = []
    for folder, exported in exports.items():
        try:
            found[folder] = find(exported, modules)
        except OtherModel as problem:
            missing.append((exported, problem))
        else:
            modules = [module for module in modules if module is not found[folder].module]
    for exported, error in missing:
        if not found or any(map(exported.has_class, modules)):
            raise error
    return found


def find(exported: ExportedModule, modules: Sequence[nn.Module]) -> Recognised:
    """Returns the first module that is the exported one. If none is, raises OtherModel about the likeliest."""
    identity = exported.identity
    of_its_class = [module for module in modules if exported.has_class(module)]
    of_its_size = [module for module in modules if parameter_count(module) == identity.parameter_count]
    candidates = [module for module in of_its_class if module in of_its_size] or of_its_class
    if identity.weights and not candidates:  # Its class may have been renamed.
        candidates = [module for module in of_its_size if state_of(module).keys() >= identity.weights.keys()]
    problems = []
    for module in candidates:
        try:
            return exported.recognise(module)
        except OtherModel as problem:
            problems.append(problem)
    if problems:
        raise problems[0]
    raise OtherModel(f"it neither is nor holds a {identity.class_name} of {identity.parameter_count:,} parameters")
