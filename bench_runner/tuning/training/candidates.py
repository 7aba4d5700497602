"""The changes that are worth trying in a training script. Each method returns alternatives to one setting."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from bench_runner.portable.train_setting import LoaderSetting, TrainSetting
from bench_runner.tuning.training.facts import COMPUTE_TYPES, TrainingFacts
from bench_runner.tuning.training.plan import TrainingLimits
from bench_runner.tuning.training.runs import TimedTraining

_MOST_WORKERS = 8  # or the cores, if those are more. Workers that wait for a disk need no core.
_LEAST_PAGE_FAULTS = 500  # in a step
_MOST_MICRO_BATCHES = 64


def rounding_of(setting: TrainSetting, facts: TrainingFacts) -> str | None:
    """Returns the type in whose last digits a setting's results differ, or None if they must not differ at all."""
    if not replace(setting, loaders={}, checkpointing=0.0, keeps_memory=False).changes():
        return None
    types = [facts.compute_type, setting.autocast or "fp32"]
    if setting.tf32:
        types.append("tf32")
    return max(types, key=COMPUTE_TYPES.index)


def may_redraw(setting: TrainSetting, facts: TrainingFacts) -> bool:
    """Returns whether the same seed may give other dropout masks, as it does in another layout or type."""
    has_other_kernels = setting.autocast or setting.channels_last or setting.compile or setting.accumulate > 1
    return facts.draws_random_numbers and bool(has_other_kernels)


def gentler(setting: TrainSetting) -> TrainSetting | None:
    """Returns the setting without its likeliest cause of another curve."""
    for undone in (
        replace(setting, autocast=None, tf32=False),
        replace(setting, compile=None, any_shape=False, channels_last=False, cudnn_benchmark=False),
        replace(setting, optimizer=None, threads=None),
    ):
        if undone != setting:
            return undone
    return None


