"""Builds the engines of `generate` under torch.compile."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.exc import Unsupported as GraphBreak
from torch._dynamo.exc import UserError

from bench_runner.backends.compile.switches import compile_switched_off_by
from bench_runner.backends.generation import GenerationProgram, GenerationWork
from bench_runner.backends.program import Forward, Writer
from bench_runner.backends.recipe import Recipe
from bench_runner.config.config import Config
from bench_runner.models.state import random_state_kept
from bench_runner.portable.compiling import begin_step
from bench_runner.portable.generation import InTorch, stand_in
from bench_runner.status import NotFast, Unsupported

_WARM_UP_TOKENS = 8


class CompiledForward(InTorch):
    """Runs the whole `forward` compiled, on whichever cache `generate` makes. It suits calls of one size."""

    def __init__(self, module: Any, autocast: torch.dtype | None, forward: Forward, replays_graphs: bool) -> None:
        super().__init__(module, autocast)
        self._compiled = forward
        self._replays_graphs = replays_graphs

    @contextmanager
    def running(self, model: Any) -> Iterator[Any]:
        is_prompt = True

        @wraps(type(model).forward)  # `generate` reads the signature.
        def forward(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_prompt
            if self._replays_graphs:
                if is_prompt:  # It makes the cache, which must not lie in a graph's memory.
                    is_prompt = False
                    return self.module.forward(*args, **kwargs)
                begin_step()
            return self._compiled(*args, **kwargs)

        with super().running(model) as running:
            compiled = stand_in(running)
            compiled.forward = forward
            yield compiled


class StaticGeneration(GenerationProgram):
    """A `StaticEngine` that is warmed up for the work's calls. An export compiles again when it is loaded."""

    engine: Any

    def __init__(
        self,
        config: Config,
        model: Any,
        work: GenerationWork,
        options: dict[str, Any],
        switches: Sequence[str],
    ) -> None:
        """`options` are the engine's. Raises Unsupported for a model or calls that it cannot take."""
        if compile_switched_off_by():
            raise Unsupported(f"torch.compile compiled nothing: {compile_switched_off_by()[0]}=1 turns it off.")
        _check_model(model)
        from bench_runner.backends.compile.in_compile import StaticEngine

        super().__init__(config, StaticEngine(model, **options))
        self._options = options
        self._switches = switches
        try:
            self._warm_ups = _warm_ups(model, work)
            with random_state_kept():
                self._warm_up(model, work)
        except NotFast as refusal:
            raise Unsupported(f"optimize={config.optimize.mode} takes none of these calls. {refusal}.") from None
        except (GraphBreak, UserError) as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise Unsupported(f"{type(model).__name__}'s decoding step is not one graph: {cause}.") from error
        if self.engine.eager_steps:
            raise Unsupported(f"{type(model).__name__}'s decoding step needs more than a static cache holds.")

    def _warm_up(self, model: Any, work: GenerationWork) -> None:
        for shape in self._warm_ups:
            self.engine.warm_up(model.main_input_name, shape)
        if self._options["replays_graphs"]:  # Each length of the cache has a recording of its own.
            for call in work.calls:
                self.engine.generate(model, *call)

    def hand_over(self, folder: Path, write: Writer) -> Recipe:
        options = ", ".join(f"{name}={value!r}" for name, value in self._options.items())
        name = self.engine.module.main_input_name
        code = [f"model = in_compile.StaticEngine(model, {options})"]
        code += [f"model.warm_up({name!r}, {shape})" for shape in self._warm_ups]
        return Recipe(
            code,
            self._switches,
            takes_module=True,
            compiles_on_load=True,
            least=["transformers"],
            runs_side_by_side=True,
        )


def _check_model(model: Any) -> None:
    name = type(model).__name__
    if not getattr(model, "_can_compile_fullgraph", False):
        raise Unsupported(f"transformers has no static cache for {name}.")
    if "cache" not in inspect.signature(model.forward).parameters:
        raise Unsupported(f"{name}.forward takes no `cache`. A later release of transformers may have that.")


def _warm_ups(model: Any, work: GenerationWork) -> list[list[int]]:
    """Returns the shapes of the synthetic inputs to compile on: at most one with a single row, and one with more."""
    from bench_runner.backends.compile.in_compile_options import check_call, rows_of, source_of

    shapes: dict[bool, list[int]] = {}
    for call in work.calls:
        check_call(model, *call)
        rows = rows_of(model, *call)
        item = list(source_of(*call).shape[1:])
        if model.config.model_type == "whisper":
            item[-1] = 2 * model.config.max_source_positions
        elif model.main_input_name == "input_ids":
            item = [min(item[0], _WARM_UP_TOKENS)]
        shapes.setdefault(rows == 1, [rows, *item])
    return list(shapes.values())
