"""Real input for lossy settings: samples to calibrate int8 on, and others to verify on."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from typing import Literal

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from bench_runner.benchmarks.verification_input import host_dtype, preprocessing_for, saved_tensors
from bench_runner.config.config import EXAMPLE, NOISE, Config
from bench_runner.config.listing import takes_dotted
from bench_runner.core import tree
from bench_runner.core.targets import is_saved_file
from bench_runner.data.batches import IndexedBatches
from bench_runner.data.contents import tensors_of
from bench_runner.data.image_file import Normaliser, pixels_of
from bench_runner.data.items import Items, Stream, Wanted
from bench_runner.data.sources.build import build_data
from bench_runner.models.examples.resizing import batch_size_of
from bench_runner.models.images import crops
from bench_runner.models.images.decoding import decode
from bench_runner.models.images.preprocessing import Preprocessing
from bench_runner.models.imports.user_code import import_target
from bench_runner.models.model import Model
from bench_runner.portable.audio_file import read_audio
from bench_runner.protocol import SampleSet
from bench_runner.separation.spec import StemsData
from bench_runner.separation.stems import Stems
from bench_runner.status import DataError

Purpose = Literal["calibration"] | SampleSet
Item = Sequence[Tensor]  # one of each input, with no batch axis
_MOST_ITEMS = 128
_LEAST_ITEMS = 4
_MOST_VALUES = 2**24  # in all items together
_AUDIO_S = 20  # in all chunks together
_MOST_CHUNKS = 16
_LEAST_CHUNKS = 2
_FEW = 16  # items, in a first look at a setting that is meant to lose nothing
_LEAST_VIEW = 0.35  # of a picture's area


def data_name(config: Config) -> str:
    """Returns a text that stands for the data's items. The process that measures memory loads them in its own way."""
    return config.data.model_dump_json(exclude={"workers", "prefetcher"})


