"""What every side of an export's folder has as a benchmark: its code, and its saved calls."""

import runpy
import sys
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from bench_runner.benchmarks.benchmark import Benchmark, Setup
from bench_runner.benchmarks.input_guard import InputGuard
from bench_runner.exporting import layout
from bench_runner.exporting.isolation import without_bench_runner
from bench_runner.exporting.reading import SavedCall, read_calls
from bench_runner.exporting.replay_samples import MIX, ranked_by_size, read_mix, some_of
from bench_runner.exporting.synthetic_samples import drawn
from bench_runner.models.examples.resizing import batch_size_of
from bench_runner.models.state import seed_everything
from bench_runner.protocol import ExportSide

_CHECKED_CALLS = 16  # of a file that `check` replays


class ExportedWork(Benchmark):
    """Runs the code of one side of a folder, and reads its saved calls.

    The config is out of the box on every side, so a switch that the export forgot would show.
    """

    def __init__(self, setup: Setup, side: ExportSide) -> None:
        super().__init__(setup)
        sys.dont_write_bytecode = True
        self.folder = Path(side["folder"])
        self.side = side["side"]
        file = self.folder / layout.CODE[self.side]
        if self.side == "baseline" and not file.exists():  # Only a track has a baseline of its own.
            file = self.folder / layout.CODE["reference"]
        with without_bench_runner():
            self.code = runpy.run_path(str(file))
        self.saved = self.read_samples(side["samples"])
        if side["input"]:
            self._take_input(side["input"])
        self.claim: list[SavedCall] = self.saved["claim"]

    def read_samples(self, file: str | None) -> dict[str, Any]:
        """Returns the samples in that file, or else the folder's own."""
        read = self.code["storage"].read
        if not self.options.replays_calls:
            saved: dict[str, Any] = read(Path(file or self.folder / layout.SAMPLES))
            return saved
        saved = read(Path(file or self.folder / layout.SAMPLES), is_mapped=True)  # A mix may take gigabytes.
        saved["claim"] = [(None, drawn(call)) for _, call in saved["claim"]]
        return saved

    def _take_input(self, path: str) -> None:
        """Puts the calls of the user's file in the place of the saved ones."""
        original = partial(self.code["storage"].read, self.folder / layout.ORIGINAL)
        if self.options.replays_calls:
            self.saved[MIX] = read_mix(path, self.saved, self.folder, original)
            claim: list[SavedCall] = [(None, call) for call in some_of(ranked_by_size(self.saved[MIX]), _CHECKED_CALLS)]
        else:
            claim = read_calls(path, self.saved, self.folder, original)
        self.saved["claim"] = claim
        self.verified_items = sum(batch_size_of(inputs[:1]) for method, inputs in claim if not method)

    def load(self) -> None:
        """Loads the side's model, and takes the first saved call as the one to time."""
        with without_bench_runner():
            seed_everything(self.config.seed)
            self.loaded = self.code["load"]()
        self.inputs = self.inputs_of(0)
        self.guard = InputGuard([x for x in self.inputs if isinstance(x, Tensor)])

    def inputs_of(self, index: int) -> tuple[Any, ...]:
        """Returns a copy of a saved call's arguments."""
        _, arguments = self.claim[index]
        return self.copied(self._awkward or arguments)

    def copied(self, arguments: Iterable[Any]) -> tuple[Any, ...]:
        if self.options.replays_calls:  # Its calls are saved on the host.
            arguments = map(self.place, arguments)
        return tuple(x.clone() if isinstance(x, Tensor) else x for x in arguments)

    def awkward_inputs(self, is_rounded: bool) -> dict[str, tuple[Tensor, ...]]:
        return self.awkward_forms_of(self.inputs_of(0), is_rounded)

    def calls_to_verify(self) -> Iterable[int]:
        return range(1, len(self.claim) + 1)

    def problem(self) -> str | None:
        return None
