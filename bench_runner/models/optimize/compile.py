"""torch.compile, with checks that compiled code is really what runs."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.utils import counters
from torch.autograd.profiler import profile

from bench_runner.models.optimize import eager
from bench_runner.models.precision import with_autocast
from bench_runner.status import Unsupported

_OFF_SWITCHES = ("TORCH_COMPILE_DISABLE", "TORCHDYNAMO_DISABLE")


class Mode(eager.Mode):
    settling_steps = 3

    def wrap(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> Callable[..., Any]:
        # Any value of TORCHDYNAMO_SUPPRESS_ERRORS turns a compiler failure into a silent eager run.
        torch._dynamo.config.suppress_errors = False
        counters.clear()
        return with_autocast(torch.compile(module), self.config.precision, self.device_type)

    def confirm(self, step: Callable[[], None]) -> None:
        if not counters["stats"]["unique_graphs"]:
            switch = next((name for name in _OFF_SWITCHES if os.environ.get(name) == "1"), None)
            cause = f"{switch}=1 turns it off" if switch else "it found no graph in the model"
            raise Unsupported(f"torch.compile compiled nothing: {cause}.")
        if _hit_recompile_limit() and not _runs_compiled_code(step):
            raise Unsupported("torch.compile reached its recompile limit, and the model went on eagerly.")

    def counters(self) -> dict[str, int]:
        return {"recompiles": counters["stats"]["unique_graphs"]}

    def figures(self) -> dict[str, Any]:
        return {
            "graph_breaks": sum(counters["graph_break"].values()),
            "recompile_limit_hit": _hit_recompile_limit(),
        }


def _hit_recompile_limit() -> bool:
    reasons = " ".join(counters["unimplemented"]).lower().replace("_", " ")
    return "recompile limit" in reasons or "cache size limit" in reasons


def _runs_compiled_code(step: Callable[[], None]) -> bool:
    with profile(use_kineto=True) as profiler:
        step()
    assert profiler.kineto_results is not None
    return any(event.name().startswith("Torch-Compiled Region") for event in profiler.kineto_results.events())
