"""The keys of the models that come with bench-runner."""

from typing import Annotated, Literal

from pydantic import Field

from bench_runner.config.section import Count, Whole
from bench_runner.models.spec import DEFAULT_SAMPLE_RATE, ModelSpec


class ResNetModel(ModelSpec):
    fixed_task = "classification"
    implementation = "bench_runner.models.sources.builtin.build:build_resnet"
    depth: Literal[18, 34, 50, 101, 152]
    """The number of layers."""
    num_classes: Count = 1000
    """The classifier's outputs."""


class SegNetModel(ModelSpec):
    fixed_task = "segmentation"
    implementation = "bench_runner.models.sources.builtin.build:build_segnet"
    width: Count = 128
    """The channels of the feature pyramid."""
    num_classes: Count = 19
    """The classes of a pixel."""


class WaveUNetModel(ModelSpec):
    fixed_task = "separation"
    implementation = "bench_runner.models.sources.builtin.build:build_waveunet"
    width: Count = 32
    """The channels of the first layer. Each further layer doubles them."""
    depth: Count = 5
    """The encoder's layers. Each divides the length by 4."""
    lstm_layers: Annotated[Whole, Field(ge=0)] = 2
    """The layers of the bidirectional LSTM between encoder and decoder."""
    sample_rate: Count = DEFAULT_SAMPLE_RATE
    """Samples a second."""
