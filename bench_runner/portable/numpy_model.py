"""Runs a model that is wholly one part on NumPy arrays. This module imports no torch."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy

from bench_runner.portable import weights_file
from bench_runner.portable.plain_form import PlainForm
from bench_runner.portable.whole_call import WholeCall

RunArrays = Callable[..., Sequence[numpy.ndarray]]  # a loaded part, which returns new arrays in each call
_FILE = "numpy_model.json"


def save(folder: Path, part: str, whole: WholeCall, form: PlainForm) -> None:
    """Writes what `load` reads. `part` is the name of the graph's file."""
    saved = {"part": part, "call": asdict(whole), "form": form.to_json()}
    (folder / _FILE).write_text(json.dumps(saved), encoding="utf-8")


def load(folder: Path, start: Callable[..., RunArrays], **options: Any) -> Callable[..., Any]:
    """Returns the forward pass of an export. `start` builds its part in the runtime."""
    saved = json.loads((folder / _FILE).read_text(encoding="utf-8"))
    whole = WholeCall(**saved["call"])
    form = PlainForm.from_json(saved["form"])
    run = start(weights_file.graph(folder / saved["part"]), **options)

    def forward(*inputs: numpy.ndarray) -> Any:
        # The runtimes work on the array's own memory, and OpenVINO takes only one that could be written to.
        outputs = run(*[numpy.require(inputs[place], requirements=["C", "A", "W"]) for place in whole.inputs])
        return form.rebuild(whole.values_in(outputs))

    return forward
