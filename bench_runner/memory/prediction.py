"""Chooses the small probes that predict one benchmark's memory at its own size, and at other batch sizes."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from bench_runner.benchmarks.spec import TrackSpec
from bench_runner.config.chunk import Chunk
from bench_runner.config.config import PROBE_TIMING, Config
from bench_runner.config.experiment import Experiment
from bench_runner.config.signature import signature
from bench_runner.core.columns import Figures
from bench_runner.core.memory_parts import Block
from bench_runner.core.row import Row
from bench_runner.devices.spec import DeviceKind
from bench_runner.memory.chunk_ladders import Ladder, Sides, ladders_below
from bench_runner.memory.extrapolation import Prediction, Scaling, predict, with_fused_attention
from bench_runner.memory.largest_size import largest_that_fits
from bench_runner.memory.need import Overhead
from bench_runner.protocol import Allocations, Extent
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.status import Status

Probed = tuple[Allocations, Row | Figures]  # a probe's allocations, and its columns
MOST_BATCH = 2**20
_PROBED_BATCHES = (2, 3, 4)  # A batch of one takes short cuts that a larger one cannot.
_ONEDNN_BATCH = 16  # On one thread, PyTorch gives 1x1 convolutions to oneDNN only from this batch on.
_LEAKS = "The model holds more memory after each step, so no amount is enough for long."
_USES_NUMPY = "The model computes in NumPy, whose arrays small probes cannot follow."


class _ProbeSize(NamedTuple):
    items: int  # in one micro-batch on one rank
    sides: Sides
    uses_onednn: bool  # whether it needs a second thread, to get the kernels of a large batch


class Predictor:
    """Predicts one benchmark's memory, and runs each probe only once it is needed.

    Its methods raise WorkerFailed if such a probe fails.
    """

    def __init__(
        self, config: Config, benchmark: str, extent: Extent, kind: DeviceKind, run_probe: Callable[[Config], Probed]
    ) -> None:
        """`run_probe` measures a config, on a device of that `kind`."""
        options = config.suite[benchmark]
        self._config = config
        self._benchmark = benchmark
        self._extent = extent
        self._run_probe = run_probe
        self._micro_batches: int = getattr(options, "accumulate", None) or 1
        self._ranks = config.ranks_of(benchmark) if options.shares_batch else 1
        self._has_batches: bool = getattr(options, "split", True)  # A track that is not split is one long chunk.
        self.kind = kind
        self.smallest_batch = self._micro_batches * self._ranks  # Only its multiples are cut evenly.
        self.sides: Sides = tuple(extent["sides"])
        self.columns: Row | Figures = {}  # of the latest probe
        self.fuses_attention = False  # whether the probes stand in for a GPU

        # The first ladder is in use. The last is the real chunk alone, for a model that takes no other.
        is_separator = config.model.task_name == "separation"
        self._ladders = [*ladders_below(extent, is_separator, coarsest_first=not self._has_batches), [self.sides]]
        self._ladder_has_worked = False
        self._probes: dict[_ProbeSize, Allocations | WorkerFailed] = {}
        self._scalings: dict[tuple[_ProbeSize, ...], Scaling] = {}  # by their base, and then all of their probes
        self._track_bytes_per_sample = 0  # with its stems

    @property
    def probed(self) -> list[tuple[int, Sides]]:
        """The batch size and the chunk of each probe that ran."""
        ran = [size for size, probe in self._probes.items() if not isinstance(probe, WorkerFailed)]
        return sorted({(self._probed_batch(size.items), size.sides) for size in ran})

    @property
    def has_ladder(self) -> bool:
        """Whether it can predict other chunk sizes."""
        return len(self._ladders) > 1

    @property
    def track_bytes(self) -> int:
        """What the host holds of the whole track and its stems."""
        if getattr(self._config.suite[self._benchmark], "stream", None):
            return 0
        return self._track_bytes_per_sample * self._extent.get("track_samples", 0)

    @property
    def process_bytes(self) -> int:
        """What the latest probe's process held on the host, beside its tensors and its track."""
        held_bytes = self.columns.get("process_memory_bytes") or self.columns.get("host_memory_bytes") or 0
        held_bytes -= self.columns.get("track_memory_bytes") or 0
        if not self.kind.is_accelerator:
            held_bytes -= self.columns["peak_memory_bytes"] or 0
        return max(0, held_bytes)

    def like(self, config: Config) -> "Predictor":
        """Returns the predictor of the same model and sizes in another setting. It probes the same chunks."""
        if config == self._config:
            return self
        other = Predictor(config, self._benchmark, self._extent, self.kind, self._run_probe)
        other.fuses_attention = self.fuses_attention
        other._ladders = list(self._ladders)
        other._ladder_has_worked = self._ladder_has_worked
        return other

    def smallest_config(self) -> Config:
        """Returns the config of a probe with two items in a micro-batch, and the shortest chunk."""
        return self._config_at(_ProbeSize(_PROBED_BATCHES[0], self._ladders[0][0], uses_onednn=False))

    def overhead(self, kind: DeviceKind, counts_process: bool = False) -> Overhead:
        """Returns what such a device holds beside the peak, once a probe has run. A GPU's context always counts."""
        if kind.is_accelerator:
            return Overhead.on_a_card(self.columns.get("context_memory_bytes"))
        if counts_process:
            return Overhead.of_a_process(self.process_bytes, self.track_bytes)
        return Overhead(self.track_bytes, self.track_bytes)

    def at(self, batch_size: int, sides: Sides | None = None, micro_batches: int | None = None) -> Prediction:
        """Returns the prediction for a size. `micro_batches` takes the place of the config's, if that accumulates."""
        shares = self._ranks * (micro_batches or self._micro_batches)
        items = min(math.ceil(batch_size / shares), self._most_items)
        input_factor = 1.0
        if self._micro_batches > 1:  # The whole batch is held as input, though only one micro-batch runs at a time.
            input_factor = batch_size / self._probed_batch(items)
        while True:
            try:
                prediction = self._from_ladder(self._ladders[0], items, sides or self.sides, input_factor)
            except WorkerFailed as failure:
                # The model may take only some chunk sizes, or one.
                if failure.status != Status.ERROR or not self.has_ladder or self._ladder_has_worked:
                    raise
                del self._ladders[0]
            else:
                self._ladder_has_worked = True
                return prediction

    def largest_batch(self, fits: Callable[[Prediction], bool]) -> int | None:
        """Returns the largest batch size whose prediction `fits` accepts."""
        asked = min(math.ceil(self._config.batch_size_of(self._benchmark) / self.smallest_batch), MOST_BATCH)
        most = self._most_items
        items = largest_that_fits(
            lambda items: self._fits_at(fits, items * self.smallest_batch), start=min(asked, most), least=1, most=most
        )
        if items is None:
            return None
        if items == most:  # A larger batch would hold no more.
            items = max(asked, most)
        return items * self.smallest_batch

    def largest_chunk(self, fits: Callable[[Prediction], bool]) -> Sides | None:
        """Returns the largest chunk that fits with the smallest batch, in the steps of the ladder."""
        if not self.has_ladder:
            return None
        first_rung, second_rung, *_ = self._ladders[0]
        step = second_rung[-1] - first_rung[-1]
        length = self.sides[-1]

        def shortened(steps: int) -> Sides:
            shorter_length = length % step + steps * step
            return tuple(max(1, round(side * shorter_length / length)) for side in self.sides)

        most = length // step
        steps = largest_that_fits(
            lambda steps: self._fits_at(fits, self.smallest_batch, shortened(steps)), start=most, least=1, most=most
        )
        if not steps:
            return None
        return shortened(steps)

    @property
    def _most_items(self) -> int:
        return self._extent.get("most_batch", MOST_BATCH)

    def _fits_at(self, fits: Callable[[Prediction], bool], batch_size: int, sides: Sides | None = None) -> bool:
        try:
            return fits(self.at(batch_size, sides))
        except WorkerFailed:
            return False

    def _from_ladder(self, ladder: Ladder, items: int, sides: Sides, input_factor: float) -> Prediction:
        """Scales the probe at the ladder's top rung along the chunk, and then along the batch."""
        has_rungs = len(ladder) > 1
        base = self._base_size(ladder, items)
        factors = []
        if has_rungs:
            factors.append(self._chunk_scaling(base, ladder).factors(_mean_side(sides)))
        if items != base.items:
            # With a ladder, two batches may do. They can tell only a pure power, though.
            scaling = self._batch_scaling(base, _PROBED_BATCHES[:2] if has_rungs else _PROBED_BATCHES)
            if not scaling.follows_laws:
                scaling = self._batch_scaling(base, _PROBED_BATCHES)
            factors.append(scaling.factors(items))

        allocations = self._probe(base)
        doubt = None
        if factors and allocations.get("uses_numpy"):
            doubt = _USES_NUMPY
        elif allocations.get("leaks"):
            doubt = _LEAKS
        if self.fuses_attention:
            factors.append(with_fused_attention(allocations))
        input_growth = items / base.items * math.prod(sides) / math.prod(base.sides)
        python_bytes = round(allocations.get("python_bytes", 0) * max(1.0, input_growth))
        return replace(predict(allocations, factors, input_factor), python_bytes=python_bytes, doubt=doubt)

    def _base_size(self, ladder: Ladder, items: int) -> _ProbeSize:
        """Returns the size of the probe whose blocks are scaled."""
        uses_onednn = items >= _ONEDNN_BATCH and self._extent["threads"] == 1 and not self.kind.is_accelerator
        if len(ladder) == 1:
            return _ProbeSize(min(items, _PROBED_BATCHES[-1]), ladder[-1], uses_onednn)
        single = _ProbeSize(1, ladder[-1], uses_onednn)
        if items > 1 or (self._has_batches and _has_small_convolutions(self._probe(single._replace(sides=ladder[0])))):
            return single._replace(items=_PROBED_BATCHES[0])
        return single

    def _chunk_scaling(self, base: _ProbeSize, ladder: Ladder) -> Scaling:
        sizes = [base._replace(sides=rung) for rung in ladder]
        key = (base, *sizes)
        if key not in self._scalings:
            probes = {_mean_side(size.sides): self._probe(size) for size in sizes}
            degree = max(1, self._extent["chunk_axes"])
            self._scalings[key] = Scaling(probes, _mean_side(base.sides), degree=degree, is_chunk=True)
        return self._scalings[key]

    def _batch_scaling(self, base: _ProbeSize, batches: tuple[int, ...]) -> Scaling:
        sizes = [base._replace(items=items) for items in batches]
        key = (base, *sizes)
        if key not in self._scalings:
            probes: dict[float, Allocations] = {size.items: self._probe(size) for size in sizes}
            self._scalings[key] = Scaling(probes, base.items, degree=1, is_chunk=False)
        return self._scalings[key]

    def _probe(self, size: _ProbeSize) -> Allocations:
        """Returns a probe's allocations, or raises its failure. Either is remembered."""
        if size not in self._probes:
            try:
                self._probes[size], self.columns = self._run_probe(self._config_at(size))
            except WorkerFailed as failure:
                self._probes[size] = failure
            else:
                samples = size.items * math.prod(size.sides)
                self._track_bytes_per_sample = (self.columns.get("track_memory_bytes") or 0) // samples
        probe = self._probes[size]
        if isinstance(probe, WorkerFailed):
            raise probe
        return probe

    def _probed_batch(self, items: int) -> int:
        """Returns a probe's batch size. From the second micro-batch on, a step holds the same, so two are enough."""
        return items * self._ranks * min(self._micro_batches, 2)

    def _config_at(self, size: _ProbeSize) -> Config:
        config = self._config
        options = config.suite[self._benchmark]
        config_changes: dict[str, object] = {
            "batch_size": self._probed_batch(size.items),
            "baseline": config.baseline.model_copy(update={"enabled": False, "sections": None, "first_values": None}),
            "variants": None,
            "save_allocations": True,
        }
        option_changes: dict[str, object] = {"batch_size": None}
        if self._micro_batches > 1:
            option_changes["accumulate"] = 2
        if isinstance(options, TrackSpec):  # The track becomes exactly one batch of chunks.
            option_changes |= {"length": size.items * size.sides[0], "overlap": 0.0, "shifts": 0}
            option_changes |= {"file": None, "stream": None, "time_limit_s": None}
            file_key = f"suite.{self._benchmark}.file"
            config_changes["pins"] = {key: pin for key, pin in config.pins.items() if key != file_key}
        if size.sides != self.sides and self._has_batches:
            config_changes["chunk_size"] = Chunk(sides=size.sides).spelling
            option_changes |= {"chunk_size": None, "aspect": None}
        if size.uses_onednn:
            config_changes["threads"] = 2
            option_changes["threads"] = None
        config_changes["suite"] = {self._benchmark: options.model_copy(update=option_changes)}
        return config.model_copy(update=config_changes)


def memory_probe(config: Config, verifies: bool = False) -> Experiment:
    """Returns the experiment that measures a config's memory, and as little else as it can."""
    plain = config.plain()
    plain |= {"memory_limit": None, "profile": False, "save_artifact": False, "swept": None}
    plain["timing"] = plain["timing"] | PROBE_TIMING
    plain["verify"] = plain["verify"] | {"enabled": verifies}
    return Experiment(signature(plain), plain)


def _has_small_convolutions(probe: Allocations) -> bool:
    """Whether the CPU used its kernel for a small input in a batch of one, which says nothing about a large input."""
    return any("slow_conv" in Block(*block).inner for block in probe["blocks"])


def _mean_side(sides: Sides) -> float:
    """Returns the side of the square with as many pixels, or the length of a chunk with one dimension."""
    return float(math.prod(sides) ** (1 / len(sides)))
