"""The `pipeline` benchmark."""

import copy
import math
from collections import deque
from itertools import islice
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from bench_runner.backends.workload import Inputs
from bench_runner.benchmarks.benchmark import Benchmark, Setup
from bench_runner.benchmarks.built_in_step import BuiltInStep
from bench_runner.benchmarks.feed import Feed, wanted_by
from bench_runner.benchmarks.input_guard import InputGuard
from bench_runner.benchmarks.spec import PipelineSpec
from bench_runner.benchmarks.step_settings import cannot_cut, require_items_in_front
from bench_runner.benchmarks.train import Train
from bench_runner.benchmarks.training_step import Marks, TrainingStep
from bench_runner.benchmarks.verification_input import VERIFIED_CALLS
from bench_runner.core.columns import Figures
from bench_runner.data.batches import Batch
from bench_runner.data.sources.spec import CustomData
from bench_runner.devices import ranks
from bench_runner.models.spec import MODELS_OWN_LOSS
from bench_runner.models.state import seed_everything
from bench_runner.portable.accumulation import items_in
from bench_runner.portable.arguments import tensors_within
from bench_runner.portable.layout import input_to_channels_last
from bench_runner.portable.outputs import map_tensors
from bench_runner.protocol import Samples, SampleSet
from bench_runner.separation.augment import augment
from bench_runner.separation.stems import Stems, targets_of
from bench_runner.status import DataError, Unsupported

_RECENT_STEPS = 10


class PipelineStep(Train):
    """The pipeline's step without its loop, which is what is verified.

    The user's step may take no other batches than those of the user's data set. Then it is verified on these.
    """

    options: PipelineSpec

    @property
    def _keeps_form(self) -> bool:
        """Whether batches reach the step as the loader gives them."""
        return bool(self.model.step) and isinstance(self.config.data, CustomData)

    def make_step(self) -> TrainingStep:
        if not self._keeps_form:
            return super().make_step()
        seed_everything(self.config.seed)
        feed = self._make_feed()
        feed.start(feed.loader.endless(), on_device=False)
        batches = list(islice(iter(feed.next, None), VERIFIED_CALLS))
        feed.stop()
        self._require_items_in_front(batches[0])
        self._real_batches = [self._in_setting(feed.to_device(batch.content)) for batch in batches]
        self._check_inputs = None
        return self.start_own_step(lambda _: self._real_batches[0])

    def _take_samples(self, sample_set: SampleSet, example: Inputs) -> None:
        if not self._keeps_form:
            super()._take_samples(sample_set, example)

    def batch_of_call(self, call: int) -> Any:
        if self._keeps_form:
            return copy.deepcopy(self._real_batches[call])
        return super().batch_of_call(call)

    @property
    def _takes_stems(self) -> bool:
        """Whether the example of the user's step is the stems alone, which that step mixes itself."""
        is_separation = self.config.model.task_name == "separation"
        return is_separation and bool(self.model.step) and len(self.model.inputs[0].shape) == 4

    def _make_feed(self) -> Feed:
        example = self.inputs
        target = self.workload.example.target
        if target is not None and not self.passes_target_to(self.model):
            example = (*example, target)
        if self._takes_stems and self.config.data.is_real:
            example = (example[0][:, 0],)
        feed = Feed(self, self.model, wanted_by(self, self.model, example, is_training=True), self._keeps_form)
        self.reset_switches()  # The data set's code may have changed them.
        return feed

    def _require_items_in_front(self, batch: Batch) -> None:
        if not self._keeps_form:
            require_items_in_front(self, self.model, self.options)
        elif self.options.accumulate and items_in(batch.content) != batch.items:
            raise cannot_cut(self, self.options)

    def _in_setting(self, content: Any) -> Any:
        """Returns the user's batch with only those changes to its tensors that the setting needs."""
        if self.precision.weights != "fp32":
            return map_tensors(self.place, content)
        if self.config.optimize.channels_last:
            return map_tensors(input_to_channels_last, content)
        return content


