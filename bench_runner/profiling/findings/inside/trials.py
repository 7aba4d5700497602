"""Measures what a fix would save, by timing a call with and without it. This runs only in a forked copy."""

import contextlib
import functools
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bench_runner.profiling.findings.inside import padding
from bench_runner.profiling.findings.inside.arguments import map_tensors, named_tensors, tensors
from bench_runner.profiling.findings.inside.example import Example, Inputs
from bench_runner.profiling.findings.observed import Saving, Site

Outcome = dict[str, Any]  # fields of `Trials`

_LEAST_ROUNDS = 3
_MOST_ROUNDS = 9
ENOUGH_S = 0.3  # for one comparison, once it has its least rounds
_SHORTEST_BLOCK_S = 0.004
_LONG_CALL_S = 0.03
_UNDISTURBED = 0.8  # the part of its threads' time that a process gets on cores of its own


@dataclass(frozen=True)
class Variant:
    run: Callable[[], object]
    prepare: Callable[[], object] | None = None
    items: int = 1


def compare(before: Variant, after: Variant, in_script_s: float = math.inf) -> Saving:
    """Returns the part of the time for an item that `after` saves.

    `in_script_s` is what `before` took in the script. It may be slower here, where memory is mapped anew.
    """
    repeats = [math.ceil(_SHORTEST_BLOCK_S / _time_s(variant, 1)) for variant in (before, after)]
    began_s = time.perf_counter()
    savings: list[float] = []
    while len(savings) < _MOST_ROUNDS:
        before_s = min(_time_s(before, repeats[0]), in_script_s)
        after_s = _time_s(after, repeats[1]) / after.items
        savings.append(1 - after_s / before_s)
        if len(savings) >= _LEAST_ROUNDS and time.perf_counter() - began_s > ENOUGH_S:
            break
    # One round in five may have been disturbed.
    return Saving(median=statistics.median(savings), least=sorted(savings)[len(savings) // 5])


def _time_s(variant: Variant, repeats: int) -> float:
    if variant.prepare is not None:
        variant.prepare()
    began_s = time.perf_counter()
    for _ in range(repeats):
        variant.run()
    return (time.perf_counter() - began_s) / repeats


def batch_size_to_try(call_s: float) -> int:
    if call_s < _LONG_CALL_S:
        return 16
    return 8


class Replay:
    """Makes an example's call again. Each `try_` method is one trial."""

    def __init__(self, example: Example, module: nn.Module, modes: list[bool], site: Site) -> None:
        self._example = example
        self._is_trained = site.is_trained
        self._modes = list(zip(module.modules(), modes, strict=False))
        # A copy cannot talk to the other ranks.
        while isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            module = module.module
        self._module = module
        self._threads = site.threads

    def run(self, trials: list[Callable[["Replay"], Outcome]]) -> Iterator[Outcome]:
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
            torch.compiler.set_stance("force_eager")  # A changed call would be compiled again.
        with self._example.modes():
            self._restore_modes()
            self._forward(self._example.inputs)
            if self._is_trained:
                try:
                    self._step(self._example.inputs)
                except RuntimeError:  # Autograd refuses to run after a fork, on a machine with a GPU.
                    self._is_trained = False
            for trial in trials:
                self._restore_modes()
                torch.set_num_threads(self._threads)
                with contextlib.suppress(Exception):
                    yield trial(self)

    def try_no_grad(self) -> Outcome:
        run = functools.partial(self._forward, self._example.inputs)
        without_gradients = torch.no_grad()(run)
        try:
            without_gradients()
        except Exception:
            return {"needs_gradients": True}
        saving = compare(Variant(run), Variant(without_gradients), self._example.duration_s)
        return {"no_grad": asdict(saving), "activation_bytes": self._activation_bytes()}

    def try_eval_mode(self) -> Outcome:
        in_training_mode = self._seeded_results()
        self._module.eval()
        if _are_same(in_training_mode, self._seeded_results()):
            return {"differs_in_eval_mode": False}
        run = functools.partial(self._forward, self._example.inputs)
        saving = compare(Variant(run, self._restore_modes), Variant(run, self._module.eval), self._example.duration_s)
        return {"differs_in_eval_mode": True, "eval_mode": asdict(saving)}

    def try_batch(self) -> Outcome:
        """Stacks copies of the item, which is what batches of similar lengths cost."""
        size = batch_size_to_try(self._example.duration_s)
        self._module.eval()
        single = self._seeded_results()
        keeps_state = not _are_same(single, self._seeded_results())
        if keeps_state or not single:
            return {"can_batch": False}
        for stack in _ways_to_stack(tensors(self._example.inputs)[0], size):
            batch = self._example.changed(stack)
            try:
                results = tensors(self._forward(batch))
            except Exception:
                continue
            if any(many.numel() == size * few.numel() for many, few in zip(results, single, strict=False)):
                self._restore_modes()
                saving = self._saving_with(batch, items=size)
                return {"can_batch": True, "batch_size": size, "batched": asdict(saving)}
        return {"can_batch": False}

    def try_without_padding(self, fraction: float) -> Outcome:
        readings = padding.readings(list(named_tensors(self._example.inputs))).values()
        reading = min(readings, key=lambda rows: float(rows.lengths.float().mean()) / rows.padded_length)
        length = max(1, round(reading.padded_length * (1 - fraction)))
        unpadded = self._example.changed(lambda tensor: padding.without_padding(tensor, reading, length))
        try:
            self._forward(unpadded)
        except Exception:
            return {"can_unpad": False}
        saving = self._saving_with(unpadded)
        return {"can_unpad": True, "unpadded": asdict(saving)}

    def try_threads(self, threads: int, needs_free_cores: bool) -> Outcome:
        run = functools.partial(self._step, self._example.inputs)
        as_set = Variant(run, functools.partial(torch.set_num_threads, self._threads))
        fewer = Variant(run, functools.partial(torch.set_num_threads, threads))
        if needs_free_cores and not self._has_its_cores(as_set):
            return {}
        saving = compare(as_set, fewer)
        if needs_free_cores and not self._has_its_cores(as_set):
            return {}
        return {"threads": threads, "fewer_threads": asdict(saving)}

    def try_threads_against_script(self, threads: int) -> Outcome:
        """Compares with the script's own call, which had to compete with its workers and ranks. They now wait."""
        torch.set_num_threads(threads)
        variant = Variant(functools.partial(self._forward, self._example.inputs))
        times_s = [_time_s(variant, 1) for _ in range(1 + _LEAST_ROUNDS)][1:]
        savings = [1 - time_s / self._example.duration_s for time_s in times_s]
        saving = Saving(median=statistics.median(savings), least=min(savings))
        return {"threads": threads, "fewer_threads": asdict(saving)}

    def try_no_anomaly_detection(self) -> Outcome:
        run = functools.partial(self._step, self._example.inputs)
        on = Variant(run, functools.partial(torch.set_anomaly_enabled, True))
        off = Variant(run, functools.partial(torch.set_anomaly_enabled, False))
        return {"no_anomaly_detection": asdict(compare(on, off))}

    def _activation_bytes(self) -> int:
        kept: dict[int, Tensor] = {}

        def keep(tensor: Tensor) -> Tensor:
            if tensor.layout is torch.strided:
                kept[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            self._forward(self._example.inputs)
        for tensor in (*self._module.parameters(), *self._module.buffers()):
            kept.pop(tensor.untyped_storage().data_ptr(), None)
        return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())

    def _has_its_cores(self, variant: Variant) -> bool:
        """Returns False if other programs use the cores, which slows any threads. OpenMP's threads spin when idle."""
        cpu_s = time.process_time()
        repeats = math.ceil(_LONG_CALL_S / self._example.duration_s)
        wall_s = _time_s(variant, repeats) * repeats
        return time.process_time() - cpu_s >= _UNDISTURBED * self._threads * wall_s

    def _saving_with(self, inputs: Inputs, items: int = 1) -> Saving:
        before = Variant(functools.partial(self._step, self._example.inputs))
        after = Variant(functools.partial(self._step, inputs), items=items)
        if self._is_trained:
            return compare(before, after)
        return compare(before, after, self._example.duration_s)

    def _restore_modes(self) -> None:
        for layer, is_training in self._modes:
            layer.training = is_training

    def _seeded_results(self) -> list[Tensor]:
        torch.default_generator.manual_seed(0)
        return [result.detach().clone() for result in tensors(self._forward(self._example.changed(torch.clone)))]

    def _forward(self, inputs: Inputs) -> object:
        args, kwargs = map_tensors(lambda tensor: tensor, inputs)  # A module may add to a dict that it is given.
        if self._example.method == "forward":
            return self._module(*args, **kwargs)
        return getattr(self._module, self._example.method)(*args, **kwargs)

    def _step(self, inputs: Inputs) -> None:
        """Makes the call, and its backward pass if the script does."""
        results = self._forward(inputs)
        if not self._is_trained:
            return
        sums = [result.float().sum() for result in tensors(results) if result.requires_grad]
        parameters = [parameter for parameter in self._module.parameters() if parameter.requires_grad]
        torch.autograd.grad(torch.stack(sums).sum(), parameters, allow_unused=True)


def _ways_to_stack(first: Tensor, size: int) -> Iterator[Callable[[Tensor], Tensor]]:
    def repeat(dim: int, tensor: Tensor) -> Tensor:
        if tensor.dim() > dim and tensor.shape[dim] == 1:
            return torch.cat([tensor] * size, dim)
        return tensor

    for dim in (0, 1):
        if first.dim() > dim and first.shape[dim] == 1:
            yield functools.partial(repeat, dim)
    yield lambda tensor: torch.stack([tensor] * size)


def _are_same(first: list[Tensor], second: list[Tensor]) -> bool:
    if [tensor.shape for tensor in first] != [tensor.shape for tensor in second]:
        return False
    pairs = zip(first, second, strict=True)
    # Eval mode may pick other kernels, which round otherwise.
    return all(torch.allclose(left, right, rtol=1e-3, atol=1e-4, equal_nan=True) for left, right in pairs)