@dataclass(frozen=True, kw_only=True)
class Candidates:
    facts: TrainingFacts  # of the script's own run
    limits: TrainingLimits
    ranks: int
    steps: int  # that the proof covers

    def allocator(self, setting: TrainSetting) -> Iterator[TrainSetting]:
        facts = self.facts
        if facts.modules and facts.device_type == "cpu" and facts.page_faults >= _LEAST_PAGE_FAULTS:
            yield replace(setting, keeps_memory=True)

    def tf32(self, setting: TrainSetting) -> Iterator[TrainSetting]:
        if self.facts.has_tf32 and self.facts.may_autocast and self._takes_precision("tf32"):
            yield replace(setting, tf32=True)

    def autocast(self, setting: TrainSetting) -> Iterator[TrainSetting]:
        facts = self.facts
        if not (facts.modules and facts.may_autocast):
            return
        has_bf16 = "bf16" in facts.halves and self._takes_precision("amp_bf16")
        if has_bf16:
            yield replace(setting, autocast="bf16")
        may_scale = facts.has_optimizer and not facts.has_scaler
        is_wanted = self._takes_precision("amp_fp16") and (self.limits.precisions or not has_bf16)
        if "fp16" in facts.halves and may_scale and is_wanted:
            yield replace(setting, autocast="fp16")

    def channels_last(self, setting: TrainSetting) -> Iterator[TrainSetting]:
        if self.facts.has_convolutions and not self.facts.has_channels_last and self._takes_mode("channels_last"):
            yield replace(setting, channels_last=True)

    def cudnn_benchmark(self, setting: TrainSetting) -> Iterator[TrainSetting]:
        facts = self.facts
        has_fixed_convolutions = facts.has_convolutions and not facts.has_many_shapes
        if facts.device_type == "cuda" and has_fixed_convolutions and not facts.has_cudnn_benchmark:
            yield replace(setting, cudnn_benchmark=True)

    def optimizer(self, setting: TrainSetting) -> Iterator[TrainSetting]:
        kernels = self.facts.optimizer_kernels
        if not self.facts.modules:
            return
        if "fused" in kernels:
            yield replace(setting, optimizer="fused")
        elif "foreach" in kernels and self.facts.device_type != "cuda":  # where it is the default
            yield replace(setting, optimizer="foreach")

    def threads(self, setting: TrainSetting) -> Iterator[TrainSetting]:
        facts = self.facts
        if not facts.modules:
            return
        counts = self.limits.threads or []
        if not counts and facts.device_type == "cpu":
            counts = [facts.threads // 2, self._cores]
        for count in dict.fromkeys(counts):
            if count and count != (setting.threads or facts.threads):
                yield replace(setting, threads=None if count == facts.threads else count)

    def compile(self, setting: TrainSetting) -> Iterator[TrainSetting]:
        facts = self.facts
        if facts.has_compiled_code or not facts.modules:
            return
        scopes: list[Literal["blocks", "whole"]] = []
        if facts.has_blocks_to_compile and self._takes_mode("compile_regional"):
            scopes.append("blocks")
        if self._takes_mode("compile"):
            scopes.append("whole")
        for scope in scopes:
            yield replace(setting, compile=scope, any_shape=facts.has_many_shapes)

    def memory(self, setting: TrainSetting) -> Iterator[TrainSetting]:
        """Yields the ways to need less memory, the cheapest first."""
        facts = self.facts
        if facts.has_blocks_to_checkpoint and not facts.has_compiled_code:
            yield replace(setting, checkpointing=0.5)
            yield replace(setting, checkpointing=1.0)
        # DDP cannot be called within a backward pass.
        if facts.modules and not facts.has_batch_norm and self.ranks == 1:
            count = 4
            while count < 2 * min(facts.batch_size, _MOST_MICRO_BATCHES):
                yield replace(setting, accumulate=min(count, facts.batch_size))
                count *= 2

    def starved_loaders(self, run: TimedTraining, least_wait: float) -> list[str]:
        """Returns the loaders that a run waited for, for that share of its time, the worst first."""
        shares = {name: _wait_share(run, name) for name in run.facts.loaders if name in self.facts.loaders}
        return sorted((name for name in shares if shares[name] >= least_wait), key=shares.__getitem__, reverse=True)

    def workers(self, setting: TrainSetting, name: str, run: TimedTraining) -> Iterator[TrainSetting]:
        """`run` is that of `setting`."""
        loader = self.facts.loaders[name]
        # Only a second epoch shows what kept workers, or a copy of a changing data set, do to the data.
        has_second_epoch = sum(step < self.steps for step in loader.epoch_steps) > 1
        if loader.has_changing_data_set and not has_second_epoch:
            return
        present = setting.loaders.get(name, LoaderSetting())
        if has_second_epoch and not loader.is_persistent:
            present = replace(present, persistent_workers=True)
        workers = loader.workers if present.num_workers is None else present.num_workers
        share = min(_wait_share(run, name), 0.99)
        needed = math.ceil((workers or share) / (1 - share))
        most = max(_MOST_WORKERS, self._cores)
        counts = [max(workers, min(needed, self._cores)), min(most, needed + 1), min(most, 2 * needed)]
        for position, count in enumerate(dict.fromkeys(counts)):
            changed = _with_loader(
                setting, name, replace(present, num_workers=None if count == loader.workers else count)
            )
            yield changed
            free_cores = max(1, self._cores - count)
            may_set_threads = self.facts.modules and self.facts.device_type == "cpu" and not self.limits.threads
            if not position and may_set_threads and free_cores < (setting.threads or self.facts.threads):
                yield replace(changed, threads=free_cores)
        if loader.workers and name not in setting.loaders:
            yield _with_loader(setting, name, LoaderSetting(num_workers=0))

    def prefetching(self, setting: TrainSetting, name: str) -> Iterator[TrainSetting]:
        present = setting.loaders.get(name, LoaderSetting())
        loader = self.facts.loaders[name]
        if present.num_workers or (loader.workers and present.num_workers is None):
            yield _with_loader(setting, name, replace(present, prefetch_factor=2 * (loader.prefetch_factor or 2)))

    def pinning(self, setting: TrainSetting) -> Iterator[TrainSetting]:
        if self.facts.device_type != "cuda":
            return
        for name, loader in self.facts.loaders.items():
            if not loader.is_pinned and loader.epoch_steps[0] < self.steps:
                present = setting.loaders.get(name, LoaderSetting())
                setting = _with_loader(setting, name, replace(present, pin_memory=True))
        yield setting

    @property
    def _cores(self) -> int:
        return max(1, self.facts.cores // self.ranks)

    def _takes_precision(self, name: str) -> bool:
        return self.limits.precisions is None or name in self.limits.precisions

    def _takes_mode(self, name: str) -> bool:
        return self.limits.modes is None or name in self.limits.modes


def _wait_share(run: TimedTraining, name: str) -> float:
    return run.facts.loaders[name].wait_s / (run.ends_s[-1] - run.ends_s[0])


def _with_loader(setting: TrainSetting, name: str, loader: LoaderSetting) -> TrainSetting:
    if not loader.changes():
        return setting
    return replace(setting, loaders=setting.loaders | {name: loader})
