"""The samples that an export is verified and timed on, and the file that holds them."""

import math
from pathlib import Path
from typing import Any

from bench_runner.backends.workload import Inputs
from bench_runner.benchmarks.benchmark import Benchmark
from bench_runner.benchmarks.built_in_step import BuiltInStep
from bench_runner.benchmarks.replay import Replay
from bench_runner.benchmarks.spec import TrainSpec
from bench_runner.benchmarks.track import TrackBenchmark
from bench_runner.benchmarks.train import Train
from bench_runner.exporting import layout, pickling, replay_samples, sizes
from bench_runner.exporting.members import Member, Tracks
from bench_runner.exporting.reading import MOST_TRACK_S, SavedCall, describe_reading
from bench_runner.exporting.replay_samples import MIX, ranked_by_size, some_of
from bench_runner.exporting.synthetic_samples import outlined, synthetic_like
from bench_runner.models.imports.user_code import import_target
from bench_runner.portable.storage import SavedModel
from bench_runner.protocol import ExportOrder

_SHORT_TRACK_S = 0.1
_SYNTHETIC_CALLS = 3
_SYNTHETIC_MIX = 48  # calls, of which the folder holds only the outlines


def in_fp32(inputs: Inputs) -> Inputs:
    return tuple(x.float().contiguous() if x.is_floating_point() else x for x in inputs)


def batches_of(benchmark: Benchmark, member: Member) -> list[Inputs]:
    """Returns batches other than the one that the program was built on. Only in `replay` do their shapes differ."""
    if not isinstance(benchmark, TrackBenchmark):
        return [in_fp32(benchmark.inputs_of_call(call)) for call in benchmark.calls_to_verify() if call]
    size, channels, length = member.arguments[0].measured
    track = benchmark.mix.repeat(1, math.ceil(2 * size * length / benchmark.mix.shape[-1]))
    batches = track[:, : 2 * size * length].reshape(channels, 2, size, length).permute(1, 2, 0, 3)
    return [(batch.contiguous().to(benchmark.device.torch_device),) for batch in batches]


def write_samples(
    benchmark: Benchmark, member: Member, tracks: Tracks | None, original: SavedModel, order: ExportOrder
) -> None:
    """Writes the real samples outside the folder, and into it those that it may hold."""
    if isinstance(benchmark, Replay):
        _write_replayed(benchmark, member, order)
        return
    folder = Path(order["folder"])
    model = benchmark.samples.model
    rate = 0
    if model.audio:
        rate = model.audio.sample_rate
    batches = batches_of(benchmark, member)
    claim: list[SavedCall] = [(None, inputs) for inputs in batches]
    if isinstance(benchmark, TrackBenchmark):
        claim = [("separate", (benchmark.mix[:, : MOST_TRACK_S * rate].clone(), rate))]

    others: list[SavedCall] = []
    if not benchmark.training and not sizes.keeps_state(original, batches[0]):
        resized = sizes.one_more_item(member.arguments, batches), sizes.half_a_chunk(member.arguments, batches[0])
        others = [(None, inputs) for inputs in resized if inputs and sizes.takes(original, inputs)]
        if tracks and tracks.passes[0].chunking.length:
            short_track = batches[0][0][0, :, : int(_SHORT_TRACK_S * rate)].cpu().clone()
            others.append(("separate", (short_track, rate)))

    objective = None
    if isinstance(benchmark, Train) and isinstance(benchmark.training_step, BuiltInStep):
        objective = benchmark.training_step.objective
    saved: dict[str, Any] = {
        "claim": claim,
        "other sizes": others,
        "objective": objective,
        "output_key": model.output_key,
        "reading": describe_reading(benchmark, batches[0], folder),
    }
    if isinstance(benchmark, TrackBenchmark):
        saved["chunks"] = batches[:1]  # to prove `apply` on
    if isinstance(benchmark.options, TrainSpec) and ":" in benchmark.options.optimizer:
        saved["optimizer"] = import_target(benchmark.options.optimizer)
    pickling.write(saved, Path(order["samples"]))

    if not order["keeps_samples"]:
        saved |= synthetic_like(
            {"claim": claim[:_SYNTHETIC_CALLS], "other sizes": others, "chunks": saved.get("chunks", [])}
        )
        if objective and objective.target is not None:
            objective.target = synthetic_like(objective.target)
    pickling.write(saved, folder / layout.SAMPLES)


def _write_replayed(benchmark: Replay, member: Member, order: ExportOrder) -> None:
    """Writes the held-out calls to verify on, and the whole mix to time."""
    folder = Path(order["folder"])
    claim = [_on_host(inputs) for inputs in batches_of(benchmark, member)]
    mix = [_on_host(inputs) for inputs in benchmark.calls]
    saved = {
        "claim": [(None, inputs) for inputs in claim],
        "other sizes": [],
        MIX: mix,
        "output_key": benchmark.samples.model.output_key,
        "reading": replay_samples.describe_reading(benchmark, folder),
    }
    pickling.write(saved | {"texts": replay_samples.real_texts(benchmark)}, Path(order["samples"]))
    if not order["keeps_samples"]:
        saved["claim"] = [(None, outlined(inputs)) for inputs in some_of(ranked_by_size(claim), _SYNTHETIC_CALLS)]
        saved[MIX] = list(map(outlined, some_of(ranked_by_size(mix), _SYNTHETIC_MIX)))
    pickling.write(saved, folder / layout.SAMPLES)


def _on_host(inputs: Inputs) -> Inputs:
    """Returns copies, since a view would take all of its base into a file."""
    return tuple(x.to("cpu", copy=True) for x in in_fp32(inputs))
