"""The fast path under `run.py`. It also takes the calls of a script that has forgotten `no_grad()` or `eval()`."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench_runner.portable.arguments import tensors_within
from bench_runner.portable.exported_module import CallStyle, ExportedModule, Recognised
from bench_runner.portable.fast_forward import FastForward
from bench_runner.portable.fast_path import WANTS_GRADIENTS, FastPath, GuardedPath, RunnerLoader
from bench_runner.portable.outermost import ModuleCall
from bench_runner.portable.outputs import map_tensors
from bench_runner.portable.script_run import Script
from bench_runner.status import NotFast

Recompute = Callable[[Sequence[Tensor]], list[Tensor]]  # from the inputs and the weights to the outputs


class ScriptForward(FastForward):
    """Leaves its reasons to the run's last line, and lets the run know of each call."""

    __slots__ = ("_script",)

    def __init__(self, path: GuardedPath[Any], script: Script) -> None:
        self._script = script
        super().__init__(path)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return FastForward.__call__(self, *args, **kwargs)
        proceed = partial(FastForward.__call__, self, *args, **kwargs)
        return self._script.make_call(ModuleCall(self.module, self.method, args, kwargs, proceed))

    def _warn(self, reason: str) -> None:
        pass


class ScriptPath(FastPath):
    """Gives outputs whose backward pass runs the user's own code, until the script shows that it uses gradients."""

    takes_training_mode = True

    def __init__(
        self, exported: ExportedModule, recognised: Recognised, load_runner: RunnerLoader, script: Script
    ) -> None:
        super().__init__(exported, recognised, load_runner)
        self._script = script
        self._has_run_backward = False

    def _with_gradients(self, inputs: Sequence[Tensor], autocast: torch.dtype | None) -> Any:
        if self._script.has_optimizer or self._has_run_backward or any(x.requires_grad and x.is_leaf for x in inputs):
            raise NotFast("The script uses the call's gradients")
        self._monitor.converter()  # which raises if the module has changed
        weights = self._monitor.weights()
        if self.runner.changes_inputs or any(x.is_inference() for x in (*inputs, *weights)):
            raise NotFast(WANTS_GRADIENTS)
        style = CallStyle(
            autocast,
            dtypes=tuple(x.dtype for x in inputs),
            gradients=tuple(x.requires_grad for x in (*inputs, *weights)),
        )
        convert, wanted = self._in_style(style)
        output = convert(self._program_output(inputs))
        tensors = tensors_within(output)
        if not any(wanted):
            return output
        if len(tensors) != len(wanted):
            raise NotFast(WANTS_GRADIENTS)
        places = [place for place, is_wanted in enumerate(wanted) if is_wanted]
        recompute = partial(self._recompute, weights, places, autocast)
        copies = [x.clone() for x in inputs]  # The script may fill its own anew.
        attach: Callable[..., Sequence[Tensor]] = _Recomputed.apply
        attached = attach(recompute, [tensors[place] for place in places], *copies, *weights)
        for place, x in zip(places, attached, strict=True):
            tensors[place] = x
        remaining = iter(tensors)
        return map_tensors(lambda _: next(remaining), output)

    def _recompute(
        self, weights: Sequence[Tensor], places: Sequence[int], autocast: torch.dtype | None, sources: Sequence[Tensor]
    ) -> list[Tensor]:
        """Returns the outputs at those places, by the user's own code. `sources` stand for the inputs and weights."""
        self._has_run_backward = True
        count = len(sources) - len(weights)
        stand_ins = dict(zip(map(id, weights), sources[count:], strict=True))
        args, kwargs = self._exported.probe.form.filled(sources[:count])
        context = torch.autocast(self._device_type, autocast) if autocast else nullcontext()
        with self._exported.users_code(self.module, stand_ins) as function, context:
            tensors = tensors_within(function(*args, **kwargs))
        return [tensors[place] for place in places]


class _Recomputed(torch.autograd.Function):
    """Attaches outputs that were computed elsewhere to the tensors that they came from."""

    @staticmethod
    def forward(ctx: Any, recompute: Recompute, outputs: Sequence[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.recompute = recompute
        ctx.save_for_backward(*sources)
        ctx.set_materialize_grads(False)
        return tuple(x.detach() for x in outputs)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        with torch.enable_grad():
            # Views, so that this pass stops at them, and runs no hook that the script has put on a weight.
            sources = [x.view_as(x) for x in ctx.saved_tensors]
            outputs = ctx.recompute(sources)
        pairs = zip(outputs, output_gradients, strict=True)
        used = [(x, gradient) for x, gradient in pairs if gradient is not None and x.requires_grad]
        if not used:
            return (None,) * (2 + len(sources))
        gradients = torch.autograd.grad(
            outputs=[x for x, _ in used],
            inputs=[x for x in sources if x.requires_grad],
            grad_outputs=[gradient for _, gradient in used],
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )
        remaining = iter(gradients)
        return None, None, *(next(remaining) if x.requires_grad else None for x in sources)
