"""Chooses the small probes that predict one benchmark's memory at its own size, and at other batch sizes."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from bench_runner.benchmarks.spec import TrackSpec
from bench_runner.config.chunk import Chunk
from bench_runner.config.config import Config
from bench_runner.core.columns import Figures
from bench_runner.core.memory_parts import Block
from bench_runner.devices.spec import DeviceKind
from bench_runner.memory.extrapolation import Prediction, Scaling, predict, with_fused_attention
from bench_runner.memory.largest_size import largest_that_fits
from bench_runner.memory.need import Overhead
from bench_runner.protocol import Allocations, Extent
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.status import Status

Sides = tuple[int, ...]
Probed = tuple[Allocations, Figures]
MOST_BATCH = 2**20
_BATCHES = (2, 3, 4)  # A batch of one takes short cuts that a larger one cannot.
_ONEDNN_BATCH = 16  # On one thread, PyTorch gives 1x1 convolutions to oneDNN only from this batch on.
_IMAGE_STEP, _AUDIO_STEP, _SPEECH_STEP_S, _LEAST_STEP, _MOST_STEP = 32, 4096, 0.4, 16, 4096
_COARSER = (1, 4, 8)  # to try in turn
_LEAKS = "The model holds more memory after each step, so no amount is enough for long."
_USES_NUMPY = "The model computes in NumPy, whose arrays small probes cannot follow."


class Predictor:
    """Its methods raise WorkerFailed if a probe that they need fails."""

    def __init__(
        self, config: Config, benchmark: str, extent: Extent, kind: DeviceKind, run: Callable[[Config], Probed]
    ) -> None:
        """`run` probes a config, on a device of that `kind`."""
        self._config, self._benchmark, self.extent, self.kind, self._run = config, benchmark, extent, kind, run
        options = config.suite[benchmark]
        self._pieces: int = getattr(options, "accumulate", None) or 1
        self._ranks = config.ranks_of(benchmark) if options.shares_batch else 1
        self.unit = self._pieces * self._ranks  # of the batch sizes that cut evenly
        self._has_batches: bool = getattr(options, "split", True)  # A track that is not split is one long chunk.
        self.sides: Sides = tuple(extent["sides"])
        self._ladders = [*self._ladders_below(), [self.sides]]
        self._probes: dict[tuple[int, Sides, bool], Allocations | WorkerFailed] = {}
        self.columns: Figures = {}  # of the latest probe
        self._bytes_a_sample = 0  # of a track and its stems
        self._is_settled = False  # on its ladder
        self._axes: dict[object, Scaling] = {}
        self.fuses_attention = False  # whether the probes stand in for a GPU

    @property
    def probed(self) -> list[tuple[int, Sides]]:
        """The batch and the chunk of each probe that ran."""
        ran = (key for key, probe in self._probes.items() if not isinstance(probe, WorkerFailed))
        return sorted({(self._probed_batch(items), sides) for items, sides, _ in ran})

    @property
    def has_ladder(self) -> bool:
        """Whether it can predict other chunk sizes."""
        return len(self._ladders) > 1

    def at(self, batch_size: int, sides: Sides | None = None, pieces: int | None = None) -> Prediction:
        """`pieces` takes the place of the config's, if that accumulates."""
        unit = self._ranks * (pieces or self._pieces)
        items = min(math.ceil(batch_size / unit), self.extent.get("most_batch", MOST_BATCH))
        more_inputs = batch_size / self._probed_batch(items) if self._pieces > 1 else 1.0
        while True:
            try:
                found = self._from_ladder(self._ladders[0], items, sides or self.sides, more_inputs)
            except WorkerFailed as failure:
                # The model may take only some chunk sizes, or one.
                if failure.status != Status.ERROR or not self.has_ladder or self._is_settled:
                    raise
                del self._ladders[0]
            else:
                self._is_settled = True
                return found

    def largest_batch(self, fits: Callable[[Prediction], bool]) -> int | None:
        start = min(math.ceil(self._config.batch_size_of(self._benchmark) / self.unit), MOST_BATCH)
        most = self.extent.get("most_batch", MOST_BATCH)
        items = largest_that_fits(lambda items: self._holds(fits, items * self.unit), min(start, most), 1, most)
        return items and self.unit * (max(start, most) if items == most else items)

    def largest_chunk(self, fits: Callable[[Prediction], bool]) -> Sides | None:
        """With the smallest batch, in the ladder's steps."""
        if not self.has_ladder:
            return None
        step = self._ladders[0][1][-1] - self._ladders[0][0][-1]

        def shortened(steps: int) -> Sides:
            last = self.sides[-1] % step + steps * step
            return tuple(max(1, round(side * last / self.sides[-1])) for side in self.sides)

        most = self.sides[-1] // step
        steps = largest_that_fits(lambda steps: self._holds(fits, self.unit, shortened(steps)), most, 1, most)
        return shortened(steps) if steps else None

    @property
    def track_bytes(self) -> int:
        """What the host holds of the whole track and its stems."""
        is_streamed = getattr(self._config.suite[self._benchmark], "stream", None)
        return 0 if is_streamed else self._bytes_a_sample * self.extent.get("track_samples", 0)

    @property
    def process_bytes(self) -> int:
        """What the latest probe's process held on the host, beside its tensors and its track."""
        whole = self.columns.get("process_memory_bytes") or self.columns.get("host_memory_bytes") or 0
        on_host = 0 if self.kind.is_accelerator else self.columns["peak_memory_bytes"]
        return int(max(0, whole - on_host - (self.columns.get("track_memory_bytes") or 0)))

    def overhead(self, kind: DeviceKind, counts_process: bool = False) -> Overhead:
        """On a device of that kind. It is known once a probe has run. A GPU's context always counts."""
        if kind.is_accelerator:
            return Overhead.on_a_card(self.columns.get("context_memory_bytes"))
        if counts_process:
            return Overhead.of_a_process(self.process_bytes, self.track_bytes)
        return Overhead(self.track_bytes, self.track_bytes)

    def _holds(self, fits: Callable[[Prediction], bool], batch_size: int, sides: Sides | None = None) -> bool:
        with suppress(WorkerFailed):
            return fits(self.at(batch_size, sides))
        return False

    def _from_ladder(self, ladder: list[Sides], items: int, sides: Sides, more_inputs: float) -> Prediction:
        top, has_rungs = ladder[-1], len(ladder) > 1
        own = min(items, _BATCHES[0 if has_rungs else -1])
        is_onednn = items >= _ONEDNN_BATCH and self.extent["threads"] == 1 and not self.kind.is_accelerator
        factors = []
        if has_rungs:
            if own == 1 and self._has_batches and _has_small_convolutions(self._probe(1, ladder[0], is_onednn)):
                own = _BATCHES[0]
            probes = {_length(rung): self._probe(own, rung, is_onednn) for rung in ladder}
            axis = self._axis((own, top, is_onednn), probes, _length(top), max(1, self.extent["chunk_axes"]), True)
            factors.append(axis.factors(_length(sides)))
        if items != own:
            probes = {count: self._probe(count, top, is_onednn) for count in _BATCHES[: 3 - has_rungs]}
            axis = self._axis((top, is_onednn, 2), probes, own, 1, False)
            if not axis.follows_laws:  # Two probes tell only a pure power.
                probes = {count: self._probe(count, top, is_onednn) for count in _BATCHES}
                axis = self._axis((top, is_onednn, 3), probes, own, 1, False)
            factors.append(axis.factors(items))
        base = self._probe(own, top, is_onednn)
        fused = [with_fused_attention(base)] if self.fuses_attention else []
        growth = items / own * math.prod(sides) / math.prod(top)
        python_bytes = round(base.get("python_bytes", 0) * max(1.0, growth))
        doubt = _LEAKS if base.get("leaks") else None
        if factors and base.get("uses_numpy"):
            doubt = _USES_NUMPY
        return replace(predict(base, factors + fused, more_inputs), python_bytes=python_bytes, doubt=doubt)

    def _axis(self, key: object, probes: dict[float, Allocations], own: float, degree: int, is_chunk: bool) -> Scaling:
        if key not in self._axes:
            self._axes[key] = Scaling(probes, own, degree, is_chunk)
        return self._axes[key]

    def _probe(self, items: int, sides: Sides, is_onednn: bool) -> Allocations:
        if (key := (items, sides, is_onednn)) not in self._probes:
            try:
                self._probes[key], self.columns = self._run(self._config_at(*key))
                self._bytes_a_sample = (self.columns.get("track_memory_bytes") or 0) // (items * math.prod(sides))
            except WorkerFailed as failure:
                self._probes[key] = failure
        if isinstance(probe := self._probes[key], WorkerFailed):
            raise probe
        return probe

    def _probed_batch(self, items: int) -> int:
        """From the second piece on, a step holds the same."""
        return items * self._ranks * min(self._pieces, 2)

    def _config_at(self, items: int, sides: Sides, is_onednn: bool) -> Config:
        config, options = self._config, self._config.suite[self._benchmark]
        update: dict[str, object] = {"batch_size": self._probed_batch(items)}
        changes: dict[str, object] = {"batch_size": None} | ({"accumulate": 2} if self._pieces > 1 else {})
        if isinstance(options, TrackSpec):
            changes |= {"length": items * sides[0], "file": None, "stream": None, "time_limit_s": None}
            changes |= {"overlap": 0.0, "shifts": 0}
            update["pins"] = {key: pin for key, pin in config.pins.items() if key != f"suite.{self._benchmark}.file"}
        if sides != self.sides and self._has_batches:
            update["chunk_size"] = Chunk(sides=sides).spelling
            changes |= {"chunk_size": None, "aspect": None}
        if is_onednn:
            update["threads"], changes["threads"] = 2, None
        baseline = config.baseline.model_copy(update={"enabled": False, "sections": None, "first_values": None})
        update |= {"suite": {self._benchmark: options.model_copy(update=changes)}, "baseline": baseline}
        return config.model_copy(update=update | {"variants": None, "save_allocations": True})

    def _ladders_below(self) -> Iterator[list[Sides]]:
        """Three short chunks, a whole number of strides below the real one, so that every layer rounds them alike."""
        if not self.sides:
            return
        side, rate, stride = min(self.sides), self.extent["sample_rate"], self.extent["stride"]
        first = 2
        if self.extent["chunk_axes"] > 1:
            step = _IMAGE_STEP
        elif rate and self._config.model.task_name != "separation":
            step = round(_SPEECH_STEP_S * rate)
        elif rate:
            step, first = _AUDIO_STEP, 1
        else:
            step = min(max(_LEAST_STEP, 2 ** (side // 32).bit_length() // 2), _MOST_STEP)
        if step % stride:
            step = stride * 2 ** max(0, round(math.log2(step / stride)))
        for own in (step * factor for factor in _COARSER[:: 1 if self._has_batches else -1]):
            start = first * own + side % own
            rungs = [start + place * own for place in range(3)]
            if 2 * rungs[-1] <= side:
                yield [tuple(_in_proportion(rung, one, side, own) for one in self.sides) for rung in rungs]


def _has_small_convolutions(probe: Allocations) -> bool:
    """For a batch of one, the CPU has another kernel for a small input, which says nothing about a large one."""
    return any("slow_conv" in Block(*block).inner for block in probe["blocks"])


def _in_proportion(rung: int, side: int, shortest: int, step: int) -> int:
    return rung if side == shortest else round(rung * side / shortest / step) * step


def _length(sides: Sides) -> float:
    return float(math.prod(sides) ** (1 / len(sides)))
