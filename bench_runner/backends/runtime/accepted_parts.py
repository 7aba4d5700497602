"""Cuts a graph into the parts that a runtime accepts. What it refuses or gets wrong stays in torch."""

import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

from bench_runner.backends.artifact_cache import CachedArtifact, name_for
from bench_runner.backends.graph.cached import CachedGraph
from bench_runner.backends.graph.cutting import Cutter
from bench_runner.backends.program import Forward
from bench_runner.backends.runtime.comparing import find_wrong_calls
from bench_runner.backends.runtime.onnx_files import read_model, write_model, write_part
from bench_runner.backends.runtime.runtime import Runtime
from bench_runner.backends.runtime.wrong_calls import NO_VERDICT
from bench_runner.models.state import describe_structure
from bench_runner.portable.glue import RunPart
from bench_runner.portable.parts import OnnxModel
from bench_runner.status import Unsupported

_NO_REFUSAL = (Unsupported, *NO_VERDICT)


def load_accepted_parts(runtime: Runtime, export: CachedGraph) -> tuple[OnnxModel, list[RunPart]]:
    """Returns the cut model and its loaded parts."""
    loader = _Loader(runtime, export)
    refused = _refused(loader)
    files, runs = loader.load([*refused, *_wrong(loader, refused)])
    runtime.notes.note_export(files, runtime.context.job_cache.user)
    runtime.notes.facts["torch_operators"] = files.facts["in_torch"] or None
    return read_model(files.folder), runs


class _Loader:
    """Cuts one graph, writes its parts and loads them. It keeps the latest that it loaded."""

    def __init__(self, runtime: Runtime, export: CachedGraph) -> None:
        self.runtime = runtime
        self.export = export
        self._latest: dict[str, list[RunPart]] = {}

    @cached_property
    def cutter(self) -> Cutter:
        return Cutter(self.export.program, self.export.shapes)

    def load(self, refused: list[str]) -> tuple[CachedArtifact, list[RunPart]]:
        """Returns the files and the loaded parts, with these calls and kinds of call left in torch."""

        def write(folder: Path) -> dict[str, Any]:
            cut = self.cutter.cut(refused)
            write_model(cut, folder)
            return {"in_torch": cut.in_torch}

        runtime = self.runtime
        name = f"onnx-{name_for(self.export.name, refused)}"
        files = runtime.context.job_cache.get(name, write)
        if name not in self._latest:
            self._latest.clear()
            model = read_model(files.folder)
            in_torch: dict[str, str] = files.facts["in_torch"]  # the user's line, by operator
            if not model.parts:
                causes = [f"it does not take {operator} at {line}" for operator, line in in_torch.items()]
                cause = causes[0] if causes else "the model computes nothing from its input"
                raise Unsupported(f"No part of the model would run in {runtime.config.optimize.mode}: {cause}.")
            runtime.has_torch_between = bool(in_torch)
            self._latest[name] = runtime.load_all(model)
        return files, self._latest[name]


def _refused(loader: _Loader) -> list[str]:
    """Returns the kinds of call that the runtime cannot load. Each is tried alone only if the whole graph fails."""
    runtime = loader.runtime
    job_cache = runtime.context.job_cache
    name = f"refusals-{name_for(loader.export.name, runtime.config.optimize.mode)}"
    refusals = job_cache.find(name)
    if refusals is None:
        try:
            loader.load([])
            return []
        except _NO_REFUSAL:
            raise
        except Exception:
            refusals = job_cache.get(name, lambda _: {"kinds": _refused_calls(runtime, loader.cutter)})
            if not refusals.facts["kinds"]:
                raise
    runtime.notes.note_export(refusals, job_cache.user)
    kinds: list[str] = refusals.facts["kinds"]
    return kinds


def _wrong(loader: _Loader, refused: list[str]) -> list[str]:
    """Returns the calls that the runtime computes wrongly. A job looks for them once.

    A measurement keeps its first answer. Its check may make up other weights, and must see the cut that was timed.
    """
    runtime = loader.runtime
    export = loader.export
    context = runtime.context
    precision = runtime.config.precision
    if precision.computes_in not in ("fp32", "int8") or precision.weights != "fp32" or precision.autocast:
        return []
    mode = runtime.config.optimize.mode
    kept = f"wrong-{name_for(mode, context.code_name, describe_structure(export.module), export.shapes)}"

    def forward_without(wrong: list[str]) -> Forward:
        files, runs = loader.load([*refused, *wrong])
        return read_model(files.folder).joined(runs, export.form)

    def find(_: Path) -> dict[str, Any]:
        found = find_wrong_calls(runtime, export, lambda wrong: loader.cutter.cut([*refused, *wrong]), forward_without)
        if found:
            print(f"optimize={mode} computes these calls wrongly, so they stay in torch: {', '.join(found)}")
        return {"calls": found}

    entry = context.measurement_cache.find(kept)
    if entry is None:
        facts = context.job_cache.get(f"wrong-{name_for(export.name, mode, runtime.allows_tf32)}", find).facts
        entry = context.measurement_cache.get(kept, lambda _: facts)
    calls: list[str] = entry.facts["calls"]
    return calls


def _refused_calls(runtime: Runtime, cutter: Cutter) -> list[str]:
    """Returns the kinds of call that the runtime cannot load, each tried as a graph of its own."""
    refused = []
    for kind, part in cutter.one_of_each_call().items():
        try:
            with tempfile.TemporaryDirectory(dir=runtime.context.measurement_cache.folder) as folder:
                runtime.load(write_part(part, Path(folder, "call.onnx")))
        except _NO_REFUSAL:
            raise
        except Exception as error:
            print(f"optimize={runtime.config.optimize.mode} does not take {kind}: {error}")
            refused.append(kind)
    return refused
