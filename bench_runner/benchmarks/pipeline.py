"""The `pipeline` benchmark."""

import math
from collections import deque
from itertools import islice
from statistics import fmean

import torch
from torch import Tensor, nn

from bench_runner.benchmarks.benchmark import Benchmark, Setup
from bench_runner.benchmarks.feed import Feed, wanted_by
from bench_runner.benchmarks.input_guard import InputGuard
from bench_runner.benchmarks.spec import PipelineSpec
from bench_runner.benchmarks.train import Marks, Train
from bench_runner.core.columns import Figures
from bench_runner.devices import ranks
from bench_runner.models.spec import MODELS_OWN_LOSS
from bench_runner.models.training.size_penalty import SizePenalty
from bench_runner.protocol import Samples
from bench_runner.separation.augment import augment
from bench_runner.separation.stems import Stems, targets_of
from bench_runner.status import DataError, Unsupported

STAGES = ("data_wait", "transfer", "augment", "forward", "backward", "optimizer")
_RECENT_STEPS = 10


class Pipeline(Train):
    """Timed: one turn of a training loop, which never waits for the device on our account.

    Stages are marked on the device's own timeline, so each moment belongs to exactly one:

    - data_wait: the device is idle until the loader has a batch
    - transfer: the copy to the device
    - augment: normalising 8-bit images, Demucs' augmentations and the mix, and casting
    - forward, backward, optimizer: as in `train`, with the size penalty and the gradient norm
    """

    options: PipelineSpec
    can_queue = False  # Its loop keeps the queue full as it is.

    def __init__(self, setup: Setup) -> None:
        self._penalty: SizePenalty | None = None
        super().__init__(setup)
        example = self.inputs
        if self.objective.target is not None and not self.passes_target:
            example = (*example, self.objective.target)
        self.feed = Feed(self, self.model, wanted_by(self, self.model, example, is_training=True))
        self.feed.start(self.feed.loader.endless())
        self._is_separation = self.config.model.task_name == "separation"
        self._chunk_length = self.inputs[0].shape[-1]
        # The loader's batches take the place of the synthetic one, which would count in the peak.
        del self.workload
        self.inputs = ()
        self.guard = InputGuard(())
        self.reset_switches()  # The data set's code may have changed them.
        self._routing: Tensor | None = None
        source = self.feed.loader.source
        if isinstance(source, Stems) and source.routing is not None:
            self._routing = source.routing.to(self.device.torch_device)
        self._augment_generator = torch.Generator(self.device.torch_device).manual_seed(self.config.seed + ranks.rank())
        self.updater.measures_norm = self._is_separation
        self.updater.clip = self.options.clip_grad
        if self._penalty:
            assert self.updater.optimizer is not None
            self._penalty.join(self.updater.optimizer)
            self.updater.also_clear(self._penalty.parameters)
        self._items = 0
        self._timed_steps = 0
        self._first_losses: list[float] = []
        self._losses: deque[float] = deque(maxlen=_RECENT_STEPS)

    @property
    def passes_target(self) -> bool:
        return self.passes_target_to(self.model)

    @property
    def _needs_target(self) -> bool:
        is_among_inputs = self.model.sampler and self.config.model.loss == MODELS_OWN_LOSS
        return self.config.data.is_real and self.config.model.task_name != "generic" and not is_among_inputs

    def adapt(self, module: nn.Module) -> None:
        if self.options.diffq is None:
            return
        mode = self.config.optimize
        is_plain = mode.is_eager and not mode.channels_last and self.config.precision.weights == "fp32"
        if self.options.checkpointing or not is_plain:
            raise Unsupported(
                "DiffQ swaps the weights in each step, so it needs optimize=default and fp32 weights, "
                "and no checkpointing."
            )
        self._penalty = SizePenalty(module, self.options)

    def _arguments(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        """Returns the model's arguments from a batch, and gives the objective its target."""
        count = len(self.model.inputs)
        if self._is_separation and tensors[0].dim() == 4:
            stems = tensors[0]
            if self.options.augment:
                stems = augment(stems, self._chunk_length, self._augment_generator)
            else:
                stems = stems[..., : self._chunk_length]
            tensors = [stems.sum(1), targets_of(stems, self._routing)]
        if len(tensors) < count or (len(tensors) == count and self._needs_target):
            raise DataError(f"A batch holds {len(tensors)} of the model's {count} inputs and its target.")
        inputs = (self.place(self.feed.as_floats(tensors[0])), *map(self.place, tensors[1:count]))
        # A model of no known task is trained towards the data's targets only by a loss of the user's.
        uses_target = self.config.model.task_name != "generic" or self.config.model.loss not in ("l1", "mse")
        if len(tensors) > count and (uses_target or tensors[count].is_floating_point()):
            target = tensors[count]
            self.objective.target = target if target.is_floating_point() else target.long()
            if self.passes_target:
                return (*inputs, self.place(self.objective.target))
        return inputs

    def _train_on(self, tensors: list[Tensor], marks: Marks) -> Tensor:
        inputs = self._arguments(tensors)
        if not self._items:
            self.note_real_input(inputs[0])
        marks.append(("augment", self.device.mark()))
        return self.train_on(inputs, marks).clone()  # The next replay of a CUDA graph overwrites a returned loss.

    def with_penalty(self, loss: Tensor) -> Tensor:
        if self._penalty:
            return loss + self._penalty()
        return loss

    def step(self) -> None:
        self.sample(1)

    def full_step(self) -> None:
        self._train_on(self._first_batch(), [])

    def _first_batch(self) -> list[Tensor]:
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
            tensors = self.feed.placed(batch)
            marks.append(("transfer", mark()))
            losses.append(self._train_on(tensors, marks))
            start = marks[-1][1]
            del tensors  # or the next batch would be copied while this one still holds its memory
            self._items += batch.items
            for stage, value in batch.seconds.items():
                seconds.setdefault(stage, []).append(value)
        self.device.synchronize()
        by_step = list(map(self.seconds_by_stage, steps))
        seconds |= {stage: [step[stage] for step in by_step] for stage in STAGES}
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
        norm = self.updater.last_norm
        values = {"first_loss": self._first_losses[0], "loss": fmean(self._losses), "gradient_norm": norm}
        figures = {name: value for name, value in values.items() if value is not None and math.isfinite(value)}
        if self._penalty:
            figures["quantized_size_bytes"] = self._penalty.size_bytes()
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

        tensors = self._first_batch()
        guard = InputGuard(tensors)
        self._train_on(tensors, [])
        guard.restore()
        ranks.barrier()
        compute_s = 0.0
        runs = [1] * count if guard.is_needed else [count]  # A changed input is put back after each step, untimed.
        for steps in runs:
            self.device.synchronize()
            start = clock()
            for _ in range(steps):
                self._train_on(tensors, [])
            self.device.synchronize()
            compute_s += clock() - start
            guard.restore()
        return {"loader_s": loader_s, "compute_s": compute_s / count, "epoch_start_s": epoch_start_s}


def build(setup: Setup) -> Benchmark:
    """Returns the pipeline. Its loss and gradients are verified on the same step without a loader."""
    if setup.verifying:
        return Train(setup)
    return Pipeline(setup)
