"""Runs an export's engine, in the setting that it was measured in and for the calls that it was proven for."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from bench_runner.portable.arguments import Arguments
from bench_runner.portable.call_context import CallContext
from bench_runner.portable.decoding import Decoding
from bench_runner.portable.generation import BEAMS, Engine
from bench_runner.status import NotFast

# With one of these, a call that has failed half-way may have left traces, and cannot be made again.
_WITH_STATE = ("streamer", "past_key_values", "logits_processor", "stopping_criteria", "assistant_model")
_FROM_THE_MODEL = ("past_key_values", "encoder_outputs")


def option_of(model: Any, call: Arguments, name: str) -> Any:
    """Returns the value that `generate` will use, or None if nothing sets it."""
    args, kwargs = call
    if name in kwargs:
        return kwargs[name]
    given = args[1] if len(args) > 1 else kwargs.get("generation_config")
    value = getattr(given, name, None)
    if value is None:
        return getattr(model.generation_config, name, None)
    return value


class EngineRunner:
    """An export's engine with its guards."""

    def __init__(
        self,
        engine: Engine,
        context: CallContext,
        decoding: Decoding,
        float_type: torch.dtype = torch.float32,
        runs_side_by_side: bool = False,
        may_change_words: bool = False,
    ) -> None:
        """`float_type` is that of the engine's inputs. `may_change_words` says that the user has allowed a loss."""
        self.engine = engine
        self.may_change_words = may_change_words
        self._context = context
        self._float_type = float_type
        self._lock: AbstractContextManager[object] = threading.RLock()
        if runs_side_by_side:
            self._lock = nullcontext()
        self.allow(decoding)

    def allow(self, decoding: Decoding) -> None:
        self.engine.proven = tuple(decoding.proven)
        self._takes_beams = decoding.takes_beams

    def generate(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Returns what the model's own `generate` would. Raises NotFast for a call that must go to that."""
        if not self._takes_beams and (option_of(model, (args, dict(kwargs)), "num_beams") or 1) > 1:
            raise NotFast(f"The export's {BEAMS} has not passed its proof")
        if self._float_type != torch.float32 and any(kwargs.get(name) is not None for name in _FROM_THE_MODEL):
            raise NotFast(f"The call brings a cache or an encoder's output, and the export holds {self._float_type}")
        try:
            with self._context.entered(), self._lock:
                return self.engine.generate(model, list(map(self._cast, args)), self._cast_values(kwargs))
        except (NotFast, torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            if len(args) > 2 or any(kwargs.get(name) is not None for name in _WITH_STATE):
                raise
            raise NotFast(str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__) from error

    def logits_along(self, model: Any, inputs: Mapping[str, Tensor], tokens: Tensor) -> Tensor:
        with self._context.entered(), self._lock:
            return self.engine.logits_along(model, self._cast_values(inputs), tokens)

    def _cast(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_floating_point():
            return value.to(self._float_type)
        return value

    def _cast_values(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._cast(value) for name, value in values.items()}
