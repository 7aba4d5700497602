"""Prepares real texts, recordings or pictures for a model's `generate`, as a `pipeline` does."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from bench_runner.config.chunk import Chunk
from bench_runner.core.errors import UsageError
from bench_runner.core.limits import MAX_GENERATED_RECORDING_S
from bench_runner.models.sources.hf.inputs import Kwargs, ProcessedInput
from bench_runner.models.sources.hf.loading import folder_of
from bench_runner.models.sources.hf.requests import Processor, processor_of
from bench_runner.models.sources.hf.spec import HfModel
from bench_runner.status import DataError


def source_folder(module: Any) -> Path | None:
    """Returns the folder that a model was loaded from, which may be in Hugging Face's cache."""
    name = module.name_or_path
    if not name:
        return None
    if Path(name).is_dir():
        return Path(name)
    try:
        return folder_of(HfModel(source="hf", name=name))
    except UsageError:
        return None


def tokenizer_of(module: Any) -> Any:
    """Returns the tokenizer that lies with the model's files, or None."""
    folder = source_folder(module)
    if not (folder and ProcessedInput.has_tokenizer(folder)):
        return None
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


class PromptMaker:
    """Finds a model's own processor, whichever source the model has. It holds no reference to the weights."""

    def __init__(self, module: Any, new_tokens: int) -> None:
        self.main_input: str = module.main_input_name
        self._parameters = set(inspect.signature(module.forward).parameters)
        self._class_name = type(module).__name__
        folder = source_folder(module)
        self._prompts = None
        if folder:
            self._prompts = Prompts(module, HfModel(source="hf", name=str(folder)), folder, [])
            self._prompts.new_tokens = new_tokens

    def takes(self, name: str) -> bool:
        return name in self._parameters and name != "labels" and not name.startswith("decoder_")

    def processor(self, chunk: Chunk | None) -> Processor:
        """`chunk` is the most tokens of a prompt, the longest piece of a recording, or a picture's size."""
        prompts = self._prompts
        if prompts is None:
            raise DataError(
                f"This {self._class_name} was not loaded with from_pretrained, so it has no tokenizer or processor. "
                "Give its calls of generate with model.example."
            )
        sides: tuple[int, ...] = ()
        if chunk:
            sides = chunk.sides or (chunk.length(prompts.sample_rate),)
        processor = processor_of(prompts, sides)
        if not prompts.sample_rate:
            return processor
        return replace(processor, most_samples=sides[0] if sides else MAX_GENERATED_RECORDING_S * prompts.sample_rate)


class Prompts(ProcessedInput):
    new_tokens = 0  # that a prompt must leave room for

    def arguments_among(self, values: Mapping[str, Any]) -> Kwargs:
        return self._accepted(values)

    def process_texts(self, texts: Sequence[str], sides: tuple[int, ...] = ()) -> Kwargs:
        """A model with a chat template gets each text as a user's message."""
        tokenizer = self._real_tokenizer()
        is_chat = bool(tokenizer.chat_template)
        if is_chat:
            chats = [[{"role": "user", "content": text}] for text in texts]
            texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        if not self._config.is_encoder_decoder:  # It goes on from the prompt's end.
            tokenizer.padding_side = tokenizer.truncation_side = "left"
        most = min([*sides[:1], *self._most_prompt_tokens], default=None)
        encoded = tokenizer(
            list(texts),
            padding=True,
            truncation=most is not None,
            max_length=most,
            add_special_tokens=not is_chat,
            return_tensors="pt",
        )
        return self._accepted(encoded)

    @cached_property
    def _most_prompt_tokens(self) -> list[int]:
        if not self._max_tokens or self._max_tokens < 0:
            return []
        if self._config.is_encoder_decoder:
            return [self._max_tokens]
        return [max(1, self._max_tokens - self.new_tokens)]

    def process_recordings(self, recordings: Sequence[Tensor]) -> Kwargs:
        """A recording that is longer than the processor's window stays whole, as Whisper's `generate` takes it."""
        sounds = [recording[0].numpy() for recording in recordings]
        options: Kwargs = {"return_attention_mask": True}
        if not self.window or max(map(len, sounds)) > self.window:
            options |= {"padding": "longest", "truncation": False}
        return self._accepted(self._process_sounds(sounds, **options))
