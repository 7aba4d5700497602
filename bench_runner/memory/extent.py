"""Finds the sizes that an experiment comes to with its model, which a prediction needs before any probe."""

import math
import random

from torch import nn

from bench_runner.benchmarks.spec import TrackSpec
from bench_runner.benchmarks.track_passes import channels_of, draw_leads, track_length
from bench_runner.config.config import Config
from bench_runner.devices.threads import set_threads
from bench_runner.models.examples.binding import with_example
from bench_runner.models.examples.source import InputRequest
from bench_runner.models.model import Model
from bench_runner.portable.separator import Chunking, batches
from bench_runner.protocol import Extent


def _stride_of(module: nn.Module) -> int:
    """Returns what the module's layers divide a length by. Halvings are left out, since a probe's steps have plenty."""
    stride = 1
    for layer in module.modules():
        layer_stride = vars(layer).get("stride") or vars(layer).get("hop_length") or 1
        if isinstance(layer_stride, tuple | list):
            layer_stride = layer_stride[-1]
        if isinstance(layer_stride, int) and layer_stride > 0 and layer_stride.bit_count() > 1:
            stride = math.lcm(stride, layer_stride)
    return stride


def extent_of(config: Config, benchmark: str, model: Model, model_digest: str) -> Extent:
    options = config.suite[benchmark]
    audio = model.audio
    sides = list(model.sides(model.chunk_or_default(config.chunk_of(benchmark), options.is_training)))
    if model.example and sides:  # which says what its axes are
        request = InputRequest(1, tuple(sides), "training" if options.is_training else "inference", config.seed)
        model = with_example(model, request, bool(model.step and options.is_training))
    hop = (audio and audio.hop) or 1
    extent = Extent(
        sides=sides,
        chunk_axes=max((spec.shape.count("chunk") for spec in model.inputs), default=len(sides)),
        sample_rate=audio.sample_rate if audio else None,
        stride=math.lcm(hop, _stride_of(model.module)),
        threads=set_threads(config.threads_of(benchmark)),
        model_digest=model_digest,
    )
    if not (isinstance(options, TrackSpec) and audio and channels_of(model)):
        return extent
    length = track_length(options, options.file, audio.sample_rate)
    extent["track_samples"] = length
    lead = max(draw_leads(random.Random(config.seed), options, audio.sample_rate))
    if not options.split:
        return extent | {"sides": [length + lead], "most_batch": 1}
    fills_chunks = options.full_chunks
    if fills_chunks is None:
        fills_chunks = not config.optimize.is_eager
    if not fills_chunks:
        chunking = Chunking(sides[0], audio.valid_length or sides[0], options.overlap, length + lead)
        extent["most_batch"] = max(map(len, batches(length + lead, chunking)))
    return extent