@dataclass(frozen=True)
class SampleSource:
    """Takes samples from the data set, `verify.input` or the model's example, whichever the config has."""

    config: Config
    benchmark: str
    model: Model  # without its module
    warn: Callable[[str], None]

    def batches(self, purpose: Purpose, example: Sequence[Tensor]) -> tuple[list[tuple[Tensor, ...]], int]:
        """Returns batches like the example, on the host, and how many different items they hold."""
        size = len(example[0]) if self.model.inputs[0].shape[:1] == ["batch"] else 1
        wanted = self._count(example[0].numel() // size, example[0].shape[-1])
        if purpose == "few":
            purpose = "held_out" if self.config.verify.stage else "any"
            wanted = min(wanted, _FEW)
        wanted = math.ceil(wanted / size) * size
        seed_offset = 2 if purpose == "calibration" else 1
        generator = torch.Generator().manual_seed(self._seed(purpose) + seed_offset)
        items = list(islice(self._items(purpose, example, wanted), wanted))
        count = len(items) or wanted
        remaining = cycle(items)
        batches = []
        for _ in range(math.ceil(count / size)):
            real = [torch.stack(column) for column in zip(*islice(remaining, size), strict=True)]
            real = [x if self._has_items(index) else x[:1] for index, x in enumerate(real)]
            synthetic = [self._noise(index, x, generator) for index, x in enumerate(example) if index >= len(real)]
            batches.append((*map(self._like, real, example), *synthetic))
        return batches, count

    def track(self, channels: int, length: int, is_held_out: bool) -> Tensor:
        """Returns at most that much real audio. Held out is what int8 was not calibrated on."""
        purpose: Purpose = "held_out" if self.config.verify.stage or is_held_out else "any"
        whole = torch.cat(self._recordings(self._source(purpose), purpose, channels, length), -1)
        start = 0
        if self.config.verify.stage:  # A song may start quietly.
            start = max(0, whole.shape[-1] - length) // 2
        return whole[:, start : start + length]

    def _has_items(self, index: int) -> bool:
        """Whether that input has a batch axis."""
        return not self.model.sampler or self.model.inputs[index].shape[:1] == ["batch"]

    def _seed(self, purpose: Purpose) -> int:
        if purpose == "calibration":
            return self.config.seed
        return self.config.input_seed

    def _source(self, purpose: Purpose) -> str:
        for_calibration, for_checks = self.config.sample_sources(self.benchmark)
        if purpose == "calibration":
            return for_calibration
        return for_checks

    def _half(self, purpose: Purpose) -> int | None:
        """Returns which half of its source a purpose takes, if something else has the other."""
        stage = self.config.verify.stage
        if purpose == "held_out" and stage:
            return int(stage == "confirm")
        is_shared = len(set(self.config.sample_sources(self.benchmark))) == 1
        if is_shared and purpose != "any":
            return int(purpose == "held_out")
        return None

    def _count(self, values: int, length: int) -> int:
        """Returns how many items to take, of that many values and that length."""
        if self.model.audio:
            return max(_LEAST_CHUNKS, min(_MOST_CHUNKS, _AUDIO_S * self.model.audio.sample_rate // length))
        return max(_LEAST_ITEMS, min(_MOST_ITEMS, _MOST_VALUES // max(1, values)))

    def _items(self, purpose: Purpose, example: Sequence[Tensor], count: int) -> Iterator[Item]:
        """Returns real items, or none if there is only noise."""
        source = self._source(purpose)
        shape = example[0].shape[1:]
        sampler = self.model.sampler
        file = None
        if source == "verify.input":
            file = self.config.verify.input
        if file and is_saved_file(file):
            return self._saved_items(file, self._half(purpose))
        if sampler and (source == EXAMPLE or (source != "data" and sampler.source.reads_files)):
            return sampler.items(count, self._seed(purpose), self._half(purpose), file)
        if source == NOISE:
            return iter(())
        if source == "data" and not isinstance(self.config.data, StemsData):
            return self._from_data(purpose, shape)
        if self.model.audio and len(shape) == 2:
            return _chunks(self._recordings(source, purpose, shape[0], count * shape[1]), shape[1], count)
        if len(shape) == 3:
            return self._views(purpose, shape)
        raise ValueError(
            f"{source} needs an audio or image model, and this one's input has shape {list(example[0].shape)}. "
            "Give other samples with data=custom."
        )

    def _saved_items(self, file: str, half: int | None) -> Iterator[Item]:
        tensors = saved_tensors(file, [spec.name for spec in self.model.inputs])
        count = batch_size_of(tensors)
        indices = range(count)
        if half is not None and count >= 2:
            indices = range(half, count, 2)
        for index in indices:
            yield [x[index] if x.dim() and len(x) == count else x for x in tensors]

    @cached_property
    def _preprocessing(self) -> Preprocessing:
        return preprocessing_for(self.model, self.config.data)

    def _wanted(self, shape: Sequence[int]) -> Wanted:
        audio = self.model.audio
        return Wanted(
            shape=tuple(shape),
            batch_size=1,
            is_training=False,
            seed=self.config.seed,
            sample_rate=audio.sample_rate if audio else None,
            sources=audio.sources if audio else None,
            with_dotted=takes_dotted(self.config.pins),
            warn=self.warn,
            preprocessing=self._preprocessing if len(shape) == 3 else Preprocessing(),
            needs_labels=False,
        )

    def _from_data(self, purpose: Purpose, shape: Sequence[int]) -> Iterator[Item]:
        """Yields the purpose's share of the data set's items."""
        options = self.config.data
        half = self._half(purpose)
        data = build_data(options, self._wanted(shape))
        collate = data.collate if isinstance(data, Items | Stream) else default_collate
        if ":" in options.collate:
            collate = import_target(options.collate)
        if isinstance(data, Items):
            # A data set is often sorted by class.
            order = random.Random(self.config.seed).sample(range(len(data)), min(len(data), 4 * _MOST_ITEMS))
            if half is not None:  # Halving the indices saves reading the other half.
                order = order[half::2]
                half = None
            loader = IndexedBatches(data, collate, self.config.seed)
            contents = (loader[0, [index]].content for index in order)
        elif isinstance(data, IterableDataset):
            contents = (collate([item]) for item in data)
        else:
            contents = (batch for batch in data)
        names = [spec.name for spec in self.model.inputs]
        # The labels of pictures are no input, though a detector's next argument may be a mask.
        inputs = 1 if isinstance(data, Items) and data.has_one_input else len(names)
        items = (item for content in contents for item in zip(*tensors_of(content, names)[:inputs], strict=True))
        share = items if half is None else islice(items, half, None, 2)
        first = next(share, None)
        if first is None:
            raise DataError("The data set needs at least two items: some to calibrate on, and others to verify on.")
        yield first
        yield from share

    def _recordings(self, source: str, purpose: Purpose, channels: int, length: int) -> list[Tensor]:
        """Returns the purpose's share of the audio. Several tracks are shared out whole, and one in two halves."""
        assert self.model.audio is not None
        half = self._half(purpose)
        if source == "data" and isinstance(self.config.data, StemsData):
            data = Stems(self.config.data, self._wanted((channels, length)))
            tracks = data.tracks
            if half is not None:
                tracks = tracks[half::2]
            tracks = tracks[:_MOST_CHUNKS]
            if len(data.tracks) > 1:
                lengths = [min(track.length, length) for track in tracks]
                pairs = zip(tracks, lengths, strict=True)
                return [data.segment(track, (track.length - taken) // 2, taken).sum(0) for track, taken in pairs]
            whole = data.segment(data.tracks[0], 0, data.tracks[0].length).sum(0)
        elif source == EXAMPLE and self.model.sampler:
            return [item[0] for item in self.model.sampler.items(_MOST_CHUNKS, self._seed(purpose), half, None)]
        elif source == "data":
            shape = (channels, min(length, _AUDIO_S * self.model.audio.sample_rate))
            return [item[0] for item in islice(self._from_data(purpose, shape), _MOST_CHUNKS)]
        else:
            whole = read_audio(tree.get(self.config.plain(), source), self.model.audio.sample_rate, channels)
        if half is None:
            return [whole]
        return [whole.tensor_split(2, -1)[half]]

    def _views(self, purpose: Purpose, shape: Sequence[int]) -> Iterator[Item]:
        """Yields random crops and flips of the picture in `verify.input`, without end."""
        from PIL import Image

        path = str(self.config.verify.input)
        size = (shape[2], shape[1])
        picture = decode(path, path, shape[0])
        chance = random.Random(f"{self._seed(purpose)} {purpose}")
        normalise = Normaliser(self._preprocessing)
        while True:
            box = crops.random_box(picture.size, size, _LEAST_VIEW, chance)
            view = normalise(pixels_of(picture.resize(size, Image.Resampling.BILINEAR, box)))
            yield [view.flip(-1) if chance.random() < 0.5 else view]

    def _like(self, x: Tensor, example: Tensor) -> Tensor:
        """Returns a real batch in the example's shape and kind of type."""
        if x.dtype == torch.uint8 and x.dim() == 4 and example.is_floating_point():
            x = Normaliser(self._preprocessing)(x)
        if x.shape not in (example.shape, (1, *example.shape)):
            raise DataError(
                f"The data's items have the shape {list(x.shape[1:])}, and the model is measured on "
                f"{list(example.shape[1:])}. Pad or crop them, or change chunk_size."
            )
        return x.reshape(example.shape).to(host_dtype(example))

    def _noise(self, index: int, example: Tensor, generator: torch.Generator) -> Tensor:
        """Returns a stand-in for an input that the real samples lack."""
        if self.model.sampler or index >= len(self.model.inputs) or self.model.inputs[index].fill is not None:
            return example.clone()
        spec = self.model.inputs[index].model_copy(update={"shape": list(example.shape)})
        return self.model.make_tensor(spec, 1, (), generator)


def _chunks(recordings: list[Tensor], length: int, count: int) -> Iterator[Item]:
    """Yields chunks that are spread evenly over each recording. One that is too short is repeated."""
    for recording in recordings:
        recording = recording.repeat(1, math.ceil(length / max(1, recording.shape[-1])))
        chunks = min(math.ceil(count / len(recordings)), math.ceil(recording.shape[-1] / length))
        for index in range(chunks):
            start = int((recording.shape[-1] - length) * (index + 0.5) / chunks)
            yield [recording[:, start : start + length]]
