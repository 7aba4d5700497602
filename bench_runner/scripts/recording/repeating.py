"""Proves that a loaded module computes as it did in its script."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from bench_runner.models.precision import DTYPES
from bench_runner.models.sources.script.calls import Tensors
from bench_runner.models.sources.script.loading import load_saved, remove_users_hooks
from bench_runner.models.state import seed_everything, state_kept
from bench_runner.portable import switches
from bench_runner.portable.outputs import map_tensors
from bench_runner.scripts.generated import tokens_of
from bench_runner.scripts.recording.batch_axes import Axes, find_batch_axes
from bench_runner.scripts.recording.candidate import FIRST_CALL, MODULE, Candidate
from bench_runner.scripts.recording.first_call import FirstCall, are_close, excerpt_of

_FP32_TOLERANCE = 1e-3
_ROUGH_TOLERANCE = 3e-2  # of 16 bits and TF32
_DEFAULT_THREADS = torch.get_num_threads()
_FURTHER_DRAWS = 4  # One call may happen to drop no layer.


class Unsuitable(Exception):
    """The module cannot be measured. The message is a clause that follows its name."""


class Repeater:
    """Repeats the script's first call on the loaded module, in the script's setting."""

    def __init__(self, candidate: Candidate, options: dict[str, Any] | None = None) -> None:
        """`options` are those of the first call, if it is one of `generate`."""
        assert candidate.folder is not None and candidate.setting is not None
        self._file = Path(candidate.folder, MODULE)
        self.saved = load_saved(self._file)
        self.returns_loss = False
        self._first: FirstCall = torch.load(Path(candidate.folder, FIRST_CALL), weights_only=False)
        self._setting = candidate.setting
        self._device_type = torch.device(self._setting.device).type
        self._options = options
        self._is_trained = candidate.has_backward
        self._output: Any = None
        self._is_random = False
        is_rough = self._setting.autocast or self._setting.weights != "fp32" or self._device_type == "cuda"
        self._tolerance = _ROUGH_TOLERANCE if is_rough else _FP32_TOLERANCE
        if options is not None:  # Tokens are equal or not, and another order of sums may tip one.
            self._tolerance = 0.0
            torch.set_num_threads(self._setting.threads or _DEFAULT_THREADS)

    def prove(self) -> bool:
        """Raises unless the module computes as in the script. Returns whether it needs its own hooks for that."""
        module = self.saved.module
        if self._is_trained and not any(weight.requires_grad for weight in module.parameters()):
            raise Unsuitable("is not trained, but the script takes gradients through it, which no benchmark does")
        has_hooks = remove_users_hooks(module)
        is_same = False
        with suppress(Exception) if has_hooks else nullcontext():  # A hook may prepare the input.
            is_same = self._repeats_script()
        keeps_hooks = has_hooks and not is_same
        if keeps_hooks:
            self.saved = load_saved(self._file)
            is_same = self._repeats_script()
        if not is_same and self._options is not None:
            raise Unsuitable(
                "gives other tokens outside the script. The script may have patched a library, or one of its "
                "callbacks reads a variable that changes from call to call. Keep such a value in the callback's object"
            )
        if not is_same:
            raise Unsuitable(
                "computes something else outside the script, which may have patched a library. Use model=custom"
            )
        self._go_to_eval_mode()
        return keeps_hooks

    def _repeats_script(self) -> bool:
        self._output = self._run_first()
        self.returns_loss = _is_loss(self._output)
        if self._setting.compiled and self._is_random:  # Compiled code draws other numbers.
            return True
        return _are_alike(self._first.output, excerpt_of(self._output), self._tolerance)

    def _go_to_eval_mode(self) -> None:
        module = self.saved.module
        if not any(layer.training for layer in module.modules()):
            return
        outputs_as_called = [excerpt_of(self._output)]
        seeds = range(_FURTHER_DRAWS if self._is_random and not self._is_trained else 0)
        outputs_as_called += map(self._excerpt_with_seed, seeds)
        module.eval()
        self._output = self._run_first()
        if self._is_trained:
            return
        outputs = chain([excerpt_of(self._output)], map(self._excerpt_with_seed, seeds))
        pairs = zip(outputs_as_called, outputs, strict=True)
        if not all(_are_alike(as_called, output, self._tolerance / 10) for as_called, output in pairs):
            raise Unsuitable(
                "is called in training mode, where dropout or batch statistics change its result, and is not trained. "
                "Call its .eval() first"
            )

    def _excerpt_with_seed(self, seed: int) -> list[torch.Tensor]:
        seed_everything(seed)
        return excerpt_of(self._run(self._first.tensors))

    def batch_axes(self, calls: list[Tensors]) -> Axes | None:
        if self._options is not None:  # A vector, such as Whisper's prompt_ids, is for all items.
            return [0 if x.dim() > 1 else None for x in self._first.tensors]
        tolerance = None if self._is_random else self._tolerance
        return find_batch_axes(self._run, self._first.tensors, self._output, calls, tolerance)

    def _run_first(self) -> Any:
        before = self._first.random_state
        before.restore()
        output = self._run(self._first.tensors)
        self._is_random = before.has_advanced()
        return output

    def _run(self, tensors: Tensors) -> Any:
        setting = self._setting
        args, kwargs = self.saved.form.filled([x.to(self._device_type, copy=True) for x in tensors])
        dtype = DTYPES[setting.autocast or "bf16"]
        with (
            state_kept(self.saved.module),
            torch.set_grad_enabled(self._is_trained),
            switches.tf32(self._device_type, setting.tf32),
            torch.autocast(self._device_type, dtype, enabled=setting.autocast is not None),
        ):
            module: Any = self.saved.module
            if self._options is not None:
                return tokens_of(module.generate(*args, **kwargs, **self._options))
            return map_tensors(torch.Tensor.detach, module(*args, **kwargs))


def _are_alike(expected: Tensors, actual: Tensors, tolerance: float) -> bool:
    if len(expected) != len(actual):
        return False
    return all(are_close(first, second, tolerance) for first, second in zip(expected, actual, strict=True))


def _is_loss(output: Any) -> bool:
    if isinstance(output, Mapping):
        output = output.get("loss")
    return isinstance(output, torch.Tensor) and not output.dim()
