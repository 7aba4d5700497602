"""The sizes that an experiment comes to with its model, which a prediction needs before any probe."""

import random

from bench_runner.benchmarks.track_passes import channels_of, draw_leads, track_length
from bench_runner.config.config import Config
from bench_runner.devices.threads import set_threads
from bench_runner.models.model import Model
from bench_runner.portable.separator import Chunking, batches
from bench_runner.protocol import Extent
from bench_runner.specs.benchmarks import TrackSpec


def extent_of(config: Config, benchmark: str, model: Model) -> Extent:
    options, audio = config.suite[benchmark], model.audio
    sides = list(model.sides(model.chunk_or_own(config.chunk_of(benchmark), options.is_training)))
    extent = Extent(
        sides=sides,
        chunk_axes=max((spec.shape.count("chunk") for spec in model.inputs), default=len(sides)),
        sample_rate=audio.sample_rate if audio else None,
        hop=audio.hop if audio else None,
        threads=set_threads(config.threads_of(benchmark)),
    )
    if not (isinstance(options, TrackSpec) and audio and channels_of(model)):
        return extent
    extent["track_samples"] = length = track_length(options, options.file, audio.sample_rate)
    if not options.split:
        return extent | {"sides": [length], "most_batch": 1}
    if config.optimize.is_eager if options.full_chunks is None else not options.full_chunks:
        lead = max(draw_leads(random.Random(config.seed), options, audio.sample_rate))
        chunking = Chunking(sides[0], audio.valid_length or sides[0], options.overlap, length + lead)
        extent["most_batch"] = max(map(len, batches(length + lead, chunking)))
    return extent
