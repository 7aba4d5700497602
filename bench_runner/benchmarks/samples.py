"""Real input for lossy settings: samples to calibrate int8 on, and others to verify on."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, islice
from typing import Literal

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from bench_runner.benchmarks.verification_input import preprocessing_for, saved_tensors
from bench_runner.config.config import EXAMPLE, NOISE, Config
from bench_runner.config.listing import takes_dotted
from bench_runner.core import tree
from bench_runner.core.targets import is_saved_file
from bench_runner.data.batches import IndexedBatches
from bench_runner.data.contents import tensors_of
from bench_runner.data.image_file import Normaliser, pixels_of
from bench_runner.data.items import Items, Wanted
from bench_runner.data.sets import build_data
from bench_runner.data.spec import StemsData
from bench_runner.models import crops
from bench_runner.models.examples.resizing import items_of
from bench_runner.models.model import Model
from bench_runner.models.pictures import decode
from bench_runner.models.preprocessing import Preprocessing
from bench_runner.models.user_code import import_target
from bench_runner.portable.audio_file import read_audio
from bench_runner.protocol import SampleSet
from bench_runner.separation.stems import Stems
from bench_runner.status import DataError

Purpose = Literal["calibration"] | SampleSet
Item = Sequence[Tensor]  # one of each input, with no batch axis
_MOST_ITEMS, _LEAST_ITEMS, _MOST_VALUES = 128, 4, 2**24
_AUDIO_S, _MOST_CHUNKS, _LEAST_CHUNKS = 20, 16, 2
_FEW = 16  # items, in a first look at a setting that is meant to lose nothing
_LEAST_VIEW = 0.35  # of a picture's area


@dataclass(frozen=True)
class SampleSource:
    config: Config
    benchmark: str
    model: Model  # without its module
    warn: Callable[[str], None]

    def batches(self, purpose: Purpose, example: Sequence[Tensor]) -> tuple[list[tuple[Tensor, ...]], int]:
        """Batches like the example, on the host, and how many different items they hold."""
        size = len(example[0]) if self.model.inputs[0].shape[:1] == ["batch"] else 1
        wanted = self._count(example[0].numel() // size, example[0].shape[-1])
        if purpose == "few":
            purpose, wanted = "held_out" if self.config.verify.stage else "any", min(wanted, _FEW)
        wanted = math.ceil(wanted / size) * size
        generator = torch.Generator().manual_seed(self._seed(purpose) + 1 + (purpose == "calibration"))
        items = list(islice(self._items(purpose, example, wanted), wanted))
        count = len(items) or wanted
        batches, remaining = [], cycle(items)
        for _ in range(math.ceil(count / size)):
            real = [torch.stack(column) for column in zip(*islice(remaining, size), strict=True)]
            real = [x if self._has_items(place) else x[:1] for place, x in enumerate(real)]
            made_up = [self._noise(place, x, generator) for place, x in enumerate(example) if place >= len(real)]
            batches.append((*(self._like(x, own) for x, own in zip(real, example, strict=False)), *made_up))
        return batches, count

    def track(self, channels: int, length: int, is_held_out: bool) -> Tensor:
        """At most that much real audio. Held out is what int8 was not calibrated on."""
        purpose: Purpose = "held_out" if self.config.verify.stage or is_held_out else "any"
        whole = torch.cat(self._recordings(self._source(purpose), purpose, channels, length), -1)
        start = max(0, whole.shape[-1] - length) // 2 if self.config.verify.stage else 0  # A song may start quietly.
        return whole[:, start : start + length]

    def _has_items(self, place: int) -> bool:
        return not self.model.draws or self.model.inputs[place].shape[:1] == ["batch"]

    def _seed(self, purpose: Purpose) -> int:
        return self.config.seed if purpose == "calibration" else self.config.input_seed

    def _source(self, purpose: Purpose) -> str:
        return self.config.sample_sources(self.benchmark)[purpose != "calibration"]

    def _half(self, purpose: Purpose) -> int | None:
        """Which half of its source it takes, if something else has the other."""
        if purpose == "held_out" and (stage := self.config.verify.stage):
            return int(stage == "confirm")
        is_shared = len(set(self.config.sample_sources(self.benchmark))) == 1
        return int(purpose == "held_out") if is_shared and purpose != "any" else None

    def _count(self, values: int, length: int) -> int:
        if self.model.audio:
            return max(_LEAST_CHUNKS, min(_MOST_CHUNKS, _AUDIO_S * self.model.audio.sample_rate // length))
        return max(_LEAST_ITEMS, min(_MOST_ITEMS, _MOST_VALUES // max(1, values)))

    def _items(self, purpose: Purpose, example: Sequence[Tensor], count: int) -> Iterator[Item]:
        source, shape = self._source(purpose), example[0].shape[1:]
        draws, file = self.model.draws, self.config.verify.input if source == "verify.input" else None
        if file and is_saved_file(file):
            return self._saved_items(file, self._half(purpose))
        if draws and (source == EXAMPLE or (source != "data" and draws.source.reads_files)):
            return draws.items(count, self._seed(purpose), self._half(purpose), file)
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
        count = items_of(tensors)
        for place in range(count) if half is None or count < 2 else range(half, count, 2):
            yield [x[place] if x.dim() and len(x) == count else x for x in tensors]

    @cached_property
    def _preprocessing(self) -> Preprocessing:
        return preprocessing_for(self.model, self.config.data)

    def _wanted(self, shape: Sequence[int]) -> Wanted:
        config, audio = self.config, self.model.audio
        rate, sources = (audio.sample_rate, audio.sources) if audio else (None, None)
        wanted = Wanted(
            tuple(shape), 1, False, config.seed, None, rate, sources, (), takes_dotted(config.pins), self.warn
        )
        return replace(
            wanted, needs_labels=False, preprocessing=self._preprocessing if len(shape) == 3 else Preprocessing()
        )

    def _from_data(self, purpose: Purpose, shape: Sequence[int]) -> Iterator[Item]:
        options, half = self.config.data, self._half(purpose)
        data = build_data(options, self._wanted(shape))
        collate = data.collate if isinstance(data, Items) else default_collate
        collate = import_target(options.collate) if ":" in options.collate else collate
        if isinstance(data, Items):
            # A data set is often sorted by class.
            order = random.Random(self.config.seed).sample(range(len(data)), min(len(data), 4 * _MOST_ITEMS))
            loader = IndexedBatches(data, collate, self.config.seed)
            contents = (loader[0, [index]].content for index in (order if half is None else order[half::2]))
            half = None
        else:
            contents = (collate([one]) if isinstance(data, IterableDataset) else one for one in data)
        names = [spec.name for spec in self.model.inputs]
        # The labels of pictures are no input, though a detector's next argument may be a mask.
        inputs = 1 if isinstance(data, Items) and data.has_one_input else len(names)
        items = (item for content in contents for item in zip(*tensors_of(content, names)[:inputs], strict=True))
        own = items if half is None else islice(items, half, None, 2)
        if (first := next(own, None)) is None:
            raise DataError("The data set needs at least two items: some to calibrate on, and others to verify on.")
        yield first
        yield from own

    def _recordings(self, source: str, purpose: Purpose, channels: int, length: int) -> list[Tensor]:
        """Several tracks are shared out whole, and a single one in two halves."""
        assert self.model.audio is not None
        half = self._half(purpose)
        if source == "data" and isinstance(self.config.data, StemsData):
            data = Stems(self.config.data, self._wanted((channels, length)))
            tracks = (data.tracks if half is None else data.tracks[half::2])[:_MOST_CHUNKS]
            if len(data.tracks) > 1:
                lengths = [min(track.length, length) for track in tracks]
                pairs = zip(tracks, lengths, strict=True)
                return [data.segment(track, (track.length - own) // 2, own).sum(0) for track, own in pairs]
            whole = data.segment(data.tracks[0], 0, data.tracks[0].length).sum(0)
        elif source == EXAMPLE and self.model.draws:
            return [item[0] for item in self.model.draws.items(_MOST_CHUNKS, self._seed(purpose), half, None)]
        elif source == "data":
            shape = (channels, min(length, _AUDIO_S * self.model.audio.sample_rate))
            return [item[0] for item in islice(self._from_data(purpose, shape), _MOST_CHUNKS)]
        else:
            whole = read_audio(tree.get(self.config.plain(), source), self.model.audio.sample_rate, channels)
        return [whole if half is None else whole.tensor_split(2, -1)[half]]

    def _views(self, purpose: Purpose, shape: Sequence[int]) -> Iterator[Item]:
        from PIL import Image

        path, size = str(self.config.verify.input), (shape[2], shape[1])
        picture, chance = decode(path, path, shape[0]), random.Random(f"{self._seed(purpose)} {purpose}")
        normalise = Normaliser(self._preprocessing)
        while True:
            box = crops.random_box(picture.size, size, _LEAST_VIEW, chance)
            view = normalise(pixels_of(picture.resize(size, Image.Resampling.BILINEAR, box)))
            yield [view.flip(-1) if chance.random() < 0.5 else view]

    def _like(self, x: Tensor, example: Tensor) -> Tensor:
        if x.dtype == torch.uint8 and x.dim() == 4 and example.is_floating_point():
            x = Normaliser(self._preprocessing)(x)
        if x.shape not in (example.shape, (1, *example.shape)):
            raise DataError(
                f"The data's items have the shape {list(x.shape[1:])}, and the model is measured on "
                f"{list(example.shape[1:])}. Pad or crop them, or change chunk_size."
            )
        return x.reshape(example.shape).to(torch.float32 if example.is_floating_point() else example.dtype)

    def _noise(self, place: int, example: Tensor, generator: torch.Generator) -> Tensor:
        if self.model.draws or place >= len(self.model.inputs) or self.model.inputs[place].fill is not None:
            return example.clone()
        spec = self.model.inputs[place].model_copy(update={"shape": list(example.shape)})
        return self.model.make_tensor(spec, 1, (), generator)


def _chunks(recordings: list[Tensor], length: int, count: int) -> Iterator[Item]:
    """Spread evenly over each recording. One that is too short is repeated."""
    for recording in recordings:
        recording = recording.repeat(1, math.ceil(length / max(1, recording.shape[-1])))
        own = min(math.ceil(count / len(recordings)), math.ceil(recording.shape[-1] / length))
        for place in range(own):
            start = int((recording.shape[-1] - length) * (place + 0.5) / own)
            yield [recording[:, start : start + length]]
