"""Cuts a graph into the parts that a runtime accepts. What it refuses stays in torch."""

import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch

from bench_runner.backends.artifact_cache import name_for
from bench_runner.backends.graph.cached import CachedGraph
from bench_runner.backends.graph.cutting import Cutter
from bench_runner.backends.runtime.onnx_files import read_model, write_model, write_part
from bench_runner.backends.runtime.runtime import Runtime
from bench_runner.portable.glue import RunPart
from bench_runner.portable.parts import OnnxModel
from bench_runner.status import Unsupported

_NO_REFUSAL = (Unsupported, MemoryError, OSError, torch.OutOfMemoryError)  # These say nothing of an operator.


def load_accepted_parts(runtime: Runtime, export: CachedGraph) -> tuple[OnnxModel, list[RunPart]]:
    """Returns the cut model and its loaded parts.

    Each operator is tried on its own only if the runtime does not take everything that is real-valued.
    """
    job_cache = runtime.context.job_cache
    cutter = cache(lambda: Cutter(export.program))
    name = f"refusals-{name_for(export.name, runtime.config.optimize.mode)}"
    refusals = job_cache.find(name)
    if refusals is None:
        try:
            return _cut_and_load(runtime, export, cutter, refused=[])
        except _NO_REFUSAL:
            raise
        except Exception:
            refusals = job_cache.get(name, lambda _: {"kinds": _refused_calls(runtime, cutter())})
            if not refusals.facts["kinds"]:
                raise
    runtime.notes.note_export(refusals, job_cache.user)
    return _cut_and_load(runtime, export, cutter, refused=refusals.facts["kinds"])


def _cut_and_load(
    runtime: Runtime, export: CachedGraph, cutter: Callable[[], Cutter], refused: list[str]
) -> tuple[OnnxModel, list[RunPart]]:
    def write(folder: Path) -> dict[str, Any]:
        cut = cutter().cut(refused)
        write_model(cut, folder)
        return {"in_torch": cut.in_torch}

    job_cache = runtime.context.job_cache
    files = job_cache.get(f"onnx-{name_for(export.name, refused)}", write)
    model = read_model(files.folder)
    in_torch: dict[str, str] = files.facts["in_torch"]  # the user's line, by operator
    if not model.parts:
        causes = [f"it does not take {operator} at {line}" for operator, line in in_torch.items()]
        cause = causes[0] if causes else "the model computes nothing from its input"
        raise Unsupported(f"No part of the model would run in {runtime.config.optimize.mode}: {cause}.")
    runtime.has_torch_between = bool(in_torch)
    runs = runtime.load_all(model)
    runtime.notes.note_export(files, job_cache.user)
    runtime.notes.facts["torch_operators"] = in_torch or None
    return model, runs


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
