"""Makes a transformers model's input with its own processor. Its `forward` says which kinds it takes."""

import inspect
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy
import torch
import transformers
from torch import Tensor

from bench_runner.config.chunk import Chunk
from bench_runner.models.examples.source import ExampleSource, InputRequest
from bench_runner.models.sources.hf import raw_inputs
from bench_runner.models.sources.hf.heads import head_of
from bench_runner.models.sources.hf.labels import labels_for
from bench_runner.models.sources.hf.spec import HfModel
from bench_runner.models.spec import MODELS_OWN_LOSS
from bench_runner.status import DataError

Named = dict[str, Any]
_KINDS = {"pixel_values": "image", "input_values": "audio", "input_features": "audio", "input_ids": "text"}
_TOKENS, _DECODER_TOKENS, _SECONDS, _SIDE, _USUAL_RATE = 128, 32, 10, 512, 16_000
_CAPTION = "a picture of"
_GIVE_EXAMPLE = "Give model.example, a function that returns the arguments of its forward as a dict."


class ProcessedInput(ExampleSource):
    reads_files = True

    def __init__(self, module: Any, options: HfModel, folder: Path, training_warnings: list[str]) -> None:
        self._config, self._options, self._folder = module.config, options, folder
        self._class, self._head = type(module).__name__, head_of(str(options.head))
        self._takes = set(inspect.signature(module.forward).parameters)
        self._text_config = module.config.get_text_config(decoder=True)
        has_processor = any(folder.glob("*processor_config.json"))
        kinds = [kind for name, kind in _KINDS.items() if name in self._takes]
        if not kinds:
            raise ValueError(f"{self._class} takes {module.main_input_name}, which cannot be made up. {_GIVE_EXAMPLE}")
        self._kind = kinds[0] if has_processor or "text" not in kinds else "text"
        self._has_caption = self._kind != "text" and "input_ids" in self._takes
        self._has_processor, self._training_warnings, self.warnings = has_processor, training_warnings, list[str]()
        self.sample_rate = getattr(self._processor, "sampling_rate", _USUAL_RATE) if self._kind == "audio" else None

    @cached_property
    def _processor(self) -> Any:
        """Of sound or pictures. A folder that was saved without one gets the defaults of its kind of model."""
        auto = transformers.AutoImageProcessor if self._kind == "image" else transformers.AutoFeatureExtractor
        if self._has_processor:
            return auto.from_pretrained(self._folder, trust_remote_code=False)
        kind = transformers.FEATURE_EXTRACTOR_MAPPING.get(type(self._config), None) if self._kind == "audio" else None
        bins = {"feature_size": self._config.num_mel_bins} if hasattr(self._config, "max_source_positions") else {}
        return kind and kind(**bins)

    @cached_property
    def _tokenizer(self) -> Any:
        if not any(file for pattern in ("tokenizer*", "vocab*", "*.model") for file in self._folder.glob(pattern)):
            return None
        tokenizer = transformers.AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
        return tokenizer

    @property
    def _most_tokens(self) -> int | None:
        return getattr(self._text_config, "max_position_embeddings", None)

    @cached_property
    def own_chunk(self) -> Chunk | None:
        if self._kind == "text":
            return Chunk(sides=(min(_TOKENS, max(2, (self._most_tokens or 2 * _TOKENS) // 2)),))
        if self._kind == "audio":
            return Chunk(seconds=Fraction(getattr(self._processor, "chunk_length", None) or _SECONDS))
        if self._processor:
            pixels = self._images(InputRequest(1, (), "inference", 0))["pixel_values"]
            return Chunk(sides=tuple(dict.fromkeys(pixels.shape[2:]))) if pixels.dim() == 4 else None
        side = getattr(self._config, "image_size", None)
        return Chunk(sides=(side if type(side) is int else 224,))

    @property
    def small_sides(self) -> tuple[int, ...]:
        return (self.sample_rate,) if self.sample_rate else self.own_chunk.sides if self.own_chunk else ()

    def make(self, asked: InputRequest) -> Named:
        if self._kind != "image" and len(asked.sides) != 1:
            raise ValueError(
                f"This model takes {self._kind}, so chunk_size is {'seconds' if self.sample_rate else 'tokens'}."
            )
        generator = torch.Generator().manual_seed(asked.seed + asked.call)
        if self._kind == "text":
            named = self._text(asked, generator)
        else:
            named = self._sound(asked) if self._kind == "audio" else self._images(asked)
        main_first = sorted(
            named, key=lambda name: _KINDS.get(name) != self._kind
        )  # DETR's processor starts with a mask.
        named = {name: named[name] for name in main_first if name in self._takes and isinstance(named[name], Tensor)}
        if asked.use == "generation":
            return named
        if "decoder_input_ids" in self._takes and self._head in ("text", None) and self._config.is_encoder_decoder:
            length = self._options.decoder_tokens or (asked.sides[0] if self._kind == "text" else _DECODER_TOKENS)
            named["decoder_input_ids"] = self._tokens((asked.batch_size, length), generator)
        for warning in self._training_warnings if asked.use == "training" else ():
            self._warn(warning)
        if asked.use == "training" and self._options.loss == MODELS_OWN_LOSS:
            named |= labels_for(self._head, named, self._config, self._takes, generator)
        elif asked.use == "training" and self._head is None and ":" not in str(self._options.loss):
            self._warn(f"{self._class} has no loss that labels can be made up for, so it is trained towards 1.")
        return named | ({"use_cache": False} if self._takes & {"use_cache", "past_key_values"} else {})

    def _warn(self, warning: str) -> None:
        self.warnings = list(dict.fromkeys([*self.warnings, warning]))

    def _tokens(self, shape: tuple[int, int], generator: torch.Generator) -> Tensor:
        """Special tokens lie at the vocabulary's ends."""
        size = self._text_config.vocab_size
        return torch.randint(max(3, size // 8), max(4, size // 2), shape, generator=generator)

    def _text(self, asked: InputRequest, generator: torch.Generator) -> Named:
        (length,), tokenizer = asked.sides, self._tokenizer
        if length > (self._most_tokens or length):
            raise ValueError(f"The model takes at most {self._most_tokens:,} tokens. Lower chunk_size.")
        side = "left" if asked.use == "generation" and not self._config.is_encoder_decoder else "right"
        if asked.file:
            if not tokenizer:
                raise DataError(
                    f"{self._folder} has no tokenizer for verify.input. Save one there with save_pretrained."
                )
            tokenizer.padding_side, texts = side, raw_inputs.texts(asked.file, asked)
            return dict(tokenizer(texts, padding="max_length", truncation=True, max_length=length, return_tensors="pt"))
        ids = self._tokens((asked.batch_size, length), generator)
        sample = tokenizer("a", return_special_tokens_mask=True) if tokenizer else {}
        special = [at for at, is_special in enumerate(sample.get("special_tokens_mask", ())) if is_special]
        for place, at in enumerate(special if length > len(special) else ()):
            ids[:, at if at == place else at - len(sample["input_ids"])] = sample["input_ids"][at]
        mask = torch.ones_like(ids)
        if asked.call > 1:  # so that a mode which has dropped the mask shows
            padding = length // 4
            mask[0, slice(padding) if side == "left" else slice(length - padding, None)] = 0
        types = {"token_type_ids": torch.zeros_like(ids)} if "token_type_ids" in sample else {}
        return {"input_ids": ids} | types | {"attention_mask": mask}

    def _sound(self, asked: InputRequest) -> Named:
        assert self.sample_rate is not None
        if not self._processor:
            raise ValueError(f"{self._folder} has no preprocessor_config.json. Save the feature extractor there.")
        if (window := getattr(self._processor, "n_samples", None)) and asked.sides[0] != window:
            seconds = f"{window / self.sample_rate:g} s"
            if asked.sides[0] > window:
                raise ValueError(f"The model takes at most {seconds} of sound at once. Lower chunk_size.")
            self._warn(f"The model's processor pads sound to {seconds}, so a shorter chunk takes as long.")
        sounds = raw_inputs.sounds(asked, self.sample_rate)
        if self._has_caption:
            return self._with_caption(asked, "audio", audio=sounds, sampling_rate=self.sample_rate)
        return dict(self._processor(sounds, sampling_rate=self.sample_rate, return_tensors="pt"))

    def _images(self, asked: InputRequest) -> Named:
        height, width = (asked.sides * 2)[:2] if asked.sides else (_SIDE, _SIDE)
        pictures = raw_inputs.pictures(asked, (width, height), getattr(self._config, "num_channels", 3))
        sized = {"do_resize": False, "do_center_crop": False} if asked.sides else {}
        if self._has_caption:
            return self._with_caption(asked, "image", images=pictures, **sized)
        if self._processor:
            return dict(self._processor(images=pictures, return_tensors="pt", **sized))
        pixels = torch.from_numpy(numpy.stack([numpy.atleast_3d(one) for one in pictures])).permute(0, 3, 1, 2)
        return {"pixel_values": pixels / 127.5 - 1}

    @cached_property
    def _joint_processor(self) -> Any:
        return transformers.AutoProcessor.from_pretrained(self._folder, trust_remote_code=False)

    def _with_caption(self, asked: InputRequest, kind: str, **given: Any) -> Named:
        processor = self._joint_processor
        marker = getattr(processor, "boi_token", None) or getattr(processor, f"{kind}_token", "")
        return dict(processor(text=[f"{marker}{_CAPTION}"] * asked.batch_size, return_tensors="pt", **given))
