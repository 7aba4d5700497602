"""torch.compile, with checks that compiled code is really what runs."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import output_code
from torch._inductor.async_compile import shutdown_compile_workers
from torch.autograd.profiler import profile

from bench_runner.backends.artifact_cache import name_for
from bench_runner.backends.compile.generation import CompiledForward, StaticGeneration
from bench_runner.backends.compile.switches import compile_switched_off_by
from bench_runner.backends.compile.warming import compiled_range, warm_up
from bench_runner.backends.generation import GenerationProgram, GenerationWork
from bench_runner.backends.mode import Mode
from bench_runner.backends.notes import BuildNotes
from bench_runner.backends.program import Forward, Program, Writer
from bench_runner.backends.recipe import Recipe
from bench_runner.backends.workload import Workload
from bench_runner.config.config import Config
from bench_runner.core.columns import Figures
from bench_runner.models.precision import DTYPES, with_autocast
from bench_runner.models.state import describe_structure, random_state_kept, state_kept
from bench_runner.portable.any_size import CompiledForRange, is_channels_last
from bench_runner.portable.compiling import in_cuda_graphs
from bench_runner.portable.generation import InTorch
from bench_runner.portable.switches import uncompiled_istft
from bench_runner.status import Unsupported

_RECOMPILES = 256  # Nothing compiles after the warm-up, so this only has to cover the blocks at its few shapes.


class CompileMode(Mode):
    """Compiles the whole module. The compiler runs in the first step, so `confirm` checks what it did."""

    hides_operators = True

    def __init__(self, config: Config, device_type: str) -> None:
        super().__init__(config, device_type)
        self.replays_graphs = self.spec.compile_mode is not None and device_type == "cuda"
        self._has_built = False
        self._static: StaticGeneration | None = None

    def _set_up_compiler(self) -> None:
        # Any value of TORCHDYNAMO_SUPPRESS_ERRORS turns a compiler failure into a silent eager run.
        torch._dynamo.config.suppress_errors = False
        torch.istft = uncompiled_istft()
        _count_skipped_partitions()
        if not self._has_built:  # Its programs count together.
            counters.clear()
        self._has_built = True

    def build(self, module: nn.Module, workload: Workload) -> Program:
        self._set_up_compiler()
        for_range = not workload.shapes.is_fixed
        notes = BuildNotes(self.config)
        forward = with_autocast(self.compile(module, notes, for_range), self.config.precision, self.device_type)
        code = [self.compile_code(for_range), *self.autocast_code()]
        # Elsewhere a step makes several calls, whose outputs must all stay, so the benchmark marks where it begins.
        if self.replays_graphs and workload.is_whole_step:
            forward = in_cuda_graphs(forward)
            if not module.training:  # An exported training step marks its own beginning.
                code.append("model = compiling.in_cuda_graphs(model)")
        if not for_range:
            return CompiledProgram(self.config, forward, notes, code)
        return self._build_for_range(module, workload, CompiledProgram(self.config, forward, notes, code))

    def build_generation(self, model: Any, work: GenerationWork) -> GenerationProgram:
        self._set_up_compiler()
        autocast = DTYPES[self.config.precision.autocast] if self.config.precision.autocast else None
        has_many_sizes = work.word_error is not None
        if work.has_static_cache and not self.changes_module:
            options = {"autocast": autocast, "replays_graphs": self.replays_graphs, "mode": self.spec.compile_mode}
            try:
                self._static = StaticGeneration(self.config, model, work, options, _switches())
                return self._static
            except Unsupported:
                if has_many_sizes:
                    raise
                counters.clear()
        if has_many_sizes:
            raise Unsupported(
                "Free decoding would compile anew for its calls' sizes, except with optimize=compile and a cache."
            )
        has_dynamic_cache = not work.has_static_cache and model.generation_config.use_cache is not False
        if self.replays_graphs and (has_dynamic_cache or self.changes_module):
            raise Unsupported("CUDA graphs need the whole model and suite.generate.cache=static.")
        notes = BuildNotes(self.config)
        if self.changes_module:
            self.compile(model, notes, for_range=False)
            return GenerationProgram(self.config, InTorch(model, autocast), notes)
        forward = self.compile(model, notes, for_range=False)
        return GenerationProgram(self.config, CompiledForward(model, autocast, forward, self.replays_graphs), notes)

    def _build_for_range(self, module: nn.Module, workload: Workload, compiled: "CompiledProgram") -> Program:
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _RECOMPILES)
        shapes = compiled_range(workload)
        channels_last = [
            any(map(is_channels_last, x)) for x in zip(*(call.tensors for call in workload.calls), strict=True)
        ]
        forward = CompiledForRange(compiled.forward, shapes, channels_last)
        setting = self.config.setting.model_dump(mode="json")
        calls = [call.shapes for call in workload.calls]
        name = name_for(self.context.code_name, describe_structure(module), setting, calls)
        with state_kept(module), random_state_kept():
            compiling = warm_up(forward, workload, self.context.measurement_cache, f"warm-up-{name}")
        arguments = f"shapes.{shapes!r}, {channels_last}, warm_up={[call.shapes for call in compiling]}"
        code = [*compiled.code, f"model = any_size.CompiledForRange(model, {arguments})"]
        program = CompiledProgram(self.config, forward, compiled.notes, code)
        program.shapes = shapes
        return program

    def takes_call(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        return True

    def compile(self, module: nn.Module, notes: BuildNotes, for_range: bool) -> Forward:
        """For a range, the axes that are marked are dynamic and no others."""
        return torch.compile(module, mode=self.spec.compile_mode, dynamic=False if for_range else None)

    def compile_code(self, for_range: bool) -> str:
        """Returns the line of an export that does what `compile` does."""
        return f"model = torch.compile(model, mode={self.spec.compile_mode!r}, dynamic=False)"

    def confirm(self, step: Callable[[], None]) -> None:
        shutdown_compile_workers()  # It waits for them. They may still be starting, on the cores about to be timed.
        if not counters["stats"]["unique_graphs"]:
            switches = compile_switched_off_by()
            cause = f"{switches[0]}=1 turns it off" if switches else "it found no graph in the model"
            raise Unsupported(f"torch.compile compiled nothing: {cause}.")
        skips = counters["inductor"]["cudagraph_skips"]
        if self.config.optimize.compile_mode == "reduce-overhead" and skips >= counters["stats"]["unique_graphs"]:
            raise Unsupported("Every CUDA graph was skipped, so this is optimize=compile again. The log says why.")
        if self._has_eager_steps() and not _runs_compiled_code(step):
            raise Unsupported("No compiled graph takes the decoding steps of these calls, so they ran eagerly.")
        if _hit_recompile_limit() and not _runs_compiled_code(step):
            raise Unsupported("torch.compile reached its recompile limit, and the model went on eagerly.")

    def _has_eager_steps(self) -> bool:
        return bool(self._static and self._static.engine.eager_steps)

    def counters(self) -> dict[str, int]:
        return {"recompiles": counters["stats"]["unique_graphs"]}

    def figures(self) -> Figures:
        return {
            "compiled_graphs": counters["stats"]["unique_graphs"],
            "graph_breaks": sum(counters["graph_break"].values()),
            "recompile_limit_hit": _hit_recompile_limit() or self._has_eager_steps(),
            "cuda_graph_skips": counters["inductor"]["cudagraph_skips"] if self.replays_graphs else None,
        }


class CompiledProgram(Program):
    """A compiled module. An export holds only `code`, and compiles again when it is loaded."""

    def __init__(self, config: Config, forward: Forward, notes: BuildNotes, code: Sequence[str]) -> None:
        super().__init__(config, forward, notes)
        self.code = code

    def hand_over(self, folder: Path, write: Writer) -> Recipe:
        return Recipe(self.code, _switches(), takes_module=True, compiles_on_load=True)


def _switches() -> list[str]:
    """Returns the contexts that an export compiles and runs in."""
    switches = [
        "switches.eager_istft()",
        f'switches.attribute(torch._dynamo.config, "recompile_limit", {_RECOMPILES})',
        'switches.attribute(torch._dynamo.config, "suppress_errors", False)',
    ]
    if torch._inductor.config.freezing:
        switches.append('switches.attribute(torch._inductor.config, "freezing", True)')
    return switches


@cache
def _count_skipped_partitions() -> None:
    """Has Inductor count the CUDA graphs that it gives up on. With `graph_partition` it does not by itself."""
    post_compile = output_code.cudagraph_partition_post_compile

    def counting(inputs: Any, graph: Any, uses_cuda_graphs: Any, *others: Any) -> None:
        before = counters["inductor"]["cudagraph_skips"]
        post_compile(inputs, graph, uses_cuda_graphs, *others)
        if not uses_cuda_graphs:
            counters["inductor"]["cudagraph_skips"] = before + 1

    setattr(output_code, post_compile.__name__, counting)


def _hit_recompile_limit() -> bool:
    reasons = " ".join(counters["unimplemented"]).lower().replace("_", " ")
    return "recompile limit" in reasons or "cache size limit" in reasons


def _runs_compiled_code(step: Callable[[], None]) -> bool:
    with profile(use_kineto=True) as profiler:
        step()
    assert profiler.kineto_results is not None
    return any("Call CompiledFxGraph" in event.name() for event in profiler.kineto_results.events())
