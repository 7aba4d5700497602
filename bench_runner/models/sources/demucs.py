"""The three architectures of the demucs package."""

from fractions import Fraction
from typing import Any

from demucs.demucs import Demucs
from demucs.hdemucs import HDemucs
from demucs.htdemucs import HTDemucs

from bench_runner.experiment.chunk import Chunk
from bench_runner.experiment.model_config import DemucsModel
from bench_runner.models.model import Model
from bench_runner.models.tasks import Separation

CLASSES = {"htdemucs": HTDemucs, "hdemucs": HDemucs, "demucs": Demucs}
SOURCES = ["drums", "bass", "other", "vocals"]
TRAINING_LENGTH_S = 10  # Demucs and HDemucs state a segment of 40 s, which is for whole tracks.


def build(config: DemucsModel) -> Model:
    # With use_train_segment, HTDemucs pads every input to one length, and chunk_size would change nothing.
    defaults: dict[str, Any] = {"use_train_segment": False} if config.architecture == "htdemucs" else {}
    module = CLASSES[config.architecture](**{"sources": SOURCES, **defaults, **config.kwargs})
    return Model(
        module,
        Separation(config.loss),
        ["batch", module.audio_channels, "chunk"],
        own_chunk=Chunk(seconds=Fraction(min(module.segment, TRAINING_LENGTH_S))),
        sample_rate=module.samplerate,
    )
