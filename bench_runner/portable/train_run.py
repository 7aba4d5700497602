"""Applies a setting to a running script's training. Calls without gradients, such as validation's, stay as they are."""

import functools
import os
import shutil
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace as changed
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from bench_runner.portable import train_calls
from bench_runner.portable.allocator import keep_freed_memory
from bench_runner.portable.cores import usable_cores
from bench_runner.portable.outermost import Handler, ModuleCall, intercept
from bench_runner.portable.script_report import tell
from bench_runner.portable.train_calls import TrainedModule
from bench_runner.portable.train_loaders import TunedLoaders
from bench_runner.portable.train_setting import TrainSetting, TrainTarget
from bench_runner.portable.train_updates import LossScale, OptimizerKernel
from bench_runner.portable.wrapping import hide_frame, replace, uncompiled


def computes_in(half: str, device_type: str) -> bool:
    """Returns whether the device has instructions for that half precision. Emulating them is far slower than fp32."""
    if device_type == "cuda":
        return half == "fp16" or torch.cuda.get_device_capability()[0] >= 8
    if device_type != "cpu":
        return False
    flags = {"bf16": ("avx512_bf16", "amx_bf16", "bf16"), "fp16": ("avx512_fp16", "amx_fp16")}[half]
    with suppress(OSError):
        return not set(Path("/proc/cpuinfo").read_text().split()).isdisjoint(flags)
    return False


class TrainRun:
    """The setting in one of the script's processes. It is `sys._export_run`."""

    def __init__(self, setting: TrainSetting, target: TrainTarget, marks_folder: str) -> None:
        """A process that uses the setting makes `marks_folder`, which tells the first process."""
        self.left_out: list[str] = []  # a sentence for each change that was not made
        self._setting = setting
        self._target = target
        self._marks_folder = Path(marks_folder)
        self._modules: weakref.WeakKeyDictionary[nn.Module, TrainedModule | None] = weakref.WeakKeyDictionary()
        self._has_begun = False
        self._undoing = ExitStack()
        self._intercepting = ExitStack()
        self._loss_scale: LossScale | None = None
        self._changes_calls = bool(changed(setting, loaders={}).changes())
        self._has_told = False
        if setting.loaders:
            TunedLoaders(setting.loaders, self._note_loader, self._undoing)
        if setting.autocast == "fp16":
            self._loss_scale = LossScale(self._undoing)
        if self._changes_calls:
            self._intercepting.callback(intercept(self._handle))
            self._hook_backward()

    def intercept_first(self, handle: Handler) -> Callable[[], None]:
        """Like `intercept`, for whoever must see each call as the script makes it."""
        undo = intercept(handle)
        if self._changes_calls:
            self._intercepting.close()
            self._intercepting.callback(intercept(self._handle))
        return undo

    def close(self) -> None:
        self._intercepting.close()
        self._undoing.close()

    def report(self) -> None:
        """Says so at the script's end if the setting was never used."""
        was_used = self._has_told or self._marks_folder.exists()
        shutil.rmtree(self._marks_folder, ignore_errors=True)
        if self._setting.changes() and not was_used:
            tell("The script had no model or loader like those that were tuned, so it trained as it is.")

    def _handle(self, call: ModuleCall) -> Any:
        if not torch.is_grad_enabled():
            return call.proceed()
        if call.method != "forward" and call.look_inside:  # such as Lightning's `training_step`
            return call.look_inside()
        if call.module not in self._modules:
            self._modules[call.module] = self._examine(call)
        trained = self._modules[call.module]
        if trained is None:
            return call.proceed()
        return trained.make(call)

    def _examine(self, call: ModuleCall) -> TrainedModule | None:
        module = call.module
        name = train_calls.name_of(module)
        if name not in self._target.modules:
            if train_calls.has_trained_weights(module):
                self._leave_out(f"{name} is left alone, since the setting is for {' and '.join(self._target.modules)}.")
            return None
        device_type = next(module.parameters()).device.type
        if device_type != self._target.device_type:
            self._leave_out(f"{name} is left alone, since the setting is for {self._target.device_type}.")
            return None
        if not self._has_begun:
            self._begin()
        if self._loss_scale:
            self._loss_scale.follow(module.parameters())
        return TrainedModule(call, self._setting, device_type, self._leave_out)

    def _begin(self) -> None:
        """Runs at the first call that is trained, and so after the script's own settings."""
        self._has_begun = True
        setting = self._setting
        if setting.autocast and not computes_in(setting.autocast, self._target.device_type):
            self._leave_out(f"Autocast is left out, since this device has no fast {setting.autocast}.")
            setting = changed(setting, autocast=None)
        if setting.threads and usable_cores() != self._target.cores:
            self._leave_out(f"The threads are left as they are, since they were chosen for {self._target.cores} cores.")
            setting = changed(setting, threads=None)
        self._setting = setting
        if setting.keeps_memory:
            keep_freed_memory()
        if setting.threads:
            torch.set_num_threads(setting.threads)
        if setting.tf32:
            torch.set_float32_matmul_precision("high")
        if setting.cudnn_benchmark:
            torch.backends.cudnn.benchmark = True
        if setting.optimizer:
            OptimizerKernel(setting.optimizer, self._undoing)
        self._tell_use()

    def _note_loader(self) -> None:
        if not self._changes_calls and not self._has_told:
            self._tell_use()

    def _tell_use(self) -> None:
        self._has_told = True
        with suppress(OSError):
            self._marks_folder.mkdir(mode=0o700, exist_ok=True)
        if os.environ.get("RANK", "0") == "0":
            tell(f"Training with {self._setting}.")

    def _leave_out(self, sentence: str) -> None:
        if sentence not in self.left_out:
            self.left_out.append(sentence)
            tell(sentence)

    def _hook_backward(self) -> None:
        original = vars(torch.autograd)["_engine_run_backward"]

        @uncompiled
        @functools.wraps(original)
        def run_backward(roots: Sequence[Tensor], gradients: Sequence[Tensor | None], *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not self._has_begun or torch._C._current_graph_task_id() != -1:
                return original(roots, gradients, *args, **kwargs)
            try:
                with ExitStack() as undoing:
                    self._enter(undoing)
                    if self._loss_scale and self._setting.autocast and kwargs.get("accumulate_grad"):
                        return self._loss_scale.backward(lambda x: original(roots, x, *args, **kwargs), gradients)
                    return original(roots, gradients, *args, **kwargs)
            except BaseException as error:
                hide_frame(error)
                raise

        replace(self._undoing, torch.autograd, "_engine_run_backward", run_backward)

    def _enter(self, undoing: ExitStack) -> None:
        """Checkpointed code runs again in a backward pass, and must then draw and save what it did before."""
        if self._setting.channels_last:
            train_calls.convolve_channels_last(undoing)
        for trained in list(self._modules.values()):
            if trained:
                trained.enter(undoing)
