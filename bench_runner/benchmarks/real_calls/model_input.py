"""How one model takes real input: what prepares its texts, pictures or sound, and how a call becomes flat tensors."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from bench_runner.benchmarks.real_calls.preparation import PlainPictures, PlainRecordings, Preparation
from bench_runner.benchmarks.real_calls.sample import RealCall
from bench_runner.benchmarks.real_calls.user_code import texts_in
from bench_runner.benchmarks.verification_input import preprocessing_for
from bench_runner.config.chunk import Chunk
from bench_runner.config.config import Config
from bench_runner.data.contents import tensors_of
from bench_runner.data.image_file import Normaliser
from bench_runner.models.examples.outline import outline_of
from bench_runner.models.examples.passing import Passing, passing_for
from bench_runner.models.examples.resizing import batch_size_of
from bench_runner.models.examples.sampler import InputSampler
from bench_runner.models.examples.source import InputRequest
from bench_runner.models.images.preprocessing import Preprocessing
from bench_runner.models.input_spec import TensorSpec
from bench_runner.models.model import Model
from bench_runner.models.sources.hf.spec import HfModel
from bench_runner.portable.arguments import CallForm, function_of, tensors_within
from bench_runner.status import DataError


class ModelInput:
    """Fits real input to a model that has a processor, an example of the user's, or just the shapes of its inputs."""

    def __init__(self, config: Config, chunk: Chunk | None, model: Model) -> None:
        """`chunk` is the config's, and `model` is not bound to its example yet."""
        self._config = config
        self.model = model.without_module()
        self.function = stand_in_for(function_of(model.module, model.method if model.example else None))
        self.typed_sides = model.sides(chunk)
        self._passings: dict[Hashable, Passing] = {}
        self._keywords: dict[Any, None] = {}  # in the order in which they first occurred
        self._generator = torch.Generator().manual_seed(config.seed)

    @property
    def _has_processor(self) -> bool:
        return bool(self.model.example and self.model.example.reads_files)

    @cached_property
    def _sampler(self) -> InputSampler:
        """That of the user's example, whose form other real input is put into."""
        assert self.model.example is not None
        request = InputRequest(1, self.typed_sides, "inference", self._config.seed)
        return InputSampler(self.model.example, request, lambda example: passing_for(self.function, example))

    @property
    def _specs(self) -> Sequence[TensorSpec]:
        if self.model.example:
            return self._sampler.specs
        return self.model.inputs

    @cached_property
    def preprocessing(self) -> Preprocessing:
        return preprocessing_for(self.model, self._config.data)

    def item_shape(self) -> tuple[int, ...]:
        """Returns the shape of one item of the first input. An axis whose size nothing has settled has size 0."""
        sides = self.typed_sides or self.model.sides(self.model.default_chunk) or (0,)
        if self._has_processor:
            raise DataError(f"data={self._config.data.source} does not suit this model. Give verify.input.")
        spec = self._specs[0]
        chunk_axes = [axis for axis, size in enumerate(spec.shape) if size == "chunk"]
        shape = [size if isinstance(size, int) else 1 for size in spec.shape]
        for turn, axis in enumerate(chunk_axes):
            shape[axis] = sides[turn % len(sides)]
        return tuple(shape[1:])

    def preparation(self) -> Preparation:
        """Returns what turns the items of a file or folder into this model's input."""
        options = self._config.model
        if isinstance(options, HfModel):
            from bench_runner.models.sources.hf import requests

            is_default_size = self.typed_sides in ((), (options.default_chunk_size,))
            processor = requests.preparation_of(self.model.example, options, self.typed_sides, is_default_size)
            if processor:
                return processor
        shape = self.item_shape()
        if self.model.audio and len(shape) in (1, 2):
            return PlainRecordings(
                channels=shape[0] if len(shape) == 2 else 1,
                sample_rate=self.model.audio.sample_rate,
                most_samples=shape[-1] or None,
                has_channel_axis=len(shape) == 2,
                is_fixed=self._specs[0].shape[-1] != "chunk",
            )
        if len(shape) == 3:
            channels, height, width = shape
            return PlainPictures(channels, (width, height) if width and height else None, self.preprocessing)
        raise DataError(
            "verify.input needs an audio or image model, or a text model of model=hf, and this one's input has the "
            f"shape {self._specs[0].shape}. Give its calls with model.example, or as a list saved with torch.save."
        )

    def flatten_example(self, example: Any) -> RealCall:
        """Returns a call that is given as `forward` takes it."""
        if isinstance(example, Mapping):  # The order of keywords makes no other form.
            self._keywords |= dict.fromkeys(example)
            example = {key: example[key] for key in self._keywords if key in example}
        outline = outline_of(example)
        if outline not in self._passings:
            self._passings[outline] = passing_for(self.function, example)
        arguments, _ = self._passings[outline](example)
        return _call_of(tensors_within(arguments), CallForm.of(arguments))

    def flatten(self, value: Any) -> RealCall:
        """Returns a call that was saved or prepared, and may lack the model's further inputs."""
        if self._has_processor:
            return self.flatten_example(self._arguments_in(value))
        if self.model.example and not isinstance(value, Tensor):
            return self.flatten_example(value)
        names = [spec.name for spec in self._specs]
        if isinstance(value, Mapping) and all(name in value for name in names):
            value = [value[name] for name in names]
        return self._completed(tensors_within(value))

    def flatten_batch(self, batch: Any) -> RealCall:
        """Returns the call in a data set's batch, without its target."""
        if self._has_processor:
            return self.flatten_example(self._keywords_in(batch))
        tensors = tensors_of(batch, [spec.name for spec in self._specs])
        if tensors[0].dtype == torch.uint8 and tensors[0].dim() == 4 and self._specs[0].dtype == "float":
            tensors[0] = Normaliser(self.preprocessing)(tensors[0])
        return self._completed(tensors)

    def _arguments_in(self, value: Any) -> Any:
        """Returns what a model of transformers takes of a saved call. A tuple is passed by position."""
        if isinstance(value, Mapping | Tensor):
            return self._keywords_in(value)
        return value

    def _keywords_in(self, batch: Any) -> dict[str, Any]:
        """Returns what a model of transformers takes of a batch."""
        from bench_runner.models.sources.hf.inputs import ProcessedInput

        source = self.model.example
        assert isinstance(source, ProcessedInput)
        texts = texts_in(batch)
        if texts is not None:
            return source.process_texts(texts, self.typed_sides)
        if not isinstance(batch, Mapping):
            batch = {source.main_input: tensors_of(batch)[0]}
        return source.arguments_among(batch)

    def _completed(self, tensors: list[Tensor]) -> RealCall:
        """Returns the call with as many tensors as the model takes. Synthetic ones stand in for those that it lacks."""
        specs = self._specs
        if not tensors:
            raise DataError("A call holds no tensor.")
        tensors = tensors[: len(specs)]
        if tensors[0].dim() != len(specs[0].shape):
            raise DataError(f"A call has the shape {list(tensors[0].shape)}, and the model takes {specs[0].shape}.")
        sizes = list(zip(specs[0].shape, tensors[0].shape, strict=True))
        sides = tuple(size for name, size in sizes if name == "chunk")
        batch_size = next((size for name, size in sizes if name == "batch"), 1)
        if not self.model.example:
            further = [
                self.model.make_tensor(spec, batch_size, sides, self._generator) for spec in specs[len(tensors) :]
            ]
            return replace(_call_of([*tensors, *further], None), items=batch_size)
        if len(tensors) < len(specs):
            raise DataError(
                f"model.example has {len(specs)} tensors, and a real call only {len(tensors)}. "
                "Have model.example yield the real calls itself."
            )
        return _call_of(tensors, self._sampler.form)


def _call_of(tensors: Sequence[Tensor], form: CallForm | None) -> RealCall:
    if not tensors:
        raise DataError("A call holds no tensor. Give each as a tensor, a tuple of arguments or a dict of keywords.")
    return RealCall(tuple(tensors), batch_size_of(tensors), form)


def stand_in_for(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function with the same parameters, which keeps no module alive."""

    def forward(*args: Any, **kwargs: Any) -> None:
        raise NotImplementedError

    try:
        vars(forward)["__signature__"] = inspect.signature(function)
    except ValueError:  # as for TorchScript
        return forward
    return forward
