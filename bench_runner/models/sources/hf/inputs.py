"""Makes a transformers model's input with its own processor. The parameters of `forward` say what it takes."""

import inspect
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy
import torch
import transformers
from torch import Tensor

from bench_runner.config.chunk import Chunk
from bench_runner.models.examples.source import ExampleSource, InputRequest, Modality
from bench_runner.models.sources.hf import raw_inputs
from bench_runner.models.sources.hf.heads import head_of
from bench_runner.models.sources.hf.labels import labels_for
from bench_runner.models.sources.hf.sentence_modules import TextOptions, read_text_options
from bench_runner.models.sources.hf.spec import HfModel
from bench_runner.models.spec import MODELS_OWN_LOSS
from bench_runner.status import DataError

Kwargs = dict[str, Any]  # for the model's `forward`

# By the parameter of `forward` that takes it. A model with several is of the first.
_MODALITIES: dict[str, Modality] = {
    "pixel_values": "image",
    "input_values": "audio",
    "input_features": "audio",
    "input_ids": "text",
}
_DEFAULT_TOKENS = 128
_DEFAULT_DECODER_TOKENS = 32
_DEFAULT_SECONDS = 10
_DEFAULT_SAMPLE_RATE = 16_000
_DEFAULT_IMAGE_SIZE = 224
_RAW_IMAGE_SIZE = 512  # of an image that the processor is left to resize
_MOST_TOKENS = 2**20  # A tokenizer with no limit states 1e30, which it cannot take itself.
_TARGETS = ("labels", "start_positions", "end_positions")
_CAPTION = "a picture of"
_GIVE_EXAMPLE = "Give model.example, a function that returns the arguments of its forward as a dict."


