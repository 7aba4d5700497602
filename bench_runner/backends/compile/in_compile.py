"""Runs transformers' own `generate` with a static cache and a compiled decoding step.

The prompt and the encoder run eagerly, into the cache that `generate` made. Their keys and values then move to a
static one, whose sizes are dynamic axes of the step. So one graph serves a single row, and one serves all others.
"""

import copy
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutput

from bench_runner.portable.compiling import begin_step
from bench_runner.portable.generation import InTorch, stand_in
from bench_runner.status import NotFast

from .in_compile_cache import Buffers, KeptBuffers, StaticState, StepInputs, decoding_step, takes_step
from .in_compile_options import check_call, rows_of

_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")
_OTHER_STATE = (
    "The compiled step does not take the call, as when torch's threads or switches have changed since it was loaded"
)
_OTHER_INPUTS = "The call's steps have inputs that the compiled step lacks"


class StaticEngine(InTorch):
    """It compiles in `warm_up` alone. A step that no graph takes runs eagerly, and counts in `eager_steps`."""

    def __init__(
        self, module: Any, autocast: torch.dtype | None = None, replays_graphs: bool = False, **compile_options: Any
    ) -> None:
        super().__init__(module, autocast)
        self.compiled_steps = 0
        self.eager_steps = 0
        self._last_call = threading.local()
        self._replays_graphs = replays_graphs
        self._buffers = KeptBuffers() if replays_graphs else Buffers()
        self._thread = threading.get_ident()
        self._compile_options = compile_options
        self._steps: dict[bool, Callable[..., tuple[Tensor, bool]]] = {}  # by whether there are several rows

    def warm_up(self, name: str, shape: Sequence[int]) -> None:
        """Compiles the step on a synthetic input of that name and shape, whose first axis is the step's rows."""
        dtype = torch.long if name == "input_ids" else self.module.dtype
        inputs = {name: torch.ones(*shape, dtype=dtype, device=self.module.device)}
        if name == "input_ids":
            inputs["attention_mask"] = torch.ones_like(inputs[name])
        # Dynamo keeps graphs in a list with the code object, and reorders it on each call. A second graph there would
        # count towards its limit, and a thread could miss its graph while another moves it. So each has its own code.
        step = FunctionType(decoding_step.__code__.replace(), decoding_step.__globals__)
        several = shape[0] > 1
        self._steps[several] = torch.compile(step, fullgraph=True, dynamic=False, **self._compile_options)
        try:
            self.logits_along(self.module, inputs, torch.ones(shape[0], 2, dtype=torch.long))
        finally:
            self._steps[several] = torch._dynamo.run(step)

    def generate(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        check_call(model, args, kwargs)
        rows = rows_of(model, args, kwargs)
        if rows == 1 and not self._takes(rows):
            raise NotFast("The step was compiled for batches or beams, and the call decodes one sequence")
        if not self._takes(rows):
            raise NotFast("The step was compiled for one sequence, and the call has a batch or beams")
        self._last_call.why_slow = None
        return super().generate(model, args, kwargs)

    def why_slow(self) -> str | None:
        return getattr(self._last_call, "why_slow", None)

    def note_eager_step(self, reason: str) -> None:
        self.eager_steps += 1
        self._last_call.why_slow = reason

    @contextmanager
    def running(self, model: Any) -> Iterator[Any]:
        if self._replays_graphs and threading.get_ident() != self._thread:
            raise NotFast("CUDA graphs replay only in the thread that loaded them")
        with super().running(model) as running, self._buffers.lent():
            yield Session(self).stand_in_for(running)

    def static_state(self, inputs: Mapping[str, Any]) -> StaticState | None:
        """Returns the static cache for the step after the prompt, or None if no graph takes that step."""
        if not takes_step(self.module, inputs):
            return None
        state = StaticState(self.module, inputs, self._buffers, least_rows=1 if self._takes(1) else 2)
        return state if self._takes(state.rows) else None

    def step(self, inputs: StepInputs) -> Tensor:
        """Returns the next logits. With CUDA graphs, the step after it writes over them."""
        if self._replays_graphs:
            begin_step()
        logits, was_compiled = self._steps[len(inputs.own[0]) > 1](self.module, *inputs)
        if was_compiled:
            self.compiled_steps += 1
        else:
            self.note_eager_step(_OTHER_STATE)
        return logits

    def _takes(self, rows: int) -> bool:
        return (rows > 1) in self._steps


class Session:
    """Serves one call of `generate`. Whisper's decodes several times: once for each window and temperature."""

    def __init__(self, engine: StaticEngine) -> None:
        self._engine = engine
        self._module = engine.module
        self._cache: Any = None  # the one that `generate` made, while its steps may be compiled
        self._state: StaticState | None = None
        self._returns_cache = False

    def stand_in_for(self, model: Any) -> Any:
        @wraps(type(model).forward)  # `generate` reads the signature.
        def forward(*args: Any, **inputs: Any) -> Any:
            return self._forward(*args, **inputs)

        running = stand_in(model)
        vars(running).update(
            forward=forward,
            _prepare_cache_for_generation=self._begin,
            _reorder_cache=self._reorder,
            _has_unfinished_sequences=self._goes_on,
        )
        return running

    def _begin(self, config: Any, model_kwargs: dict[str, Any], mode: Any, *sizes: Any) -> None:
        """Makes the dynamic cache that the prompt fills, whichever kind the config names."""
        config = copy.copy(config)
        config.cache_implementation = None
        self._module._prepare_cache_for_generation(config, model_kwargs, mode, *sizes)
        self._cache = model_kwargs.get("cache") if mode in _MODES else None
        self._state = None
        self._returns_cache = bool(config.return_dict_in_generate)

    def _forward(self, *args: Any, **inputs: Any) -> Any:
        # Logits processors call the model too, with another cache or none.
        is_decoding = self._cache is not None and inputs.get("cache") is self._cache
        if not (is_decoding and self._cache.get_seq_length()):
            return self._module.forward(*args, **inputs)
        # Inference mode and its tensors would each need another graph.
        with torch.inference_mode(False), torch.no_grad():
            self._state = self._state or self._engine.static_state(inputs)
            if self._state:
                logits = self._engine.step(self._state.next_inputs(inputs))
                return CausalLMOutput(logits=logits[: self._state.real_rows])
        self._cache = None
        self._engine.note_eager_step(_OTHER_INPUTS)
        return self._module.forward(*args, **inputs)

    def _reorder(self, cache: Any, beams: Tensor) -> Any:
        if self._state:
            self._state.reorder(beams)
        else:
            cache.reorder_cache(beams)
        return cache

    def _goes_on(self, *args: Any, **kwargs: Any) -> bool:
        goes_on: bool = self._module._has_unfinished_sequences(*args, **kwargs)
        if not goes_on:
            if self._state and self._returns_cache:
                self._state.append_to(self._cache)
            self._state = None
            self._cache = None
        return goes_on