class Pipeline(PipelineStep):
    """Timed: one turn of a training loop, with our step or the user's. It never waits for the device on our account.

    Stages are marked on the device's own timeline, so each moment belongs to exactly one:

    - data_wait: the device is idle until the loader has a batch
    - transfer: the copy to the device
    - augment: normalising 8-bit images, Demucs' augmentations and the mix, and casting
    - those of the step
    """

    can_queue = False  # Its loop keeps the queue full as it is.

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        # The loader's batches take the place of the synthetic one, which would count in the peak.
        del self.workload
        self.inputs = ()
        self.guard = InputGuard(())
        self._items = 0
        self._timed_steps = 0
        self._first_losses: list[float] = []
        self._losses: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._sampled_losses: list[float] = []

    def make_step(self) -> TrainingStep:
        self.feed = self._make_feed()
        self.feed.start(self.feed.loader.endless())
        self._is_separation = self.config.model.task_name == "separation"
        self._chunk_length = self.inputs[0].shape[-1]
        self._routing: Tensor | None = None
        source = self.feed.loader.source
        if isinstance(source, Stems) and source.routing is not None:
            self._routing = source.routing.to(self.device.torch_device)
        self._augment_generator = torch.Generator(self.device.torch_device).manual_seed(self.config.seed + ranks.rank())
        if not self.model.step:
            require_items_in_front(self, self.model, self.options)
            return BuiltInStep(self, self.model, self.options, self.workload.example, loop=self.options)
        for name in ("clip_grad", "diffq"):
            if getattr(self.options, name) is not None:
                raise Unsupported(f"Your own step makes the update, so suite.{self.name}.{name} cannot apply. Drop it.")
        first = self.feed.next()
        assert first is not None
        self._require_items_in_front(first)
        return self.start_own_step(lambda step: self._batch_for(step, self.feed.placed(first)))

    @property
    def _needs_target(self) -> bool:
        is_among_inputs = self.model.sampler and (self.model.step or self.config.model.loss == MODELS_OWN_LOSS)
        return self.config.data.is_real and self.config.model.task_name != "generic" and not is_among_inputs

    def _batch_for(self, step: TrainingStep, content: Any) -> Any:
        """Returns what the step takes, from what the feed has placed on the device."""
        if self._keeps_form:
            return self._in_setting(content)
        inputs, target = self._inputs_and_target(content)
        if target is not None and isinstance(step, BuiltInStep):
            step.objective.target = target
        if target is not None and self.passes_target_to(self.model):
            inputs = (*inputs, self.place(target))
        return step.batch_of(inputs)

    def _inputs_and_target(self, tensors: list[Tensor]) -> tuple[Inputs, Tensor | None]:
        count = len(self.model.inputs)
        if self._is_separation and tensors[0].dim() == 4:
            tensors = self._from_stems(tensors[0])
        if len(tensors) < count or (len(tensors) == count and self._needs_target):
            raise DataError(f"A batch holds {len(tensors)} of the model's {count} inputs and its target.")
        inputs = (self.place(self.feed.as_floats(tensors[0])), *map(self.place, tensors[1:count]))
        if len(tensors) == count:
            return inputs, None
        target = tensors[count]
        spec = self.config.model
        # A model of no known task is trained towards the data's labels only by a loss or a step of the user's.
        takes_any_target = spec.task_name != "generic" or spec.loss not in ("l1", "mse") or self.model.step
        is_of_script = self.config.data.source == "script"  # What else its batch holds need not fit the output.
        if not takes_any_target and (is_of_script or not target.is_floating_point()):
            return inputs, None
        if target.is_floating_point():
            return inputs, target
        return inputs, target.long()

    def _from_stems(self, stems: Tensor) -> list[Tensor]:
        """Returns the mix and the sources to find in it, or the stems for a step that takes those."""
        if self.options.augment:
            stems = augment(stems, self._chunk_length, self._augment_generator)
        else:
            stems = stems[..., : self._chunk_length]
        if self._takes_stems:
            return [stems]
        return [stems.sum(1), targets_of(stems, self._routing)]

    def _train_on(self, content: Any, marks: Marks) -> Tensor:
        batch = self._batch_for(self.training_step, content)
        if not self._items:
            for first_input in tensors_within(batch)[:1]:
                self.note_real_input(first_input)
        marks.append(("augment", self.device.mark()))
        return self.training_step.train_on(batch, marks).clone()  # A CUDA graph's next replay overwrites its output.

    def next_batch(self) -> Any:
        """Returns the loader's next batch on the device: a list of tensors, unless the feed keeps its form."""
        batch = self.feed.next()
        assert batch is not None
        return self.feed.placed(batch)

    def learn_from(self, content: Any) -> Tensor:
        """Takes an untimed step on what `next_batch` returned, and returns its loss."""
        return self._train_on(content, [])

    def step(self) -> None:
        self.sample(1)

    def full_step(self) -> None:
        self._train_on(self._first_batch(), [])

    def _first_batch(self) -> Any:
        """Returns a batch on the device, with the loader stopped. It is a short one only if there is no other."""
        self.feed.start(self.feed.loader.endless(), on_device=False)
        first = self.feed.next()
        assert first is not None
        self.feed.stop()
        return self.feed.to_device(first.content)

    def sample(self, count: int) -> Samples:
        """Times that many steps, or fewer if an epoch ends first."""
        mark = self.device.mark
        losses = []
        seconds: Samples = {}
        ranks.barrier()
        self.device.synchronize()
        steps: list[Marks] = []
        start = mark()
        for batch in islice(iter(self.feed.next, None), count):
            marks = [("", start), ("data_wait", mark())]
            steps.append(marks)
            content = self.feed.placed(batch)
            marks.append(("transfer", mark()))
            losses.append(self._train_on(content, marks))
            start = marks[-1][1]
            del content  # or the next batch would be copied while this one still holds its memory
            self._items += batch.items
            for stage, value in batch.seconds.items():
                seconds.setdefault(stage, []).append(value)
        self.device.synchronize()
        by_step = list(map(self.seconds_by_stage, steps))
        stages = ("data_wait", "transfer", "augment", *self.training_step.stages)
        seconds |= {stage: [step[stage] for step in by_step] for stage in stages}
        seconds["step"] = [sum(step.values()) for step in by_step]
        self._note_losses(torch.stack(losses).tolist() if losses else [])
        self._timed_steps += len(losses)
        return seconds

    def _note_losses(self, losses: list[float]) -> None:
        for loss in losses:
            self.note_loss(loss)
        self._first_losses = (self._first_losses + losses)[:1]
        self._losses.extend(losses)
        self._sampled_losses = losses

    def recent_loss(self) -> float | None:
        if self._sampled_losses:
            return fmean(self._sampled_losses)
        return None

    def settle(self) -> None:
        self.feed.drain()
        self.sample(self.feed.loader.round)  # until the workers are as far ahead as they will stay
        self._timed_steps = 0

    def begin_epoch(self, number: int) -> int | None:
        if self.feed.loader.batches is None and ranks.count() > 1:
            raise Unsupported("Epochs on several ranks need a data set with a length, so that all take as many steps.")
        self.feed.start(self.feed.loader.epoch(number, self.options.repeat))
        return self._epoch_steps()

    def _epoch_steps(self) -> int | None:
        return self.feed.loader.batches and self.feed.loader.batches * self.options.repeat

    def counters(self) -> dict[str, int]:
        return super().counters() | {"items": self._items}

    def figures(self) -> Figures:
        losses = {"first_loss": self._first_losses[0], "loss": fmean(self._losses)}
        figures = {name: loss for name, loss in losses.items() if math.isfinite(loss)}
        return super().figures() | figures | self.feed.figures() | {"epoch_steps": self._epoch_steps()}

    def parts_alone(self) -> dict[str, float]:
        """Times the loader without the model and the model without the loader, for as many steps as were timed."""
        count = self._timed_steps
        clock = self.device.clock
        if self.feed.prefetches:
            self.feed.start(self.feed.loader.endless(), on_device=False)
        self.feed.drain()
        start = clock()
        deque(islice(iter(self.feed.next, None), count), maxlen=0)
        loader_s = (clock() - start) / count
        self.feed.stop()
        epoch_start_s = self.feed.loader.time_to_first_batch()

        content = self._first_batch()
        guard = InputGuard(tensors_within(content))
        self._train_on(copy.copy(content), [])  # The user's step may take members out of its batch.
        guard.restore()
        ranks.barrier()
        compute_s = 0.0
        runs = [1] * count if guard.is_needed else [count]  # A changed input is put back after each step, untimed.
        for steps in runs:
            self.device.synchronize()
            start = clock()
            for _ in range(steps):
                self._train_on(copy.copy(content), [])
            self.device.synchronize()
            compute_s += clock() - start
            guard.restore()
        return {"loader_s": loader_s, "compute_s": compute_s / count, "epoch_start_s": epoch_start_s}


def build(setup: Setup) -> Benchmark:
    """Returns the pipeline. Its loss and gradients are verified on the same step without a loader."""
    if setup.verifying and not setup.updates_weights:
        return PipelineStep(setup)
    return Pipeline(setup)