class ProcessedInput(ExampleSource):
    """Makes text, sound or images, or reads them from a file, and turns them into the arguments of `forward`."""

    reads_files = True

    def __init__(self, module: Any, options: HfModel, folder: Path, training_warnings: list[str]) -> None:
        """`folder` has the model's tokenizer or processor. `training_warnings` apply only if the model is trained."""
        self._config = module.config
        self._text_config = module.config.get_text_config(decoder=True)
        self._options = options
        self._folder = folder
        self._class_name = type(module).__name__
        self._head = head_of(str(options.head))
        self._parameters = set(inspect.signature(module.forward).parameters)
        self._has_processor = any(folder.glob("*processor_config.json"))
        self._training_warnings = training_warnings
        # RoBERTa and its kin number their positions from the padding token's id on.
        padding_index = getattr(getattr(module.base_model, "embeddings", None), "padding_idx", None)
        self._first_position = padding_index + 1 if isinstance(padding_index, int) else 0
        self.channels: int = getattr(module.config, "num_channels", 3)
        self.warnings = []

        modalities = [modality for name, modality in _MODALITIES.items() if name in self._parameters]
        if not modalities:
            raise ValueError(
                f"{self._class_name} takes {module.main_input_name}, which cannot be made up. {_GIVE_EXAMPLE}"
            )
        self.modality: Modality = modalities[0]
        if "text" in modalities and not self._has_processor:
            self.modality = "text"
        self._has_caption = self.modality != "text" and "input_ids" in self._parameters
        self.sample_rate: int | None = None
        if self.modality == "audio":
            self.sample_rate = getattr(self._processor, "sampling_rate", _DEFAULT_SAMPLE_RATE)

    @cached_property
    def _processor(self) -> Any:
        """The image processor or feature extractor, or None. Sound gets a default one if the folder has none."""
        if self._has_processor:
            auto = transformers.AutoImageProcessor if self.modality == "image" else transformers.AutoFeatureExtractor
            return auto.from_pretrained(self._folder, trust_remote_code=False)
        if self.modality != "audio":
            return None
        extractor_class = transformers.FEATURE_EXTRACTOR_MAPPING.get(type(self._config), None)
        if not extractor_class:
            return None
        if hasattr(self._config, "max_source_positions"):
            return extractor_class(feature_size=self._config.num_mel_bins)
        return extractor_class()

    @cached_property
    def _joint_processor(self) -> Any:
        """The processor that takes text together with images or sound."""
        return transformers.AutoProcessor.from_pretrained(self._folder, trust_remote_code=False)

    @staticmethod
    def has_tokenizer(folder: Path) -> bool:
        return any(any(folder.glob(pattern)) for pattern in ("tokenizer*", "vocab*", "*.model"))

    @cached_property
    def _tokenizer(self) -> Any:
        """The tokenizer, or None if the folder has none."""
        if not self.has_tokenizer(self._folder):
            return None
        tokenizer = transformers.AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
        return tokenizer

    @property
    def _max_tokens(self) -> int | None:
        return getattr(self._text_config, "max_position_embeddings", None)

    @cached_property
    def _text_options(self) -> TextOptions:
        if self._options.pooling:
            return read_text_options(self._folder)
        return TextOptions()

    @property
    def main_input(self) -> str:
        """The parameter of `forward` that takes the text, picture or sound."""
        return next(
            name for name, modality in _MODALITIES.items() if modality == self.modality and name in self._parameters
        )

    @property
    def window(self) -> int | None:
        """The samples that the processor pads or cuts each recording to, as Whisper's does."""
        return getattr(self._processor, "n_samples", None)

    @cached_property
    def default_chunk(self) -> Chunk | None:
        """The default chunk size. None if the processor cuts an image into patches."""
        if self.modality == "text":
            tokens = _DEFAULT_TOKENS
            if self._max_tokens:
                tokens = min(tokens, max(2, self._max_tokens // 2))
            return Chunk(sides=(tokens,))
        if self.modality == "audio":
            return Chunk(seconds=Fraction(getattr(self._processor, "chunk_length", None) or _DEFAULT_SECONDS))
        if not self._processor:
            size = getattr(self._config, "image_size", None)
            if type(size) is not int:
                size = _DEFAULT_IMAGE_SIZE
            return Chunk(sides=(size,))
        pixels = self._images(InputRequest(batch_size=1, sides=(), use="inference", seed=0))["pixel_values"]
        if pixels.dim() != 4:
            return None
        height, width = pixels.shape[2:]
        if height == width:
            return Chunk(sides=(height,))
        return Chunk(sides=(height, width))

    def small_example(self) -> Kwargs:
        """One item that is quick to run."""
        sides: tuple[int, ...] = ()
        if self.sample_rate:
            sides = (self.sample_rate,)
        elif self.default_chunk:
            sides = self.default_chunk.sides
        return self.make(InputRequest(batch_size=1, sides=sides, use="inference", seed=0))

    def make(self, request: InputRequest) -> Kwargs:
        generator = torch.Generator().manual_seed(request.seed + request.call)
        kwargs = self._main_inputs(request, generator)
        if request.use == "generation":
            return kwargs
        kwargs |= self._decoder_inputs(kwargs, request.batch_size, generator)
        if request.use == "training":
            kwargs |= self._labels(kwargs, generator)
        return kwargs | self._without_cache

    def process_texts(self, texts: Sequence[str], sides: tuple[int, ...] = ()) -> Kwargs:
        """The call for real texts, padded only to the longest, and cut at the model's limit or at `sides`."""
        tokenizer = self._real_tokenizer()
        if len(sides) > 1:
            raise ValueError("This model takes text, so chunk_size is tokens.")
        limits = [*sides, self._text_options.max_tokens or tokenizer.model_max_length]
        if self._max_tokens and self._max_tokens > 0:
            limits.append(self._max_tokens - self._first_position)
        most = min(*limits, _MOST_TOKENS)
        prepared = [self._text_options.prepared(text) for text in texts]
        encoded = tokenizer(prepared, padding=True, truncation=True, max_length=most, return_tensors="pt")
        return self.arguments_among(encoded)

    def process_pictures(self, pictures: Sequence[Any], sides: tuple[int, ...] = ()) -> Kwargs:
        """The call for real pictures, at the size that the processor gives them, or else at `sides`."""
        if not (sides or self._processor) and self.default_chunk:
            sides = self.default_chunk.sides
        if sides:
            height, width = (sides * 2)[:2]
            pictures = [picture.resize((width, height)) for picture in pictures]
        return self.arguments_among(self._process_pictures(list(pictures), is_sized=bool(sides)))

    def process_recordings(self, recordings: Sequence[Tensor]) -> Kwargs:
        """The call for real recordings, each (1, time), padded only to the longest or to the processor's window."""
        sounds = [recording[0].numpy() for recording in recordings]
        options = {}
        if len(sounds) > 1 and not self.window:
            options["padding"] = True
        return self.arguments_among(self._process_sounds(sounds, **options))

    def arguments_among(self, values: Mapping[str, Any]) -> Kwargs:
        """The call of inference that these values make, without labels and what `forward` does not name."""
        kwargs = self._accepted({name: value for name, value in values.items() if name not in _TARGETS})
        if not kwargs:
            raise DataError(
                f"A call holds {', '.join(map(str, values))}, and {self._class_name} takes {self.main_input}."
            )
        if "decoder_input_ids" not in kwargs:
            batch_size = len(next(iter(kwargs.values())))
            kwargs |= self._decoder_inputs(kwargs, batch_size, torch.Generator().manual_seed(0))
        return kwargs | self._without_cache

    @property
    def _without_cache(self) -> Kwargs:
        if self._parameters & {"use_cache", "past_key_values"}:
            return {"use_cache": False}
        return {}

    def _decoder_inputs(self, kwargs: Kwargs, batch_size: int, generator: torch.Generator) -> Kwargs:
        """Synthetic tokens for the decoder, if the model has one that needs them."""
        needs_them = self._head in ("text", None) and self._config.is_encoder_decoder
        if not (needs_them and "decoder_input_ids" in self._parameters):
            return {}
        length = _DEFAULT_DECODER_TOKENS
        if self.modality == "text":
            length = kwargs["input_ids"].shape[1]
        shape = (batch_size, self._options.decoder_tokens or length)
        return {"decoder_input_ids": self._random_tokens(shape, generator)}

    def _main_inputs(self, request: InputRequest, generator: torch.Generator) -> Kwargs:
        """The tensors of the tokenizer or processor that `forward` takes, with the main one first."""
        if self.modality != "image" and len(request.sides) != 1:
            unit = "seconds" if self.sample_rate else "tokens"
            raise ValueError(f"This model takes {self.modality}, so chunk_size is {unit}.")
        if self.modality == "text":
            processed = self._text(request, generator)
        elif self.modality == "audio":
            processed = self._sound(request)
        else:
            processed = self._images(request)
        return self._accepted(processed)

    def _accepted(self, processed: Mapping[str, Any]) -> Kwargs:
        names = [name for name, value in processed.items() if name in self._parameters and isinstance(value, Tensor)]
        names.sort(key=lambda name: _MODALITIES.get(name) != self.modality)  # DETR's processor starts with a mask.
        return {name: processed[name] for name in names}

    def _labels(self, inputs: Kwargs, generator: torch.Generator) -> Kwargs:
        """The further arguments for training. There are none unless the model computes its own loss."""
        for warning in self._training_warnings:
            self._warn(warning)
        if self._options.loss == MODELS_OWN_LOSS:
            return labels_for(self._head, inputs, self._config, self._parameters, generator)
        if self._head is None and ":" not in str(self._options.loss):
            self._warn(f"{self._class_name} has no loss that labels can be made up for, so it is trained towards 1.")
        return {}

    def _warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings = [*self.warnings, warning]

    def _random_tokens(self, shape: tuple[int, int], generator: torch.Generator) -> Tensor:
        """Ids from the middle of the vocabulary, since special tokens lie at its ends."""
        size = self._text_config.vocab_size
        return torch.randint(max(3, size // 8), max(4, size // 2), shape, generator=generator)

    def _text(self, request: InputRequest, generator: torch.Generator) -> Kwargs:
        (length,) = request.sides
        if self._max_tokens and length > self._max_tokens:
            raise ValueError(f"The model takes at most {self._max_tokens:,} tokens. Lower chunk_size.")
        pads_left = request.use == "generation" and not self._config.is_encoder_decoder
        if not request.file:
            return self._synthetic_text(request, pads_left, generator)
        tokenizer = self._real_tokenizer()
        texts = [self._text_options.prepared(text) for text in raw_inputs.texts(request.file, request)]
        tokenizer.padding_side = "left" if pads_left else "right"
        return dict(tokenizer(texts, padding="max_length", truncation=True, max_length=length, return_tensors="pt"))

    def _real_tokenizer(self) -> Any:
        if not self._tokenizer:
            raise DataError(f"{self._folder} has no tokenizer for verify.input. Save one there with save_pretrained.")
        return self._tokenizer

    def _synthetic_text(self, request: InputRequest, pads_left: bool, generator: torch.Generator) -> Kwargs:
        (length,) = request.sides
        ids = self._random_tokens((request.batch_size, length), generator)
        kwargs = {"input_ids": ids}
        if self._tokenizer:
            sample = self._tokenizer("a", return_special_tokens_mask=True)
            _add_special_tokens(ids, sample)
            if "token_type_ids" in sample:
                kwargs["token_type_ids"] = torch.zeros_like(ids)
        mask = torch.ones_like(ids)
        if request.call > 1:  # so that a mode which has dropped the mask shows
            padding = length // 4
            if pads_left:
                mask[0, :padding] = 0
            else:
                mask[0, length - padding :] = 0
        kwargs["attention_mask"] = mask
        return kwargs

    def _sound(self, request: InputRequest) -> Kwargs:
        assert self.sample_rate is not None
        window = self.window
        if window and request.sides[0] != window:
            seconds = f"{window / self.sample_rate:g} s"
            if request.sides[0] > window:
                raise ValueError(f"The model takes at most {seconds} of sound at once. Lower chunk_size.")
            self._warn(f"The model's processor pads sound to {seconds}, so a shorter chunk takes as long.")
        return self._process_sounds(raw_inputs.sounds(request, self.sample_rate))

    def _process_sounds(self, sounds: list[numpy.ndarray], **options: Any) -> Kwargs:
        if not self._processor:
            raise ValueError(f"{self._folder} has no preprocessor_config.json. Save the feature extractor there.")
        if self._has_caption:
            return self._with_caption(len(sounds), audio=sounds, sampling_rate=self.sample_rate, **options)
        return dict(self._processor(sounds, sampling_rate=self.sample_rate, return_tensors="pt", **options))

    def _images(self, request: InputRequest) -> Kwargs:
        height = width = _RAW_IMAGE_SIZE
        if request.sides:
            height, width = (request.sides * 2)[:2]  # A single size is that of a square.
        images = raw_inputs.pictures(request, (width, height), self.channels)
        return self._process_pictures(images, is_sized=bool(request.sides))

    def _process_pictures(self, images: list[Any], is_sized: bool) -> Kwargs:
        options = {}
        if is_sized:
            options = {"do_resize": False, "do_center_crop": False}
        if self._has_caption:
            return self._with_caption(len(images), images=images, **options)
        if self._processor:
            return dict(self._processor(images=images, return_tensors="pt", **options))
        pixels = torch.from_numpy(numpy.stack([numpy.atleast_3d(image) for image in images])).permute(0, 3, 1, 2)
        return {"pixel_values": pixels / 127.5 - 1}

    def _with_caption(self, count: int, **media: Any) -> Kwargs:
        """The processed images or sounds, each with a short text that starts with the token which stands for it."""
        processor = self._joint_processor
        marker = getattr(processor, "boi_token", None) or getattr(processor, f"{self.modality}_token", "")
        return dict(processor(text=[f"{marker}{_CAPTION}"] * count, return_tensors="pt", **media))


def _add_special_tokens(ids: Tensor, sample: Any) -> None:
    """Writes the special tokens that surround a tokenized sample at the start and the end of each row, if they fit."""
    positions = [position for position, is_special in enumerate(sample.get("special_tokens_mask", ())) if is_special]
    if ids.shape[1] <= len(positions):
        return
    for earlier, position in enumerate(positions):
        is_leading = position == earlier  # Only special tokens come before it.
        column = position if is_leading else position - len(sample["input_ids"])
        ids[:, column] = sample["input_ids"][position]
