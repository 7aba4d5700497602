"""The real calls of `generate`: where they come from, which are timed, and which are held out."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from bench_runner.benchmarks.generation.options import DEFAULT_NEW_TOKENS
from bench_runner.benchmarks.generation.references import with_references
from bench_runner.benchmarks.real_calls.files import Flatten, item_calls, items_in
from bench_runner.benchmarks.real_calls.gathering import CallSource
from bench_runner.benchmarks.real_calls.held_out import HeldOut
from bench_runner.benchmarks.real_calls.model_input import ModelInput, stand_in_for
from bench_runner.benchmarks.real_calls.preparation import Preparation
from bench_runner.benchmarks.real_calls.sample import RealCall, RealCalls
from bench_runner.benchmarks.real_calls.user_code import texts_in
from bench_runner.benchmarks.spec import GenerateSpec
from bench_runner.config.chunk import Chunk
from bench_runner.config.config import Config
from bench_runner.core.limits import MAX_GENERATED_ITEMS, MAX_PROMPTS
from bench_runner.core.spreading import spread
from bench_runner.data.contents import tensors_of
from bench_runner.models.model import Model
from bench_runner.models.sources.hf.prompts import PromptMaker
from bench_runner.protocol import SampleSet

_SCREENED_ITEMS = 8
# The texts that are compared. A limit on the word error needs more of them than a check that all are the same.
_CHECKED_TEXTS = 24
_CHECKED_TEXTS_FOR_A_LIMIT = 64
_CALIBRATION_TEXTS = 16
_SCREENING_SHARE = 1 / 4


class PromptInput(ModelInput):
    """Fits real input to a model's `generate`."""

    def __init__(self, config: Config, chunk: Chunk | None, model: Model) -> None:
        module: Any = model.bare_module
        options = config.suite["generate"]
        assert isinstance(options, GenerateSpec)
        typed: Any = (options.kwargs or {}).get("max_new_tokens")
        self._maker = PromptMaker(module, options.new_tokens or typed or DEFAULT_NEW_TOKENS)
        super().__init__(config, None, model)
        self._chunk = chunk
        self.function = stand_in_for(module.generate)
        if not chunk or chunk.sides or model.audio:
            self.typed_sides = model.sides(chunk)

    def preparation(self) -> Preparation:
        return self._maker.processor(self._chunk)

    def flatten(self, value: Any) -> RealCall:
        if isinstance(value, Tensor):
            value = {self._maker.main_input: value}
        return self.flatten_example(value)

    def flatten_batch(self, batch: Any) -> RealCall:
        texts = texts_in(batch)
        if texts is not None:
            return self.flatten(self.preparation().prepare(texts))
        if isinstance(batch, Mapping):
            return self.flatten({name: x for name, x in batch.items() if self._maker.takes(name)})
        return self.flatten(tensors_of(batch)[0])


class PromptSource(CallSource):
    input_class = PromptInput

    def _of_items(self, path: str) -> RealCalls:
        preparation = self.model_input.preparation()
        return prompt_calls(path, preparation, self.batch_sizes, self.model_input.flatten, self.config.seed)


def prompt_calls(
    path: str, preparation: Preparation, batch_sizes: Sequence[int], flatten: Flatten, seed: int
) -> RealCalls:
    """Returns the calls of a seeded sample of a file's or a folder's items, so that any first few stand for all."""
    warnings: list[str] = []
    items = with_references(items_in(path, preparation, seed, warnings), path, preparation.modality)
    random.Random(seed).shuffle(items)
    real = item_calls(items[:MAX_PROMPTS], preparation, batch_sizes, flatten)
    real.warnings += warnings
    return replace(real, is_shuffled=True)


def timed_of(real: RealCalls, is_brief: bool) -> list[RealCall]:
    """Returns the calls of one pass. A file's hold the same items at any batch size that divides their number."""
    calls = real.timed
    if not real.is_shuffled:
        calls = spread(sorted(calls, key=lambda call: call.size))
    return _first_items(calls, _SCREENED_ITEMS if is_brief else MAX_GENERATED_ITEMS)


def _first_items(calls: Sequence[RealCall], count: int) -> list[RealCall]:
    """Returns the fewest first calls that hold that many items, or all."""
    taken = []
    for call in calls:
        taken.append(call)
        count -= call.items
        if count <= 0:
            break
    return taken


class HeldOutPrompts(HeldOut):
    """Counts texts, since what a call costs has little to do with its input's size."""

    def __init__(self, real: RealCalls, config: Config) -> None:
        super().__init__(real, config)
        self._count = _CHECKED_TEXTS_FOR_A_LIMIT if config.verify.max_wer else _CHECKED_TEXTS
        if config.verify.stage == "screen":
            self._count = int(_SCREENING_SHARE * self._count)
        self._real = real

    def for_calibration(self, is_shared: bool) -> list[RealCall]:
        return _first_items(super().for_calibration(is_shared), _CALIBRATION_TEXTS)

    def for_check(self, sample_set: SampleSet) -> list[RealCall]:
        if not self._others:  # No value is baked into an engine, so the only call will do.
            return [self._real.typical]
        return _first_items(super().for_check(sample_set), self._count)

    def _is_enough(self, calls: Sequence[RealCall], wanted_items: int) -> bool:
        return False
