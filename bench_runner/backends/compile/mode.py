"""torch.compile, with checks that compiled code is really what runs."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.utils import counters
from torch._inductor import output_code
from torch._inductor.async_compile import shutdown_compile_workers
from torch.autograd.profiler import profile

from bench_runner.backends.compile.switches import compile_switched_off_by
from bench_runner.backends.mode import Mode
from bench_runner.backends.recipe import Recipe
from bench_runner.core.columns import Figures
from bench_runner.models.precision import with_autocast
from bench_runner.portable.compiling import in_cuda_graphs
from bench_runner.portable.switches import uncompiled_istft
from bench_runner.status import Unsupported

_RECOMPILES = 256  # An export never compiles for another shape, so this only has to cover its blocks.


class CompileMode(Mode):
    hides_operators = True

    def wrap(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> Callable[..., Any]:
        # Any value of TORCHDYNAMO_SUPPRESS_ERRORS turns a compiler failure into a silent eager run.
        torch._dynamo.config.suppress_errors = False
        mode, self._is_training = self.config.optimize.compile_mode, module.training
        torch.istft = uncompiled_istft()
        _count_skipped_partitions()
        counters.clear()
        forward = with_autocast(self.compile(module, mode), self.config.precision, self.device_type)
        self.replays_graphs = mode is not None and self.device_type == "cuda"
        # Elsewhere a step makes several calls, whose outputs must all stay, so the benchmark marks where it begins.
        self._marks_steps = self.replays_graphs and self.is_whole_step
        return in_cuda_graphs(forward) if self._marks_steps else forward

    def takes_call(self, module: nn.Module, given: Sequence[Any], named: Mapping[str, Any]) -> bool:
        return True

    def compile(self, module: nn.Module, mode: str | None) -> Callable[..., Any]:
        return torch.compile(module, mode=mode)

    def compile_code(self, mode: str | None) -> str:
        return f"model = torch.compile(model, mode={mode!r}, dynamic=False)"

    def hand_over(self, folder: Path) -> Recipe:
        code = [self.compile_code(self.spec.compile_mode), *self.autocast_code()]
        switches = [
            "switches.eager_istft()",
            f'switches.attribute(torch._dynamo.config, "recompile_limit", {_RECOMPILES})',
            'switches.attribute(torch._dynamo.config, "suppress_errors", False)',
            *['switches.attribute(torch._inductor.config, "freezing", True)'] * torch._inductor.config.freezing,
        ]
        code += ["model = compiling.in_cuda_graphs(model)"] * (self._marks_steps and not self._is_training)
        return Recipe(code, switches, takes_module=True, compiles_on_load=True)

    def confirm(self, step: Callable[[], None]) -> None:
        shutdown_compile_workers()  # It waits for them. They may still be starting, on the cores about to be timed.
        if not counters["stats"]["unique_graphs"]:
            switches = compile_switched_off_by()
            cause = f"{switches[0]}=1 turns it off" if switches else "it found no graph in the model"
            raise Unsupported(f"torch.compile compiled nothing: {cause}.")
        skips = counters["inductor"]["cudagraph_skips"]
        if self.config.optimize.compile_mode == "reduce-overhead" and skips >= counters["stats"]["unique_graphs"]:
            raise Unsupported("Every CUDA graph was skipped, so this is optimize=compile again. The log says why.")
        if _hit_recompile_limit() and not _runs_compiled_code(step):
            raise Unsupported("torch.compile reached its recompile limit, and the model went on eagerly.")

    def counters(self) -> dict[str, int]:
        return {"recompiles": counters["stats"]["unique_graphs"]}

    def figures(self) -> Figures:
        return {
            "compiled_graphs": counters["stats"]["unique_graphs"],
            "graph_breaks": sum(counters["graph_break"].values()),
            "recompile_limit_hit": _hit_recompile_limit(),
            "cuda_graph_skips": counters["inductor"]["cudagraph_skips"] if self.replays_graphs else None,
        }


@cache
def _count_skipped_partitions() -> None:
    """With `graph_partition`, Inductor gives up on a graph's CUDA graphs without counting that."""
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
